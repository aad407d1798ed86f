"""This module downloads datasets from the Hugging Face hub. Only data is fetched; a dataset's script is never run."""

import fnmatch
import re
from pathlib import Path

from boundary_jax.data.files import DOCUMENT_SUFFIXES, RECORD_SUFFIXES, suffix_of
from boundary_jax.data.folders import choose_files
from boundary_jax.errors import InputError

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*?))?/?")


def hub_files(address: str, use: str, split: str | None) -> list[Path]:
    """Downloads a file, a glob's matches or a folder's split into the hub's cache."""
    import huggingface_hub

    if not (parts := _ADDRESS.fullmatch(address)):
        raise InputError(f"{address}: expected hf://datasets/OWNER/NAME[@REVISION][/PATH]")
    repo, revision, path = parts["repo"], parts["revision"], parts["path"] or ""
    is_glob = bool(re.search(r"[*?\[]", path))
    is_file = not is_glob and suffix_of(path) in RECORD_SUFFIXES + DOCUMENT_SUFFIXES
    if split and (is_glob or is_file):
        raise InputError(f"{address}: #split applies to a folder, and this names files")
    try:
        # One file needs no listing, so once it is cached it needs no network.
        names = [path] if is_file else huggingface_hub.list_repo_files(repo, repo_type="dataset", revision=revision)
        if is_glob:
            names = sorted(name for name in names if fnmatch.fnmatchcase(name, path))
        elif not is_file:
            folder = f"{path}/" if path else ""
            inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
            names = [folder + name for name in choose_files(address, inside, use, split)]
        return [
            Path(str(huggingface_hub.hf_hub_download(repo, name, repo_type="dataset", revision=revision)))
            for name in names
        ]
    except InputError:
        raise
    except Exception as error:  # Its HTTP library differs between releases, and so do the classes of its errors.
        raise InputError(f"the hub did not supply {address}: {' '.join(str(error).split()):.300}") from error
