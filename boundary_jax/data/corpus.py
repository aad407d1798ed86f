"""This module streams the passages of a corpus, one at a time.

A record stays one passage, with its text as it is, so that an index built elsewhere still fits.
"""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from boundary_jax.data.columns import Columns, key_of, listed
from boundary_jax.data.conversion import MissingConverter
from boundary_jax.data.documents import document_passages
from boundary_jax.data.files import DOCUMENT_SUFFIXES, RECORD_SUFFIXES, members, report_left_out, suffix_of, warn_once
from boundary_jax.data.folders import holds_queries
from boundary_jax.data.jsonl import Row
from boundary_jax.data.rows import stream_rows
from boundary_jax.data.sciq import support_sentences
from boundary_jax.data.sources import Source, parse_source
from boundary_jax.data.tfds import tfds_rows
from boundary_jax.errors import InputError
from boundary_jax.protocol import read_title_line
from boundary_jax.trajectory import Passage

_PLAIN_TEXT = ("contents", "text")  # These are in order of preference, and ahead of the other names.
_SOURCES = ("url", "source", "path")
_ORIGIN_KEYS = frozenset((*_SOURCES, "page", "metadata"))
_HELD_PASSAGES = 100_000
_ALIASES = {
    "text": (*_PLAIN_TEXT, "content", "passage", "passage_text", "paragraph_text", "body", "document", "page_content"),
    "title": ("title", "wikipedia_title", "doc_title"),
}


def read_passages(source: str | Path) -> Iterator[Passage]:
    """Streams the passages. It raises at once if the source, or its first passage, cannot be read."""
    passages = itertools.chain.from_iterable(_parts(parse_source(source, "corpus")))
    if (first := next(passages, None)) is None:
        raise InputError(f"{source} holds no passages")
    return itertools.chain([first], passages)


def _parts(source: Source) -> Iterator[Iterator[Passage]]:
    columns = Columns(_ALIASES, ("text",), source.columns)
    if source.is_tfds:
        yield _passages(tfds_rows(source.location, source.use, None), columns, source.location)
        return
    if source.is_sciq_corpus:
        parts = (stream_rows(*member, columns) for path in source.files() for member in members(path, RECORD_SUFFIXES))
        yield support_sentences(record["support"] for rows in parts for _, record in rows)
        return
    files = source.files()
    given = Path(source.location).expanduser()
    root = given if given.is_dir() else Path(os.path.commonpath([path.absolute().parent for path in files]))
    # Among documents, one bad file must not stop the rest. A data set's files must all be whole.
    forgives = given.is_dir() or len(files) > 1
    has_documents = any(suffix_of(path) in DOCUMENT_SUFFIXES for path in files)
    for path in files:
        passages = _file_parts(path, str(path.absolute().relative_to(root.absolute())), columns)
        yield _unless_unreadable(passages) if forgives and has_documents else passages


def _file_parts(path: Path, source: str, columns: Columns) -> Iterator[Passage]:
    for name, stream in members(path, RECORD_SUFFIXES + DOCUMENT_SUFFIXES):
        inner = name.removeprefix(str(path))  # Only an archive's member has more to its name.
        if suffix_of(name) in DOCUMENT_SUFFIXES and not columns.chosen:
            passages = document_passages(name, source + inner, stream)
            yield from _unless_unreadable(passages) if inner else passages
        elif holds_queries(inner):
            report_left_out(path, [name])
        else:
            yield from _passages(stream_rows(name, stream, columns), columns, source + inner)


def _unless_unreadable(passages: Iterator[Passage]) -> Iterator[Passage]:
    """Yields a file's passages, or none of them and its fault to the log. A fault deep in a huge file still raises."""
    try:
        first = list(itertools.islice(passages, _HELD_PASSAGES))
    except MissingConverter:
        raise
    except InputError as error:
        warn_once(f"Leaving out {error}")
        return
    yield from itertools.chain(first, passages)


def origin_of(row: Mapping[str, Any], otherwise: str = "") -> tuple[str, int | None]:
    """Returns the path or URL that a record names, and its page. LangChain and others keep them under `metadata`."""
    if _ORIGIN_KEYS.isdisjoint(map(key_of, row)):
        return otherwise, None
    fields = {key_of(name): value for name, value in row.items()}
    fields = {**(inner if isinstance(inner := fields.get("metadata"), dict) else {}), **fields}
    source = next(
        (value for name in _SOURCES if isinstance(value := fields.get(name), str) and value.strip()), otherwise
    )
    page = str(fields.get("page")).removesuffix(".0")
    return source.strip(), int(page) if page.isdecimal() and len(page) < 10 else None


def _passages(rows: Iterator[Row], columns: Columns, source: str) -> Iterator[Passage]:
    names = None
    for where, record in rows:
        if record.keys() != names:  # As a rule, this happens once for a whole file.
            names = record.keys()
            text_field, title_field = _fields(list(names), columns, where)
            has_title_line = key_of(text_field) == "contents"
        text, title = record[text_field], record[title_field] if title_field else None
        if isinstance(text, list) and all(isinstance(paragraph, str) for paragraph in text):
            text = "\n".join(map(str.strip, text))
        if not isinstance(text, str):
            raise InputError(f"{where}: no passage; {text_field} must be text, got {text!r:.60}")
        if isinstance(title, (list, dict)):
            raise InputError(f"{where}: {title_field} must be text, got {title!r:.60}")
        title = "" if title is None or title != title else str(title).strip()  # pandas writes no title as NaN.
        if has_title_line:
            title, text = split_contents(text, title)
        if not (text := text.strip()) and not title:
            raise InputError(f"{where}: no passage; {text_field} is empty")
        yield Passage(title, text, *origin_of(record, source))


def split_contents(contents: str, title: str) -> tuple[str, str]:
    """Splits wiki-18's `contents` into title and text. A first line that is not the row's `title` stays in the text."""
    line, is_split, rest = contents.partition("\n")
    line = read_title_line(line)
    return (line, rest) if is_split and title in ("", line) else (title, contents)


def _fields(names: Sequence[str], columns: Columns, where: str) -> tuple[str, str | None]:
    """Returns the row's own names for its text and its title."""
    texts, titles = (
        [name for alias in columns.names(role) for name in names if key_of(name) == key_of(alias)] for role in _ALIASES
    )
    for role, found in (("text", texts), ("title", titles)):
        if not found and (role == "text" or role in columns.chosen):
            raise InputError(
                f"{where}: no passage {role} under {columns.chosen.get(role, [role])[0]}; the row has {listed(names)}. "
                f"To use one of these, add #{role}=NAME to the file's name"
            )
    if len(texts) > 1 and key_of(texts[0]) not in _PLAIN_TEXT:
        raise InputError(
            f"{where}: each of {listed(texts)} could be the passage; "
            f"choose by adding #text={texts[0]} to the file's name"
        )
    return texts[0], titles[0] if titles else None
