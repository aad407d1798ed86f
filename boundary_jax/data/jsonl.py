"""This module reads JSON Lines files with line numbers, and writes files whole or not at all."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from boundary_jax.data.files import decompressed, lines_of, numbered_lines, reading
from boundary_jax.errors import InputError

Row = tuple[str, dict[str, Any]]  # A row is a record's location, as in "file:line", and the record.


class _Decimal(float):
    def __init__(self, written: str) -> None:
        self.written = written  # The answer 3.10 is not the answer 3.1.


DECODER = json.JSONDecoder(parse_float=_Decimal)
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_records(path: str | Path) -> Iterator[Row]:
    """Yields the rows of a plain or compressed file."""
    with reading(path), Path(path).expanduser().open("rb") as file:
        yield from jsonl_rows(str(path), lines_of(str(path), decompressed(file)))


def jsonl_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in numbered_lines(name, lines):
        where = f"{name}:{number}"
        if not (line := line.strip()):
            continue
        try:
            record, end = DECODER.raw_decode(line)  # This is faster than json.loads, over 21 million rows.
            if end < len(line):
                raise ValueError("more follows the first")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: expected one JSON object per line ({getattr(error, 'msg', error)})") from error
        yield where, checked_record(record, line, where)


def checked_record(value: object, text: str, where: str) -> dict[str, Any]:
    """Returns `value`, which was parsed from `text`, or raises if it cannot be a row."""
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected one JSON object per row, got a {type(value).__name__}")
    if _ESCAPED_SURROGATE.search(text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise InputError(f"{where}: half of a surrogate pair, such as a cut emoji, is not valid text")
    return value


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.boundary-jax-partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)


@contextmanager
def sole_writer(lock_file: Path, refusal: str) -> Iterator[None]:
    """Holds a lock for the block, or raises `refusal` at once if another process has it. It makes the lock's folder."""
    try:
        held = filelock.FileLock(lock_file, blocking=False).acquire()
    except filelock.Timeout as error:
        raise InputError(refusal) from error
    with held:
        yield


def records_text(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, records_text(records))
