"""This module builds, resumes, updates and opens an index folder. docs/retrieval.md gives its format."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boundary_jax.data.corpus import read_passages
from boundary_jax.data.jsonl import sole_writer, write_atomically
from boundary_jax.data.sources import absolute_source
from boundary_jax.digests import digest
from boundary_jax.errors import InputError
from boundary_jax.retrieval.bm25 import Bm25, write_bm25
from boundary_jax.retrieval.retriever import DEFAULT_ENCODER, KINDS, LocalIndex
from boundary_jax.retrieval.store import PassageStore, passages_digests, write_store
from boundary_jax.retrieval.words import format_1_words, words

if TYPE_CHECKING:
    from boundary_jax.retrieval.dense import E5

FORMAT_VERSION = 3
VECTORS = "index.faiss"
_MANIFEST, _LOCK, _EXACT = "index.json", ".lock", "exact.faiss"
_UPDATE = "update-"
_DATA_FILES = ("passages.*", "origins.*", "terms.*", "postings.*", VECTORS)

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
        manifest = _read(folder) if (folder / _MANIFEST).exists() else {}
        if "corpus" in manifest and (digests := _changed(corpus, folder, manifest, kind, e5)):
            manifest = _update(corpus, folder, manifest, digests, e5, vectors) if "files" in manifest else {}
        return _build(corpus, folder, manifest, kind, e5, vectors)["corpus"]["passages"]


def _build(
    corpus: str,
    folder: Path,
    manifest: dict[str, Any],
    kind: str,
    e5: E5 | None,
    vectors: Path | None,
    old: Path | None = None,
) -> dict[str, Any]:
    """Stores the passages and indexes them, as far as the manifest says that this is still to do."""
    if "corpus" not in manifest:
        manifest = {"format_version": FORMAT_VERSION, "kind": kind}
        if e5:
            local = Path(e5.name).expanduser()
            manifest["encoder"] = {"name": str(local.resolve()) if local.is_dir() else e5.name, **e5.identity}
        _save(folder, manifest)
        _remove_data(folder)
        source, digests = absolute_source(corpus, "corpus"), write_store(read_passages(corpus), folder)
        manifest["corpus"] = {"source": source, "passages": len(PassageStore(folder)), **digests._asdict()}
        _save(folder, manifest)
    if "files" not in manifest:
        if e5:
            _write_vectors(folder, kind, e5, vectors, old)
        elif kind == "bm25":
            write_bm25(PassageStore(folder), folder)
        files = {path.name: path.stat().st_size for pattern in _DATA_FILES for path in sorted(folder.glob(pattern))}
        _save(
            folder, manifest := manifest | {"format_version": FORMAT_VERSION, "files": files}
        )  # Any format may resume.
        if kind != "ivf":  # Only its vectors are rounded, so an update needs the exact ones.
            (folder / _EXACT).unlink(missing_ok=True)
    return manifest


def _changed(corpus: str, folder: Path, manifest: dict[str, Any], kind: str, e5: E5 | None) -> Sequence[str] | None:
    """Returns the corpus's digests if it has changed. Another kind, encoder or corpus must not replace an index."""
    if manifest["kind"] != kind:
        raise InputError(f"{folder} holds an index of the kind {manifest['kind']}, not {kind}; use a new folder")
    if e5:
        _check_encoder(folder, manifest, e5)
    digests, recorded = passages_digests(read_passages(corpus)), manifest["corpus"]
    is_same_place = absolute_source(corpus, "corpus") == recorded["source"]
    if is_same_place and digests != (recorded["sha256"], recorded.get("origins_sha256", digests.origins_sha256)):
        return digests
    check_corpus(folder, manifest, corpus, digests.sha256)
    log.info("%s is already built." if "files" in manifest else "Resuming %s.", folder)
    return None


def _update(
    corpus: str, folder: Path, old: dict[str, Any], digests: Sequence[str], e5: E5 | None, vectors: Path | None
) -> dict[str, Any]:
    """Builds the new index in a subfolder. One write of the manifest switches to it, and only then the old one goes."""
    log.info("Updating %s, since its corpus has changed.", folder)
    data = folder / f"{_UPDATE}{digest([old, digests])[:16]}"
    begun = _read(data) if (data / _MANIFEST).exists() else {}
    built = _build(corpus, data, begun, old["kind"], e5, vectors, data_folder(folder, old))
    _save(folder, manifest := built | {"data": data.name})
    _remove_data(folder)
    for other in set(folder.glob(f"{_UPDATE}*")) - {data}:
        shutil.rmtree(other)
    return manifest


def _remove_data(folder: Path) -> None:
    for path in [path for pattern in (*_DATA_FILES, _EXACT) for path in folder.glob(pattern)]:
        path.unlink()


def data_folder(folder: Path, manifest: dict[str, Any]) -> Path:
    return folder / manifest.get("data", "")


def _write_vectors(folder: Path, kind: str, e5: E5, given: Path | None, old: Path | None) -> None:
    import faiss

    from boundary_jax.retrieval.dense import Dense, embedder
    from boundary_jax.retrieval.vectors import write_approximate, write_flat

    passages = PassageStore(folder)
    exact = given or folder / (VECTORS if kind == "flat" else _EXACT)
    if not given:
        earlier = None
        if old:
            earlier = Dense(PassageStore(old), old / (_EXACT if (old / _EXACT).exists() else VECTORS), e5)
        write_flat(exact, len(passages), e5.width, embedder(passages, e5, earlier))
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
    data = data_folder(folder, manifest)
    passages = PassageStore(data, Path(manifest["corpus"]["source"]).name)
    if manifest["kind"] == "bm25":
        if encoder:
            raise InputError(f"{folder} is a BM25 index, which has no use for the encoder {encoder}")
        return Bm25(passages, data, format_1_words if manifest["format_version"] == 1 else words)
    if "encoder" not in manifest:
        raise InputError(f"{folder} holds passages, but no index of them")
    from boundary_jax.retrieval.dense import Dense

    e5 = load_encoder(encoder or manifest["encoder"]["name"])
    _check_encoder(folder, manifest, e5)
    return Dense(passages, data / VECTORS, e5, gpu)


def is_built(folder: Path) -> bool:
    return (folder / _MANIFEST).exists() and "files" in _read(folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest, after checking that the index is finished and that all its files are there."""
    manifest = _read(folder)
    if "files" not in manifest:
        raise InputError(f"{folder} is unfinished; run its `boundary-jax index` command again to resume")
    for name, size in manifest["files"].items():
        if not (file := data_folder(folder, manifest) / name).is_file() or file.stat().st_size != size:
            raise InputError(f"{file} is missing or damaged: it should have {size:,} bytes")
    return manifest


def check_corpus(folder: Path, manifest: dict[str, Any], corpus: str, sha256: str) -> None:
    if manifest["corpus"]["sha256"] != sha256:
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
