"""This module chunks documents into passages of the length that wiki-18 has."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from boundary_jax.data.blocks import Block, markdown_blocks
from boundary_jax.data.columns import clean
from boundary_jax.data.conversion import to_markdown
from boundary_jax.data.files import (
    CONVERTED_SUFFIXES,
    MARKDOWN_SUFFIXES,
    lines_of,
    numbered_lines,
    reading,
    suffix_of,
    uncompressed,
)
from boundary_jax.errors import InputError
from boundary_jax.trajectory import Passage

PASSAGE_WORDS = 100
MAX_BINARY_BYTES, MAX_MARKUP_BYTES = 256 << 20, 32 << 20  # Plain text is streamed, and has no limit.

_UNSPACED = "\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # In Thai and CJK, a character is a word.
_WORD = re.compile(rf"(?:[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,100}})\s*")
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f][\"')\u201d]*\\s*$|\n\n")
_NAMELESS = ("readme", "index", "changelog", "license", "main")  # Such a file is known by its folder.
_HEADING_CHARACTERS = 100


def document_passages(name: str, source: str, stream: io.BufferedReader) -> Iterator[Passage]:
    """Yields passages whose title is the document's and then its headings. `source` is what a citation will name."""
    chunker, is_empty = _Chunker(source), True
    for block in _blocks(name, stream):
        for passage in chunker.add(block):
            is_empty = False
            yield passage
    if not (rest := list(chunker.close(level=0))) and is_empty:
        cause = "it has no text, and may be a scan; run OCR on it" if suffix_of(name) == ".pdf" else "it has no text"
        raise InputError(f"{name}: {cause}")
    yield from rest


def _blocks(name: str, stream: io.BufferedReader) -> Iterable[Block]:
    suffix = ".rst" if uncompressed(name).name.lower().endswith(".rst.txt") else suffix_of(name)  # Sphinx writes these.
    if suffix not in MARKDOWN_SUFFIXES + CONVERTED_SUFFIXES:
        return (Block("prose", [line]) for _, line in numbered_lines(name, lines_of(name, stream)))
    limit = MAX_BINARY_BYTES if suffix in (".pdf", ".docx") else MAX_MARKUP_BYTES
    with reading(name):
        if len(content := stream.read(limit + 1)) > limit:
            raise InputError(f"{name}: it is over the limit of {limit >> 20} MiB; split it")
    if suffix in CONVERTED_SUFFIXES:
        return markdown_blocks(name, to_markdown(name, suffix, content))
    return markdown_blocks(name, "".join(lines_of(name, io.BytesIO(content))))


class _Chunker:
    """A passage ends before a heading, with its page, after a table or code, or when full after a sentence."""

    def __init__(self, source: str) -> None:
        path = uncompressed(source)
        is_nameless = path.stem.lower() in _NAMELESS and path.parent != PurePath()
        self._source, self._title = source, clean(f"{path.parent.name} {path.stem}" if is_nameless else path.stem)
        self._is_named, self._has_body = False, True
        self._headings: dict[int, str] = {}
        self._page: int | None = None
        self._words: list[str] = []

    def add(self, block: Block) -> Iterator[Passage]:
        if block.kind == "title" or (block.kind == "heading" and block.number == 1 and not self._is_named):
            self._title, self._is_named = clean(block.lines[0])[:_HEADING_CHARACTERS] or self._title, True
        if block.kind == "heading":
            yield from self.close(block.number)
            self._headings = {level: text for level, text in self._headings.items() if level < block.number}
            self._headings[block.number], self._has_body = clean(block.lines[0]), False
            # A long "heading" is often a paragraph in large type, which the title would cut.
            if len(block.lines[0]) > _HEADING_CHARACTERS:
                yield from self._add_prose([f"{block.lines[0]}\n", "\n"])
        elif block.kind == "page":
            yield from self._flush()
            self._page = block.number
        elif block.kind == "prose":
            yield from self._add_prose(block.lines)
        elif block.kind != "title" and block.lines:
            yield from self._add_lines(block.lines, has_header=block.kind == "table")

    def close(self, level: int) -> Iterator[Passage]:
        """Ends a section. A heading with nothing under it becomes a passage, so that no text is lost."""
        yield from self._flush()
        if not self._has_body and level <= max(self._headings) and (heading := self._headings[max(self._headings)]):
            yield self._passage(heading)

    def _add_prose(self, lines: Sequence[str]) -> Iterator[Passage]:
        words = self._words
        for line in lines:
            if line.isspace() and words:
                words[-1] += "\n"
            for word in _WORD.finditer(line):
                if len(words) == PASSAGE_WORDS:
                    ends = (n for n in range(len(words), len(words) // 2, -1) if _SENTENCE_END.search(words[n - 1]))
                    yield self._passage(self._take(next(ends, len(words))))
                words.append(word[0])

    def _add_lines(self, lines: Sequence[str], has_header: bool) -> Iterator[Passage]:
        """The first part follows the prose that leads to it, if there is room. Every part has the table's header."""
        header, body = list(lines[:has_header]), [part for line in lines[has_header:] for part in _cut_line(line)]
        if len(self._words) + sum(map(_count, lines)) > PASSAGE_WORDS and len(self._words) > PASSAGE_WORDS // 2:
            yield from self._flush()
        size = len(self._words) + sum(map(_count, header))
        part, rows = [*filter(None, [self._take(len(self._words))]), *header], 0
        for line in body:
            if rows and size + _count(line) > PASSAGE_WORDS:
                yield self._passage("\n".join(part))
                part, size, rows = [*header], sum(map(_count, header)), 0
            part.append(line)
            size, rows = size + _count(line), rows + bool(line.strip())
        if rows or not body:
            yield self._passage("\n".join(part))

    def _flush(self) -> Iterator[Passage]:
        if self._words:
            yield self._passage(self._take(len(self._words)))

    def _take(self, count: int) -> str:
        text = " ".join("".join(self._words[:count]).split())
        del self._words[:count]
        return text

    def _passage(self, text: str) -> Passage:
        self._has_body = self._is_named = True
        path = [heading[:_HEADING_CHARACTERS] for heading in self._headings.values()]
        title = " > ".join([self._title, *(heading for heading in path if not self._title.startswith(heading))])
        return Passage(title, clean(text), self._source, self._page)


def _count(line: str) -> int:
    return sum(word.strip() != "|" for word in _WORD.findall(line))


def _cut_line(line: str) -> list[str]:
    words = _WORD.findall(line)
    if len(words) <= PASSAGE_WORDS:
        return [line]
    return ["".join(words[first : first + PASSAGE_WORDS]) for first in range(0, len(words), PASSAGE_WORDS)]
