"""This module chooses the data files and the split in a folder, and downloads those on the Hugging Face hub."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

from boundary_jax.data.files import DOCUMENT_SUFFIXES, RECORD_SUFFIXES, is_dotfile, report_left_out, suffix_of
from boundary_jax.errors import InputError

SPLIT_NAMES = {"train": "train", "dev": "dev", "validation": "dev", "valid": "dev", "val": "dev", "test": "test"}
_PREFERENCES = {
    "train": ("train",),
    "validation": ("dev", "eval"),
    "test": ("test", "dev", "eval"),
    "corpus": ("train",),
}
_ABOUT = ("readme", "license", "licence", "dataset_info", "dataset_infos")

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*?))?/?")


def choose_split(holder: str, splits: Collection[str], use: str, split: str | None) -> str:
    """Returns the split that was asked for, or else the one that suits the use. Tests take `train` only if alone."""
    if use == "test" and not split and set(splits) == {"train"}:
        return "train"
    for wanted in [split] if split else _PREFERENCES[use]:
        for name in sorted(splits, key=lambda name: name != wanted):
            if SPLIT_NAMES.get(name, name) == SPLIT_NAMES.get(wanted, wanted):
                return name
    raise InputError(f"{holder} has no {split or use} split; add #split= and one of {', '.join(sorted(splits))}")


def choose_files(holder: str, names: Sequence[str], use: str, split: str | None) -> list[str]:
    """Returns the data files among `names`, which are relative to the folder. Splits are not mixed."""
    names = sorted(name for name in names if not is_dotfile(name))
    data = [name for name in names if PurePath(name).stem.lower() not in _ABOUT]
    chosen = [name for name in data if suffix_of(name) in RECORD_SUFFIXES]
    if use == "corpus":
        chosen = [name for name in chosen if not holds_queries(name)]
        if not chosen or any(suffix_of(name) in DOCUMENT_SUFFIXES for name in data):
            chosen = sorted([*chosen, *(name for name in names if suffix_of(name) in DOCUMENT_SUFFIXES)])
    elif (splits := {name: found for name in chosen if (found := _split_of(name))}) or split:
        if not splits:
            raise InputError(f"{holder}: #split does not apply, as no file is named for a split")
        if set(splits.values()) == {"train"}:  # The other files are then the held-out ones, whatever they are called.
            splits |= {name: _other_split(name) for name in chosen if name not in splits}
        split = choose_split(holder, set(splits.values()), use, split)
        chosen = [name for name in splits if splits[name] == split]
    if not chosen:
        raise InputError(f"{holder} holds no {'document or passage' if use == 'corpus' else 'question'} files")
    report_left_out(holder, sorted(set(data) - set(chosen)))
    return chosen


def holds_queries(name: str) -> bool:
    """Returns whether the file has queries or judgements, which a retrieval benchmark keeps beside its corpus."""
    return bool(re.search(r"(?:^|/)(?:\w+[-_.])?(?:queries|qrels|questions)(?![a-z])", name.lower()))


def _other_split(name: str) -> str:
    return "eval" if re.search(r"(?<![a-z])eval", name.lower()) else PurePath(name).name.partition(".")[0]


def _split_of(name: str) -> str | None:
    return next((SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower())[::-1] if word in SPLIT_NAMES), None)


def hub_files(address: str, use: str, split: str | None) -> list[Path]:
    """Downloads a file, a glob's matches or a folder's split into the hub's cache. No dataset script is ever run."""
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
