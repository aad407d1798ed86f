"""This module opens the retriever that a corpus, an index or a URL names, and fingerprints what it searches."""

import hashlib
import logging
import os
import time
from pathlib import Path

import filelock

from boundary_jax.data.corpus import read_passages
from boundary_jax.data.jsonl import write_atomically
from boundary_jax.data.sources import source_files
from boundary_jax.digests import digest, package_digest
from boundary_jax.errors import InputError
from boundary_jax.retrieval import index_folder
from boundary_jax.retrieval.client import RemoteRetriever
from boundary_jax.retrieval.retriever import EXACT_VARIABLE, LocalIndex, Retriever
from boundary_jax.retrieval.store import Digests, PassageStore, passages_digests
from boundary_jax.services import PATIENCE

_IMPATIENT_SECONDS = 30
_SETTLED_SECONDS = 2  # A file as new as this could change again within one tick of its file system's clock.
_SAMPLES, _SAMPLE_BYTES = 256, 16_384
_LARGE_BYTES = 4 << 30  # A CPU takes about a second to scan this much for one query.

log = logging.getLogger(__name__)


def open_retriever(
    *,
    corpus: str | None,
    index: str | None,
    url: str | None,
    encoder: str | None,
    cache: Path,
    patience: float = PATIENCE,
) -> Retriever:
    """Opens a local index or, given a URL, a client, which sends one query to check that the server answers."""
    if not url:
        return open_index(corpus, index, encoder, cache)
    if corpus or index or encoder:
        raise InputError("a retrieval URL has its own corpus, index and encoder; give either it or them")
    retriever = RemoteRetriever(url, patience) if patience else RemoteRetriever(url, 0, _IMPATIENT_SECONDS)
    retriever.search(["Is this server up?"], 1)
    return retriever


def open_index(corpus: str | None, index: str | None, encoder: str | None, cache: Path, gpu: bool = True) -> LocalIndex:
    """Opens an index folder, a FAISS file with its corpus, or BM25 over a corpus. What it derives goes in `cache`."""
    path = _index_path(corpus, index)
    opened = _open_as_given(corpus, path, encoder, cache, gpu)
    if not (flat := _too_slow_to_scan(path, gpu)):
        return opened
    from boundary_jax.retrieval.dense import Dense

    assert isinstance(opened, Dense)
    name = digest([_sampled_digest(flat), flat.stat().st_mtime_ns])[:32]
    return opened.through_ivf(cache / "indexes" / f"ivf-{name}.faiss")


def _too_slow_to_scan(path: Path | None, gpu: bool) -> Path | None:
    """Returns the index's FAISS file if it is flat, large and left on the CPU, unless the user wants exact search."""
    file = path
    if path and path.is_dir():
        file = index_folder.data_folder(path, index_folder.read_manifest(path)) / index_folder.VECTORS
    if os.environ.get(EXACT_VARIABLE) == "1" or not (file and file.exists()) or file.stat().st_size < _LARGE_BYTES:
        return None
    import faiss

    from boundary_jax.retrieval.vectors import open_vectors

    return file if not (gpu and faiss.get_num_gpus()) and isinstance(open_vectors(file), faiss.IndexFlat) else None


def _open_as_given(corpus: str | None, path: Path | None, encoder: str | None, cache: Path, gpu: bool) -> LocalIndex:
    if path and path.is_dir():
        if corpus:
            index_folder.check_corpus(path, index_folder.read_manifest(path), corpus, _digests(corpus, cache).sha256)
        return index_folder.open_folder(path, encoder, gpu)
    assert corpus
    if not path:
        if encoder:
            raise InputError(f"the encoder {encoder} needs an index; build one with `boundary-jax index --kind=flat`")
        return index_folder.open_folder(_cached(corpus, "bm25", cache))
    from boundary_jax.retrieval.dense import Dense
    from boundary_jax.retrieval.vectors import open_vectors

    open_vectors(path)  # A wrong file should fail before a large corpus is read.
    e5 = index_folder.load_encoder(encoder)
    dense = Dense(PassageStore(_cached(corpus, "passages", cache)), path, e5, gpu)
    dense.check()  # Such a file records neither its encoder nor its corpus.
    return dense


def fingerprint(*, corpus: str | None, index: str | None, cache: Path) -> str:
    """Returns a digest of what is searched, wherever it lies. A corpus has the fingerprint of its BM25 index."""
    path = _index_path(corpus, index)
    approximated = ["ivf"] if _too_slow_to_scan(path, gpu=True) else []  # It finds other passages.
    if path and path.is_dir():
        manifest = index_folder.read_manifest(path)
        encoder = [manifest["encoder"]["sha256"]] if "encoder" in manifest else []
        return digest([manifest["corpus"]["sha256"], manifest["kind"], *encoder, *approximated])
    assert corpus
    return digest([_digests(corpus, cache).sha256, _sampled_digest(path) if path else "bm25", *approximated])


def has_old_words(index: str | None) -> bool:
    """Returns whether this is a BM25 folder of format 1, which has a later one's fingerprint but other tokenisation."""
    if not (index and (folder := Path(index).expanduser()).is_dir()):
        return False
    manifest = index_folder.read_manifest(folder)
    return (manifest["kind"], manifest["format_version"]) == ("bm25", 1)


def _index_path(corpus: str | None, index: str | None) -> Path | None:
    """Checks and returns the index's path. Unless that is a folder, there must be a corpus too."""
    if not (corpus or index):
        raise InputError("there is nothing to search; give a corpus, an index or a URL")
    path = Path(index).expanduser() if index else None
    if path and not path.exists():
        raise InputError(f"cannot read the index {index}: No such file or directory")
    if path and not (path.is_dir() or corpus):
        raise InputError(f"{index} is a file, and a FAISS file holds no passages; give its corpus too")
    return path


def _cached(corpus: str, kind: str, cache: Path) -> Path:
    folder = cache / "indexes" / f"{kind}-{index_folder.FORMAT_VERSION}-{digest(_digests(corpus, cache))[:32]}"
    with filelock.FileLock(folder.with_suffix(".lock")):  # Runs that start together wait for one build.
        if not index_folder.is_built(folder):
            log.info("Indexing %s, once, in %s.", corpus, folder)
            index_folder.build_index(corpus, folder, kind)
    return folder


def _digests(corpus: str, cache: Path) -> Digests:
    """Returns the passages' digests. They are cached while the files and the readers stay the same."""
    files = {str(path.absolute()): path.stat() for path in source_files(corpus, "corpus")}
    state = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files.items()]
    memo = cache / "corpus_digests" / digest([package_digest("data"), corpus, state])
    with filelock.FileLock(memo.with_suffix(".lock")):
        if memo.exists():
            return Digests(*memo.read_text().split())
        settled = all(stat.st_mtime < time.time() - _SETTLED_SECONDS for stat in files.values())
        found = passages_digests(read_passages(corpus))
        if settled:
            write_atomically(memo, " ".join(found))
    return found


def _sampled_digest(path: Path) -> str:
    """Hashes the size and evenly spaced blocks, since vectors from another encoder or corpus differ throughout."""
    size = path.stat().st_size
    sampled = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            sampled.update(file.read(_SAMPLE_BYTES))
    return sampled.hexdigest()
