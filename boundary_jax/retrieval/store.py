"""The store keeps passages in memory-mapped files, so opening reads nothing and a lookup reads one passage."""

import hashlib
import mmap
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from boundary_jax.errors import InputError
from boundary_jax.trajectory import Passage

_OFFSET, _SPAN = struct.Struct("<Q"), struct.Struct("<2Q")
_PASSAGES, _ORIGINS = "passages", "origins"


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def _string_writer(stem: Path) -> Iterator[Callable[[str], object]]:
    """Yields a function that writes strings end to end in STEM.utf8, and their bounds in STEM.offsets."""
    with stem.with_suffix(".utf8").open("wb") as text, stem.with_suffix(".offsets").open("wb") as offsets:
        end = 0

        def write(string: str) -> None:
            nonlocal end
            end += text.write(string.encode(errors="replace"))  # A file's name need not be valid text.
            offsets.write(_OFFSET.pack(end))

        write("")
        yield write


def write_strings(strings: Iterable[str], stem: Path) -> None:
    with _string_writer(stem) as write:
        for string in strings:
            write(string)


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
    def __init__(self, folder: Path, source: str = "") -> None:
        """`source` is that of every passage in a store from before format 3, which kept none."""
        self._strings, self._source = Strings(folder / _PASSAGES), source
        self._origins = Strings(folder / _ORIGINS) if (folder / _ORIGINS).with_suffix(".offsets").exists() else None

    def __len__(self) -> int:
        return len(self._strings) // 2

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        page, _, source = self._origins[row].partition(" ") if self._origins else ("", "", self._source)
        return Passage(self._strings[2 * row], self._strings[2 * row + 1], source, int(page) if page else None)


class Digests(NamedTuple):
    """They cover the passages and their order, whatever the layout or compression of their files."""

    sha256: str  # This covers what the policy reads.
    origins_sha256: str


def _origin(passage: Passage) -> str:
    return f"{'' if passage.page is None else passage.page} {passage.source}"


def passages_digests(passages: Iterable[Passage], keep: Callable[[Passage], object] = bool) -> Digests:
    content, origins = hashlib.sha256(), hashlib.sha256()
    for passage in tqdm(passages, "Reading the corpus", unit=" passages", delay=2):
        content.update(f"{len(passage.title)} {len(passage.text)} {passage.title}{passage.text}".encode())
        origins.update(f"{_origin(passage)}\0".encode(errors="replace"))
        keep(passage)
    return Digests(content.hexdigest(), origins.hexdigest())


def write_store(passages: Iterable[Passage], folder: Path) -> Digests:
    with _string_writer(folder / _PASSAGES) as write, _string_writer(folder / _ORIGINS) as write_origin:
        digests = passages_digests(passages, lambda p: (write(p.title), write(p.text), write_origin(_origin(p))))
    if not (folder / _PASSAGES).with_suffix(".utf8").stat().st_size:
        raise InputError("the corpus has no text")
    return digests
