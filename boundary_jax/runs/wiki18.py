"""This module fetches the papers' retriever: the wiki-18 corpus, and Search-R1's E5 index, which comes in parts."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

import filelock

from boundary_jax import schema
from boundary_jax.cache import cache_folder
from boundary_jax.errors import InputError

CORPUS = "hf://datasets/PeterJinGo/wiki-18-corpus/wiki-18.jsonl.gz"
_INDEX_REPOSITORY, _PARTS = "PeterJinGo/wiki-18-e5-index", ("part_aa", "part_ab")

log = logging.getLogger(__name__)


def index_file() -> Path:
    return cache_folder() / "wiki-18" / "e5_Flat.index"


def or_wiki18(retrieval: schema.Retrieval) -> schema.Retrieval:
    """Returns the retrieval settings, with wiki-18 filled in if they have nothing to search."""
    return retrieval if retrieval.is_set else replace(retrieval, corpus=CORPUS, index=str(index_file()))


def fetch_index() -> None:
    """Downloads and joins the index. It gets its name only once it is whole, and its parts are kept until then."""
    from boundary_jax.retrieval.vectors import open_vectors

    index = index_file()
    folder, partial = index.with_name("parts"), index.with_suffix(".partial")
    with filelock.FileLock(index.with_suffix(".lock")):
        if not index.exists():
            # A killed process may have left these. Neither a download nor a join can be trusted to resume.
            for leftover in [partial, *folder.rglob("*.incomplete")]:
                leftover.unlink(missing_ok=True)
            parts = _download_parts(folder)
            log.info("Joining the parts of %s.", index)
            with partial.open("wb") as joined:
                for part in parts:
                    with part.open("rb") as file:
                        shutil.copyfileobj(file, joined, 1 << 24)
                joined.flush()
                os.fsync(joined.fileno())
            try:
                open_vectors(partial)
            except InputError as error:
                raise InputError(f"{error}; delete {folder} to download its parts again") from error
            partial.replace(index)
        shutil.rmtree(folder, ignore_errors=True)


def _download_parts(folder: Path) -> list[Path]:
    import huggingface_hub

    missing = [name for name in _PARTS if not (folder / name).exists()]
    try:
        listing = huggingface_hub.list_repo_tree(_INDEX_REPOSITORY, repo_type="dataset") if missing else []
        downloads = sum(getattr(file, "size", 0) for file in listing if file.path in missing)
        joined = downloads + sum((folder / name).stat().st_size for name in _PARTS if name not in missing)
        if (needed := downloads + joined) > (free := shutil.disk_usage(folder.parent).free):
            raise InputError(
                f"the index and its parts need {needed / 1e9:.0f} GB more in {folder.parent}, which has "
                f"{free / 1e9:.0f} GB free; set BOUNDARY_JAX_CACHE to a folder on a larger disk"
            )
        for name in missing:  # They stay out of the hub's cache, which would keep them for good.
            huggingface_hub.hf_hub_download(_INDEX_REPOSITORY, name, repo_type="dataset", local_dir=folder)
    except InputError:
        raise
    except Exception as error:  # The classes of its errors differ between releases.
        raise InputError(f"the hub did not supply {_INDEX_REPOSITORY}: {error!s:.300}") from error
    return [folder / name for name in _PARTS]
