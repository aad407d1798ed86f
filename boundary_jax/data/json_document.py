"""This module streams the rows of a JSON document, since the benchmarks' files put half a gigabyte on one line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from boundary_jax.data.columns import Columns, key_of
from boundary_jax.data.files import MAX_ROW, too_large
from boundary_jax.data.jsonl import DECODER, Row, checked_record
from boundary_jax.errors import InputError

_HOLDERS = ("data", "rows", "records", "items", "examples", "questions", "passages", "documents", "corpus")
_SPACE = re.compile(r"\s*")
_AHEAD = 1 << 16


def document_rows(name: str, lines: Iterator[str], columns: Columns) -> Iterator[Row]:
    """Reads an array of rows, an object that holds one under a key such as `data`, or rows one after another."""
    cursor = _Cursor(name, lines)
    if cursor.peek() == "{":
        yield from _first_object(cursor, columns)
    while mark := cursor.peek():
        yield from _array(cursor) if mark == "[" else [cursor.row(cursor.where)]


class _Cursor:
    """A cursor is a moving window on the text, from which the json module takes one value at a time."""

    def __init__(self, name: str, lines: Iterator[str]) -> None:
        self._name, self._lines = name, lines
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._name}:{self._line}"

    def peek(self) -> str:
        """Returns the next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise InputError(f"{self.where}: not valid JSON (expected {' or '.join(marks)}, got {mark or 'the end'})")
        self._at += 1
        return mark

    def value(self) -> tuple[Any, str]:
        """Returns the next value, and its text."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend an error that a line end follows.
                if self._text.find("\n", error.pos) < 0 and self._extend():
                    continue
                self._advance(min(error.pos, len(self._text.rstrip())))
                near = self._text[self._at : self._at + 30].partition("\n")[0]
                raise InputError(f"{self.where}: not valid JSON ({error.msg}, at {near!r})") from error
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.where}: not valid JSON ({error})") from error
            if end - self._at > MAX_ROW:
                raise too_large(self.where)
            text = self._text[self._at : end]
            self._advance(end)
            return value, text

    def row(self, where: str) -> Row:
        return where, checked_record(*self.value(), where)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """Doubles what is left of the window, so that a long value is parsed few times."""
        pieces = [self._text[self._at :]]
        if len(pieces[0]) > MAX_ROW:
            raise too_large(self.where)
        wanted = max(len(pieces[0]), _AHEAD)
        while wanted > 0 and (line := next(self._lines, "")):
            pieces.append(line)
            wanted -= len(line)
        if len(pieces) > 1:
            self._text, self._at = "".join(pieces), 0
        return len(pieces) > 1


def _array(cursor: _Cursor) -> Iterator[Row]:
    cursor.take("[")
    number = 0
    while cursor.peek() != "]":
        number += 1
        yield cursor.row(f"{cursor.where} (row {number})")
        if cursor.peek() != "]":
            cursor.take(",]")
    cursor.take("]")


def _first_object(cursor: _Cursor, columns: Columns) -> Iterator[Row]:
    """Reads the first object key by key, since it may be the whole data set."""
    where, record, texts, holder = cursor.where, dict[str, Any](), [], None
    cursor.take("{")
    while cursor.peek() != "}":
        key = str(cursor.value()[0])
        cursor.take(":")
        if key_of(key) in _HOLDERS and cursor.peek() == "[" and not holder and not columns.is_row(record):
            holder = key
            yield from _array(cursor)
        else:
            record[key], text = cursor.value()
            texts.append(text)
        if cursor.peek() != "}":
            cursor.take(",}")
    cursor.take("}")
    if not holder:
        yield where, checked_record(record, "".join(texts), where)
    elif columns.is_row(record) or any(key_of(key) in _HOLDERS for key in record):
        raise InputError(f"{where}: cannot tell whether the rows are under {holder} or beside it; save them as a list")
