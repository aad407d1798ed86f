"""A source is a string that says where rows are, and may end in choices: `sheet.csv#question=1,answer=5+6`."""

import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

from boundary_jax.data import sciq, tfds
from boundary_jax.data.benchmarks import BENCHMARKS, benchmark_file, benchmark_named
from boundary_jax.data.files import uncompressed
from boundary_jax.data.folders import SPLIT_NAMES, choose_files, hub_files
from boundary_jax.errors import InputError

Use = Literal["train", "validation", "test", "corpus"]

_CHOICES = re.compile(r"(?P<location>.+)#(?P<choices>\w+=[^#]*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?]|\[.*?\]")
_QUESTION_CHOICES = ("question", "answer", "id", "name", "split")
_CORPUS_CHOICES = ("text", "title")


@dataclass(frozen=True)
class Source:
    location: str  # It is a path, a glob, or an hf:// or tfds:// address.
    choices: Mapping[str, str]
    use: Use

    @property
    def is_tfds(self) -> bool:
        return self.location.startswith(tfds.SCHEME)

    @property
    def is_sciq_corpus(self) -> bool:
        return self.location == sciq.REPOSITORY and self.use == "corpus" and not self.choices

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        chosen = {role: names for role, names in self.choices.items() if role not in ("name", "split")}
        return {role: tuple(names.split("+")) if role == "answer" else (names,) for role, names in chosen.items()}

    def files(self) -> list[Path]:
        split = self.choices.get("split")
        if self.is_tfds:
            return tfds.tfds_files(self.location, self.use, split)
        if self.is_sciq_corpus:
            return [path for address in sciq.FILES.values() for path in hub_files(address, self.use, None)]
        if self.location.startswith("hf://"):
            files = hub_files(self.location, self.use, split)
        elif "://" in self.location:
            raise InputError(f"{self.location}: only hf:// and tfds:// addresses are read; download the file first")
        else:
            files = _local_files(self.location, self.use, split)
        if not files:
            raise InputError(f"no file matches {self.location}")
        return files


def parse_source(source: str | Path, use: Use) -> Source:
    location, choices = _split_choices(source)
    known = _CORPUS_CHOICES if use == "corpus" else _QUESTION_CHOICES
    for key, value in choices.items():
        if key not in known or not value or "0" in value.split("+"):
            raise InputError(
                f"{source}: after # write KEY=VALUE, with commas, for {', '.join(known)}; columns count from 1"
            )
    if use != "corpus" and (benchmark := _short_name(location)):
        location = benchmark_file(benchmark, use, choices.pop("split", None))
    elif _short_name(location) == "sciq":
        location = sciq.REPOSITORY
    return Source(location, choices, use)


def absolute_source(source: str | Path, use: Use) -> str:
    """Returns the source, written so that it means the same from any directory. Nothing is downloaded."""
    parsed = parse_source(source, use)
    location = parsed.location
    if parsed.is_tfds and (folder := tfds.prepared_folder(location)):
        location = f"{tfds.SCHEME}{folder.resolve()}"
    elif "://" not in location:
        path = Path(location).expanduser()
        # A link keeps its own name, which gives the file's format and benchmark.
        location = str(glob.escape(os.getcwd()) / path if _is_glob(path) else path.parent.resolve() / path.name)
    return "#".join(filter(None, (location, ",".join(map("=".join, parsed.choices.items())))))


def source_files(source: str | Path, use: Use) -> list[Path]:
    """Returns the local files that a source reads, in order. Remote files are downloaded first."""
    return parse_source(source, use).files()


def source_name(source: str | Path) -> str:
    """Returns the name for results: `mine` for `data/mine.jsonl.gz`, `nq_dev` for `nq#split=dev` or `nq/dev.jsonl`."""
    location, choices = _split_choices(source)
    if "name" in choices:
        return choices["name"]
    if location.startswith(tfds.SCHEME):
        folder = tfds.prepared_folder(location)
        parts = [part for part in folder.resolve().parts if not re.fullmatch(r"[\d.]+", part)] if folder else []
        name = parts[-1] if parts else re.split("[/:]", location.removeprefix(tfds.SCHEME))[0]
    else:
        name = _short_name(location) or file_name(location)
    return f"{name}_{choices['split']}" if "split" in choices else name


def file_name(location: str | Path) -> str:
    path = uncompressed(location)
    stem = _WILDCARD.sub("", path.stem).strip("._- ") if _is_glob(Path(location)) else path.stem
    folder = next((part for part in PurePath(location).parent.parts[::-1] if not _WILDCARD.search(part)), "")
    if re.split("[-_.]", stem.lower())[0] in SPLIT_NAMES and (benchmark := benchmark_named(path.parent.name)):
        return f"{benchmark}_{stem}"
    return stem or folder or "questions"


def _split_choices(source: str | Path) -> tuple[str, dict[str, str]]:
    parts = _CHOICES.fullmatch(str(source))
    if not parts or _exists(source):
        return str(source), {}
    pairs = [choice.partition("=") for choice in parts["choices"].split(",")]
    if len({key for key, _, _ in pairs}) < len(pairs):
        raise InputError(f"{source}: a choice is repeated; join answer columns with +, as in #answer=5+6")
    return parts["location"], {key.strip(): value.strip() for key, _, value in pairs}


def _exists(path: str | Path) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _short_name(location: str) -> str | None:
    return None if _exists(location) else benchmark_named(location)


def _is_glob(path: Path) -> bool:
    return bool(_WILDCARD.search(str(path))) and not _exists(path)


def _local_files(location: str, use: Use, split: str | None) -> list[Path]:
    path = Path(location).expanduser()
    if location and path.is_dir():
        names = [name for name in glob.glob("**", root_dir=path, recursive=True) if not (path / name).is_dir()]
        return [path / name for name in choose_files(location, names, use, split)]
    if split:
        raise InputError(f"{location}: #split applies to a benchmark, a folder or a data set, and this names files")
    if _is_glob(path):
        return [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(name)]
    if not (location and path.exists()):
        hint = "" if use == "corpus" or path.suffix else f"; the benchmarks are {', '.join(BENCHMARKS)} and sciq"
        raise InputError(f"cannot read {location}: No such file or directory{hint}")
    return [path]
