"""The store keeps passages in memory-mapped files, so opening reads nothing and a lookup reads one passage."""

import hashlib
import itertools
import mmap
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from boundary_jax.errors import InputError
from boundary_jax.trajectory import Passage

_OFFSET, _SPAN = struct.Struct("<Q"), struct.Struct("<2Q")
_PASSAGES = "passages"


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def write_strings(strings: Iterable[str], stem: Path) -> None:
    """Writes the strings end to end in STEM.utf8, and their bounds in STEM.offsets."""
    with stem.with_suffix(".utf8").open("wb") as text, stem.with_suffix(".offsets").open("wb") as offsets:
        for end in itertools.accumulate((text.write(string.encode()) for string in strings), initial=0):
            offsets.write(_OFFSET.pack(end))


class Strings(Sequence[str]):
    def __init__(self, stem: Path) -> None:
        self._text, self._offsets = map_file(stem.with_suffix(".utf8")), map_file(stem.with_suffix(".offsets"))
        self._rows = range(len(self._offsets) // _OFFSET.size - 1)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        start, end = _SPAN.unpack_from(self._offsets, self._rows[row] * _OFFSET.size)
        return self._text[start:end].decode()


class PassageStore(Sequence[Passage]):
    def __init__(self, folder: Path) -> None:
        self._strings = Strings(folder / _PASSAGES)

    def __len__(self) -> int:
        return len(self._strings) // 2

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        return Passage(self._strings[2 * row], self._strings[2 * row + 1])


def _titles_and_texts(passages: Iterable[Passage], digest: Any) -> Iterator[str]:
    for passage in tqdm(passages, "Reading the corpus", unit=" passages", delay=2):
        digest.update(f"{len(passage.title)} {len(passage.text)} {passage.title}{passage.text}".encode())
        yield passage.title
        yield passage.text


def passages_digest(passages: Iterable[Passage]) -> str:
    """Returns a digest of the passages and their order, whatever the name, layout or compression of their files."""
    digest = hashlib.sha256()
    for _ in _titles_and_texts(passages, digest):
        pass
    return digest.hexdigest()


def write_store(passages: Iterable[Passage], folder: Path) -> str:
    """Writes the passages, and returns their `passages_digest`."""
    digest = hashlib.sha256()
    write_strings(_titles_and_texts(passages, digest), folder / _PASSAGES)
    if not (folder / _PASSAGES).with_suffix(".utf8").stat().st_size:
        raise InputError("the corpus has no text")
    return digest.hexdigest()
