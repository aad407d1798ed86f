"""This module builds, resumes and opens an index folder. docs/retrieval.md gives its format."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boundary_jax.data.corpus import read_passages
from boundary_jax.data.jsonl import sole_writer, write_atomically
from boundary_jax.data.sources import absolute_source
from boundary_jax.errors import InputError
from boundary_jax.retrieval.bm25 import Bm25, write_bm25
from boundary_jax.retrieval.retriever import DEFAULT_ENCODER, KINDS, LocalIndex
from boundary_jax.retrieval.store import PassageStore, passages_digest, write_store
from boundary_jax.retrieval.words import format_1_words, words

if TYPE_CHECKING:
    from boundary_jax.retrieval.dense import E5

FORMAT_VERSION = 2
VECTORS = "index.faiss"
_MANIFEST, _LOCK, _EXACT = "index.json", ".lock", "exact.faiss"
_DATA_FILES = ("passages.*", "terms.*", "postings.*", VECTORS)

log = logging.getLogger(__name__)


def build_index(
    corpus: str, folder: Path, kind: str = "bm25", encoder: str | None = None, vectors: Path | None = None
) -> int:
    """Builds what the folder still lacks, and returns how many passages it holds.

    The kind `passages` stores them with no index. `vectors` is a flat FAISS file to use instead of embedding.
    """
    dense = kind in ("flat", "ivf", "hnsw")
    if encoder and not dense:
        raise InputError(f"a {kind} index has no encoder; choose the kind flat, ivf or hnsw")
    if vectors and kind not in ("ivf", "hnsw"):
        raise InputError("existing vectors can only be made into the kind ivf or hnsw; a flat file is used as it is")
    if folder.resolve().is_relative_to(Path(corpus).expanduser().resolve()):
        raise InputError(f"{folder} would be read as part of the corpus {corpus}; put the index outside it")
    next(read_passages(corpus), None)  # A mistyped path should fail before a model is fetched or a folder made.
    # The manifest is the first thing written, so a folder with files and no manifest is somebody else's.
    if folder.is_file() or any(path.name != _LOCK for path in folder.glob("*")):
        _read(folder, advice="; use a new or empty folder")
    with sole_writer(folder / _LOCK, f"another process is building {folder}"):
        e5 = load_encoder(encoder) if dense else None
        manifest = _store_passages(corpus, folder, kind, e5)
        if "files" not in manifest:
            if e5:
                _write_vectors(folder, kind, e5, vectors)
            elif kind == "bm25":
                write_bm25(PassageStore(folder), folder)
            files = {path.name: path.stat().st_size for pattern in _DATA_FILES for path in sorted(folder.glob(pattern))}
            _save(folder, manifest | {"format_version": FORMAT_VERSION, "files": files})  # An older one may resume.
            (folder / _EXACT).unlink(missing_ok=True)
    return manifest["corpus"]["passages"]


def _store_passages(corpus: str, folder: Path, kind: str, e5: E5 | None) -> dict[str, Any]:
    """Stores the passages and returns the manifest. If an earlier build stored them, checks that it was the same."""
    manifest = _read(folder) if (folder / _MANIFEST).exists() else {}
    if "corpus" not in manifest:
        manifest = {"format_version": FORMAT_VERSION, "kind": kind}
        if e5:
            local = Path(e5.name).expanduser()
            manifest["encoder"] = {"name": str(local.resolve()) if local.is_dir() else e5.name, **e5.identity}
        _save(folder, manifest)
        source, digest = absolute_source(corpus, "corpus"), write_store(read_passages(corpus), folder)
        manifest["corpus"] = {"source": source, "passages": len(PassageStore(folder)), "sha256": digest}
        _save(folder, manifest)
        return manifest
    if manifest["kind"] != kind:
        raise InputError(f"{folder} holds an index of the kind {manifest['kind']}, not {kind}; use a new folder")
    if e5:
        _check_encoder(folder, manifest, e5)
    check_corpus(folder, manifest, corpus, passages_digest(read_passages(corpus)))
    log.info("%s is already built." if "files" in manifest else "Resuming %s.", folder)
    return manifest


def _write_vectors(folder: Path, kind: str, e5: E5, given: Path | None) -> None:
    import faiss

    from boundary_jax.retrieval.dense import Dense
    from boundary_jax.retrieval.vectors import write_approximate, write_flat

    passages = PassageStore(folder)
    exact = given or folder / (VECTORS if kind == "flat" else _EXACT)
    if not given:
        write_flat(exact, len(passages), e5.width, lambda rows, advance: e5.passages(passages[rows], advance))
    if kind != "flat":
        source = Dense(passages, exact, e5)
        if not isinstance(source.vectors, faiss.IndexFlat):
            raise InputError(f"{exact} is not a flat index, but an {type(source.vectors).__name__}")
        if given:
            source.check()
        write_approximate(folder / VECTORS, kind, source.vectors)
    Dense(passages, folder / VECTORS, e5).check()


def load_encoder(name: str | None) -> E5:
    from boundary_jax.retrieval.dense import E5

    return E5(name or DEFAULT_ENCODER)


def open_folder(folder: Path, encoder: str | None = None, gpu: bool = True) -> LocalIndex:
    """Opens a finished index. `encoder` says where the recorded encoder is now, if it has moved."""
    manifest = read_manifest(folder)
    if manifest["kind"] == "bm25":
        if encoder:
            raise InputError(f"{folder} is a BM25 index, which has no use for the encoder {encoder}")
        return Bm25(PassageStore(folder), folder, format_1_words if manifest["format_version"] == 1 else words)
    if "encoder" not in manifest:
        raise InputError(f"{folder} holds passages, but no index of them")
    from boundary_jax.retrieval.dense import Dense

    e5 = load_encoder(encoder or manifest["encoder"]["name"])
    _check_encoder(folder, manifest, e5)
    return Dense(PassageStore(folder), folder / VECTORS, e5, gpu)


def is_built(folder: Path) -> bool:
    return (folder / _MANIFEST).exists() and "files" in _read(folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest, after checking that the index is finished and that all its files are there."""
    manifest = _read(folder)
    if "files" not in manifest:
        raise InputError(f"{folder} is unfinished; run its `boundary-jax index` command again to resume")
    for name, size in manifest["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise InputError(f"{folder / name} is missing or damaged: it should have {size:,} bytes")
    return manifest


def check_corpus(folder: Path, manifest: dict[str, Any], corpus: str, digest: str) -> None:
    if manifest["corpus"]["sha256"] != digest:
        raise InputError(f"{folder} was built from other passages ({manifest['corpus']['source']}) than {corpus} holds")


def _check_encoder(folder: Path, manifest: dict[str, Any], e5: E5) -> None:
    recorded = manifest["encoder"]
    if differing := [key for key, value in e5.identity.items() if recorded[key] != value]:
        raise InputError(
            f"{folder} was built by the encoder {recorded['name']}, and {e5.name} has another {differing[0]}"
        )


def _read(folder: Path, advice: str = "") -> dict[str, Any]:
    if not (folder / _MANIFEST).is_file():
        raise InputError(f"{folder} is not an index folder: it has no {_MANIFEST}{advice}")
    try:
        manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        newer = manifest["format_version"] > FORMAT_VERSION
        if not newer and manifest["kind"] not in ("passages", *KINDS):
            raise KeyError(manifest["kind"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / _MANIFEST} is damaged, or another program's{advice}") from error
    if newer:
        raise InputError(f"{folder} has format {manifest['format_version']}, from a newer boundary_jax; upgrade")
    return manifest


def _save(folder: Path, manifest: dict[str, Any]) -> None:
    write_atomically(folder / _MANIFEST, json.dumps(manifest, indent=2) + "\n")
