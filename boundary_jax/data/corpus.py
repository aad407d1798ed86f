"""This module streams the passages of a corpus, one at a time.

A record stays one passage, with its text as it is, so that an index built elsewhere still fits.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from boundary_jax.data.columns import Columns, key_of, listed
from boundary_jax.data.documents import document_passages
from boundary_jax.data.files import DOCUMENT_SUFFIXES, RECORD_SUFFIXES, lines_of, members, report_left_out, suffix_of
from boundary_jax.data.folders import holds_queries
from boundary_jax.data.jsonl import Row
from boundary_jax.data.rows import stream_rows
from boundary_jax.data.sciq import support_sentences
from boundary_jax.data.sources import Source, parse_source
from boundary_jax.data.tfds import tfds_rows
from boundary_jax.errors import InputError
from boundary_jax.trajectory import Passage

_PLAIN_TEXT = ("contents", "text")  # These are in order of preference, and ahead of the other names.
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
        yield _passages(tfds_rows(source.location, source.use, None), columns)
        return
    if source.is_sciq_corpus:
        parts = (stream_rows(*member, columns) for path in source.files() for member in members(path, RECORD_SUFFIXES))
        yield support_sentences(record["support"] for rows in parts for _, record in rows)
        return
    for path in source.files():
        for name, stream in members(path, RECORD_SUFFIXES + DOCUMENT_SUFFIXES):
            if suffix_of(name) in DOCUMENT_SUFFIXES and not columns.chosen:
                yield document_passages(name, lines_of(name, stream))
            elif holds_queries(name.removeprefix(str(path))):  # Only an archive's member has more to its name.
                report_left_out(path, [name])
            else:
                yield _passages(stream_rows(name, stream, columns), columns)


def _passages(rows: Iterator[Row], columns: Columns) -> Iterator[Passage]:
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
        yield Passage(title, text)


def split_contents(contents: str, title: str) -> tuple[str, str]:
    """Splits wiki-18's `contents` into title and text. A first line that is not the row's `title` stays in the text."""
    line, is_split, rest = contents.partition("\n")
    line = line.strip()
    if line.startswith('"') and line.endswith('"'):
        line = line[1:-1].replace('""', '"').strip()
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
