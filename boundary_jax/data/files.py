"""This module reads files as streams of lines, whatever compression or archive they come in."""

import bz2
import functools
import gzip
import io
import logging
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from boundary_jax.errors import InputError

MAX_ROW = 64 << 20  # This counts characters. A question with whole web pages as its evidence takes a few million.
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".tar", ".tgz", ".zip")
MARKDOWN_SUFFIXES = (".md", ".markdown")
CONVERTED_SUFFIXES = (".pdf", ".docx", ".html", ".htm", ".xhtml", ".rst")
DOCUMENT_SUFFIXES = (".txt", ".text", *MARKDOWN_SUFFIXES, *CONVERTED_SUFFIXES)
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_BUFFER = 1 << 20
_BLANK, _MAX_BLANKS = re.compile(r'[\s,;|"]*'), 1_000_000

log = logging.getLogger(__name__)


def uncompressed(name: str | PurePath) -> PurePath:
    path = PurePath(name)
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def suffix_of(name: str | PurePath) -> str:
    """Returns the suffix under any compression, such as `.jsonl` for `nq.JSONL.gz`."""
    return uncompressed(name).suffix.lower()


def is_dotfile(name: str) -> bool:
    return any(part.startswith(".") and part != ".." for part in PurePath(name).parts)


def report_left_out(holder: object, names: Sequence[str], cause: str = "of another kind or split") -> None:
    if names:
        warn_once(f"{holder}: leaving out {len(names)} file(s), {cause}: {', '.join(names)}")


@functools.cache
def warn_once(message: str) -> None:
    """A command may read its sources several times."""
    log.warning("%s", message)


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the row is over the limit of {MAX_ROW:,} characters")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns errors of the system and the decompressors into an `InputError` that names the file."""
    try:
        yield
    except READ_ERRORS as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    except RecursionError as error:
        raise InputError(f"{name}: a value is nested too deeply") from error


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


def decompressed(file: Any) -> io.BufferedReader:
    """Returns the decompressed stream of a binary file, which stays the caller's to close."""
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if file.peek().startswith(magic)), None)
    return io.BufferedReader(opener(file) if opener else file, _BUFFER)


def members(path: Path, suffixes: Sequence[str]) -> Iterator[tuple[str, io.BufferedReader]]:
    """Yields (name, bytes) of the file itself or, if it is an archive, of each member with one of `suffixes`."""
    if suffix_of(path) in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook; save its sheet as CSV UTF-8")
    with reading(path), path.open("rb") as file:
        stream = decompressed(file)
        head = stream.peek()
        # The content decides, since wiki-18 is a tar that is named .jsonl.gz.
        if head[257:262] == b"ustar":
            entries = _tar_entries(stream)
        elif head.startswith(b"PK\x03\x04") and suffix_of(path) != ".docx":
            entries = _zip_entries(stream)
        else:
            yield str(path), stream
            return
        others = []
        for name, entry in entries:
            if suffix_of(name) in suffixes and not is_dotfile(name):
                yield f"{path}/{name}", decompressed(entry)
            elif not is_dotfile(name):
                others.append(name)
        report_left_out(path, others)


def _tar_entries(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            if member.isfile() and (entry := archive.extractfile(member)):
                yield member.name, entry
    stream.read()  # gzip checks its sum at the end.


def _zip_entries(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, archive.open(member)


def lines_of(name: str, stream: IO[bytes]) -> Iterator[str]:
    """Yields the lines. One over the limit comes in pieces, the first of them longer than MAX_ROW."""
    number, blanks = 1, 0
    with reading(name), io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        try:
            while line := text.readline(MAX_ROW + 1):
                if _BLANK.fullmatch(line) and (blanks := blanks + 1) > max(_MAX_BLANKS, 0.9 * number):
                    raise InputError(f"{name}:{number}: nearly all the lines so far are empty; remove them")
                yield line
                number += 1
        except UnicodeDecodeError as error:
            number += error.object.count(b"\n", 0, error.start)
            raise InputError(f"{name}:{number}: the text is not UTF-8; save the file as UTF-8") from error


def numbered_lines(name: str, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, and refuses one over the limit."""
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_ROW:
            raise too_large(f"{name}:{number}")
        yield number, line
