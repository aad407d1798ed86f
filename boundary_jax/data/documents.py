"""This module chunks text and Markdown files into passages of the length that wiki-18 has."""

import itertools
import re
from collections.abc import Iterator, Sequence

from boundary_jax.data.columns import clean
from boundary_jax.data.files import numbered_lines, suffix_of, uncompressed
from boundary_jax.trajectory import Passage

PASSAGE_WORDS = 100

_UNSPACED = "\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # In Thai and CJK, a character is a word.
_WORD = re.compile(rf"(?:[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,100}})\s*")
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f][\"')\u201d]*\\s*$|\n\n")
_HEADING = re.compile(r"#{1,6}\s")
_FENCE = re.compile(r"\s*(```|~~~)")
_TITLE = re.compile(r"""(?:#|title:)\s+(["']?)(?P<title>\S.*?)\1[\s#]*""")
_TITLE_LINES = 20


def document_passages(name: str, lines: Iterator[str]) -> Iterator[Passage]:
    """Yields passages under the document's title. Each ends before a heading or, when full, after a sentence."""
    is_markdown = suffix_of(name) in (".md", ".markdown")
    head = list(itertools.islice(lines, _TITLE_LINES))
    title = clean((is_markdown and _title_in(head)) or uncompressed(name).stem)
    words, has_body, in_code = list[str](), False, False
    for _, line in numbered_lines(name, itertools.chain(head, lines)):
        in_code ^= bool(_FENCE.match(line))
        is_heading = is_markdown and not in_code and _HEADING.match(line)
        if is_heading and has_body:
            yield _passage(title, words)
            words, has_body = [], False
        if line.isspace() and words:
            words[-1] += "\n"
        for word in _WORD.finditer(line):
            if len(words) == PASSAGE_WORDS:
                ends = (end for end in range(len(words), len(words) // 2, -1) if _SENTENCE_END.search(words[end - 1]))
                cut = next(ends, len(words))
                yield _passage(title, words[:cut])
                del words[:cut]
            words.append(word[0])
            has_body |= not is_heading
    if words:
        yield _passage(title, words)


def _title_in(lines: Sequence[str]) -> str | None:
    """Returns the title in the front matter or the first top-level heading."""
    prose = itertools.takewhile(lambda line: not _FENCE.match(line), lines)
    return next((found["title"] for found in map(_TITLE.fullmatch, prose) if found), None)


def _passage(title: str, words: Sequence[str]) -> Passage:
    return Passage(title, clean(" ".join("".join(words).split())))
