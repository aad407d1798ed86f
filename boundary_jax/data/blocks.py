"""This module reads Markdown as a series of blocks: headings, prose, tables and code."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from markdown_it import MarkdownIt

from boundary_jax.data.conversion import PAGE_MARK
from boundary_jax.errors import InputError

_FRONT_MATTER = re.compile(r"---\n(?=[\w.-]+:)(.*?)\n---\n", re.DOTALL)
_TITLE = re.compile(r"""^title:\s+(["']?)(\S.*?)\1\s*$""", re.MULTILINE)
_MARKUP = re.compile(r"<!--.*?-->|</?[A-Za-z][^<>]*>", re.DOTALL)
_MAX_DEPTH = 64  # The parser would drop what lies deeper.
_PARSER = MarkdownIt("commonmark", {"maxNesting": _MAX_DEPTH}).enable("table")


class Block(NamedTuple):
    kind: Literal["title", "heading", "page", "prose", "table", "code"]
    lines: Sequence[str] = ()  # A table's first is its header.
    number: int = 0  # This is a heading's level, or a page's number.


def markdown_blocks(name: str, text: str) -> Iterator[Block]:
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        if title := _TITLE.search(front[1]):
            yield Block("title", [title[2]])
    tokens, rows = _PARSER.parse(text), list[list[str]]()
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.level >= _MAX_DEPTH - 2:
            raise InputError(f"{name}: its lists or quotations are nested too deeply")
        match token.type, before.type if before else "":
            case "inline", "heading_open":
                yield Block("heading", [_plain(token).strip(" ¶")], int(before.tag[1]) if before else 0)
            case "inline", "th_open" | "td_open":
                rows[-1].append(" ".join(_plain(token).split()))
            case "inline", _:
                yield Block("prose", [f"{_plain(token)}\n", "\n"])
            case "tr_open", _:
                rows.append([])
            case "table_close", _:
                yield Block("table", [" | ".join(row) for row in rows if any(row)])
                rows = []
            case "fence" | "code_block", _:
                yield Block("code", token.content.rstrip().splitlines())
            case "html_block", _ if page := re.match(rf"{PAGE_MARK}(\d+)", token.content):
                yield Block("page", number=int(page[1]))
            case "html_block", _:
                yield Block("prose", [f"{_MARKUP.sub(' ', token.content)}\n", "\n"])


def _plain(inline: Any) -> str:
    """Returns the text without its styles and links' addresses. What looks like a tag, such as <name>, stays."""
    return "".join(" " if child.type.endswith("break") else child.content for child in inline.children or ())
