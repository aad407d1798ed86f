"""This module defines the protocols (response formats) and their parser, for training and `score` alike.

Scores are read from the policy's spans only. So a tag inside a passage counts for nothing, and a
result block counts only if the environment wrote it.
"""

import abc
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from boundary_jax.errors import InputError
from boundary_jax.trajectory import SEARCH, Author, Outcome, Passage, Span

SEARCH_END = "</search>"
ANSWER_END = "</answer>"
ABSTENTION = "I DON'T KNOW"
_UNKNOWN = re.compile(r"(?<![a-z])i[\s_]+do[\s_]*n(?:o|[\W\u02bc]{0,2})t[\s_]+know", re.IGNORECASE)
PASSAGES, NO_RESULTS = "{passages}", "No results."
_FUNCTION_RESULT = "\n<tool_response>\n{passages}\n</tool_response>\n"  # The template's own ids stand for these tags.
PASSAGE_FIELD = re.compile(r"\{(rank|title|title_line|text)\}")
_BOX = re.compile(r"\\boxed\s*\{")
_BARE_BOX = re.compile(r"\$\\boxed ([^${]+)\$")
_LATEX_STYLE = r"\\(?:text(?:bf|it|rm|sf|tt|sc|normal)?|math(?:rm|bf|it|sf|tt)|mbox|emph|operatorname)\s*\{"
_LATEX = re.compile(
    rf"(?P<style>{_LATEX_STYLE})|(?P<space>\\[ ,;:]|\\q?quad\b|(?<=\w)~(?=\w))|\\[%&$#_]|\{{,\}}|[{{}}]"
)


def last_block(text: str, tag: str) -> str | None:
    """Returns the content of the last complete `<tag>` block."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, content = before.rpartition(f"<{tag}>")
    return content if opened and closed else None


def first_block(text: str, tag: str) -> str | None:
    content, closed, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return content if closed else None


def title_line(title: str) -> str:
    """Returns a title as wiki-18 writes it, on the first line of a passage."""
    title = title.replace("\n", " ").replace('"', '""')
    return f'"{title}"' if " " in title or '"' in title else title


def read_title_line(line: str) -> str:
    line = line.strip()
    return line[1:-1].replace('""', '"').strip() if line.startswith('"') and line.endswith('"') else line


def last_box(text: str) -> str | None:
    r"""Returns the content of the last `\boxed{}`, or of a `$\boxed x$` that follows it."""
    *before, rest = _BOX.split(text)
    if not before:
        return None
    if bare := _BARE_BOX.findall(rest):
        return bare[-1]
    depth = 1
    for end, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:end]
    return None


def without_latex(text: str) -> str:
    r"""Returns the text without the LaTeX that only styles, spaces or escapes it, such as `\text{}`."""
    is_style: list[bool] = []  # It has an entry for each brace that is open.

    def plain(found: re.Match[str]) -> str:
        if found["style"] or found[0] == "{":
            is_style.append(bool(found["style"]))
            return "" if found["style"] else "{"
        if found[0] == "}":
            return "" if is_style and is_style.pop() else "}"
        return " " if found["space"] else found[0][1]

    return _LATEX.sub(plain, text)


def says_unknown(text: str) -> bool:
    """Returns whether the text holds "I don't know" or "I do not know", however it is typed."""
    return bool(_UNKNOWN.search(unicodedata.normalize("NFKC", without_latex(text))))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())


class Call(NamedTuple):
    tool: str
    arguments: Any  # They are the text between the tool's tags, or what a function call gives.

    @property
    def query(self) -> str | None:
        """Returns the query of a search, which is empty for a blank one, or None for any other call."""
        query = self.arguments.get("query") if isinstance(self.arguments, dict) else self.arguments
        return query.strip() if self.tool == SEARCH and isinstance(query, str) else None


@dataclass(frozen=True, kw_only=True)
class TagProtocol(abc.ABC):
    name: ClassVar[str]
    grades_first_answer: ClassVar[bool]  # Of several answer blocks, either the first or the last is graded.
    calls_functions: ClassVar[bool] = False  # If so, the chat template shows the tools and their results.

    result: str  # This is a result block, with {passages} in it.
    passage: str | None = None  # It lays out one passage. By default that is `[rank] title: text`.
    hint: str | None = None  # It follows a turn with no action. Without a hint, such a turn ends the rollout.
    abstentions: tuple[str, ...] = ()  # These answers abstain, beside "I don't know".
    tools: tuple[str, ...] = (SEARCH,)

    def __post_init__(self) -> None:
        if self.result.count(PASSAGES) != 1 or not all(part.strip() for part in self.result.split(PASSAGES)):
            raise InputError(f"prompt.result must hold {PASSAGES} once, between an opening and a closing text")
        if self.calls_functions and self.result != _FUNCTION_RESULT:
            raise InputError("under prompt.protocol=tools the chat template writes the result; unset prompt.result")
        if self.passage is not None and self.passage.count("{text}") != 1:
            raise InputError("prompt.passage must hold {text} once, and may hold {rank}, {title} and {title_line}")
        if not all(map(_words, self.abstentions)):
            raise InputError("each of prompt.abstentions must have a word")

    @abc.abstractmethod
    def write_answer(self, answer: str) -> str:
        """Returns the answer block that gives this answer."""

    @abc.abstractmethod
    def _extract(self, block: str) -> str | None:
        """Returns the answer in an answer block's content."""

    @abc.abstractmethod
    def _well_formed(self, turns: Sequence[str]) -> bool:
        """Returns whether the policy's text, split where results were inserted, follows the tag rules."""

    @property
    def abstention(self) -> str:
        return self.abstentions[0] if self.abstentions else ABSTENTION

    @property
    def call_ends(self) -> tuple[str, ...]:
        return tuple(f"</{tool}>" for tool in self.tools)

    @property
    def stops(self) -> tuple[str, ...]:
        """Returns the strings that end a turn."""
        return (*self.call_ends, ANSWER_END)

    def write_search(self, query: str) -> str:
        return f"<search>{query}{SEARCH_END}"

    def call_in(self, turn: str) -> Call | None:
        """Returns the last complete call of a turn."""
        tool = max(self.tools, key=lambda name: turn.rfind(f"</{name}>"))
        arguments = last_block(turn, tool)
        return None if arguments is None else Call(tool, arguments)

    def query_in(self, turn: str) -> str | None:
        call = self.call_in(turn)
        return call.query if call else None

    def result_parts(self, passages: Sequence[Passage]) -> tuple[str, str, str]:
        """Returns the opening tag, the retrieved text and the closing tag of a result block (the tool response)."""
        lines = [self._write_passage(rank, passage) for rank, passage in enumerate(passages, start=1)]
        before, _, after = self.result.partition(PASSAGES)
        return before, "\n".join(lines) or NO_RESULTS, after

    def passage_layout(self, titled: bool) -> str:
        return self.passage or ("[{rank}] {title}: {text}" if titled else "[{rank}] {text}")

    def _write_passage(self, rank: int, passage: Passage) -> str:
        values = vars(passage) | {"rank": str(rank), "title_line": title_line(passage.title)}
        return PASSAGE_FIELD.sub(lambda found: values[found[1]], self.passage_layout(bool(passage.title)))

    def parse(self, spans: Sequence[Span]) -> Outcome:
        turns, searches = [""], 0
        for span in spans:
            if span.author is Author.POLICY:
                turns[-1] += span.text
            elif span.author in (Author.SEARCH, Author.TOOL):
                searches += span.author is Author.SEARCH and bool(self.query_in(turns[-1]))
                turns.append("")
        # The policy may carry on from think tags that its chat template wrote, or start afresh.
        opening = "".join(span.text for span in spans if span.author is Author.TEMPLATE)
        well_formed = self._well_formed(turns) or self._well_formed([opening + turns[0], *turns[1:]])
        block = (first_block if self.grades_first_answer else last_block)("".join(turns), "answer")
        answer = None if block is None else self._extract(block)
        return Outcome(
            answer=answer,
            valid=answer is not None and well_formed,
            abstained=says_unknown(block or "") or any(_words(answer or "") == _words(a) for a in self.abstentions),
            searches=searches,
        )

    def split(self, response: str) -> list[Span]:
        """Splits plain text into spans. A result block directly after a closed call is the environment's."""
        opening, _, closing = map(str.strip, self.result.partition(PASSAGES))
        ends = "|".join(map(re.escape, self.call_ends))
        spans, done = [], 0
        for match in re.finditer(rf"({ends})\s*{re.escape(opening)}", response):
            start = match.end(1)
            if start <= done or not (call := self.call_in(response[done:start])):
                continue
            # A block that never closes was cut by a length limit, and runs to the end.
            close = response.find(closing, match.end())
            end = len(response) if close < 0 else close + len(closing)
            author = Author.TOOL if call.query is None else Author.SEARCH
            spans += [Span(Author.POLICY, response[done:start]), Span(author, response[start:end])]
            done = end
        return [*spans, Span(Author.POLICY, response[done:])]


@dataclass(frozen=True, kw_only=True)
class Boxed(TagProtocol):
    """In BAPO's and AKBE's protocol, free text is allowed between blocks, and the answer is boxed."""

    name = "boxed"
    grades_first_answer = True

    result: str = " <result>\n{passages}\n</result>"

    def write_answer(self, answer: str) -> str:
        # With the spaces, the answer has the tokens that it had in the passage, and is easier to copy.
        return f"<answer>\\boxed{{ {answer} }}{ANSWER_END}"

    def _extract(self, block: str) -> str | None:
        box = last_box(block)
        return box and without_latex(box)

    def _well_formed(self, turns: Sequence[str]) -> bool:
        text = "".join(turns)
        return (
            text.count("<think>") == text.count("</think>") > 0
            and text.count("<answer>") == text.count(ANSWER_END) == 1
            and not any(f"<{tool}>" in turns[-1] for tool in self.tools)  # A call in the last turn got no result.
        )


@dataclass(frozen=True, kw_only=True)
class FunctionCalls(Boxed):
    """The model calls tools as its chat template taught it, in Qwen's and Hermes's JSON. The answer is boxed."""

    name = "tools"
    calls_functions = True

    result: str = _FUNCTION_RESULT

    @property
    def call_ends(self) -> tuple[str, ...]:
        return ("</tool_call>",)

    def write_search(self, query: str) -> str:
        return write_function_call(SEARCH, {"query": query})

    def call_in(self, turn: str) -> Call | None:
        if (block := last_block(turn, "tool_call")) is None:
            return None
        try:
            call = json.loads(block)
            json.dumps(call, ensure_ascii=False).encode()  # Half a surrogate pair could not be searched for or saved.
            return Call(str(call["name"]), call["arguments"])
        except ValueError, LookupError, TypeError, RecursionError:
            return Call("", block)

    def _well_formed(self, turns: Sequence[str]) -> bool:
        text, calls = "".join(turns), map(self.call_in, turns[:-1])
        answers_once = text.count("<answer>") == text.count(ANSWER_END) == 1 and "<tool_call>" not in turns[-1]
        return answers_once and all(call and call.tool in self.tools for call in calls)


def write_function_call(name: str, arguments: object) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@dataclass(frozen=True, kw_only=True)
class Plain(TagProtocol):
    """SAAS's and Search-R1's protocol is (think search information)* think answer, with nothing between blocks."""

    name = "plain"
    grades_first_answer = False

    result: str = "\n\n<information>\n{passages}\n</information>\n\n"
    hint: str | None = (
        "\nThat turn had no action. Put a query between <search> and </search>, "
        "or the answer between <answer> and </answer>.\n"
    )

    def write_answer(self, answer: str) -> str:
        return f"<answer> {answer} {ANSWER_END}"

    def _extract(self, block: str) -> str | None:
        return block.strip()

    def _well_formed(self, turns: Sequence[str]) -> bool:
        actions = [*(call.tool if call else SEARCH for call in map(self.call_in, turns[:-1])), "answer"]
        for turn, action in zip(turns, actions, strict=True):
            pieces = re.split(rf"(</?(?:think|answer|{'|'.join(self.tools)})>)", turn)
            tags, outside_blocks = pieces[1::2], pieces[::4]
            if tags != ["<think>", "</think>", f"<{action}>", f"</{action}>"]:
                return False
            if "".join(outside_blocks).strip():
                return False
        return True


PROTOCOLS: dict[str, TagProtocol] = {protocol.name: protocol for protocol in (Boxed(), Plain(), FunctionCalls())}
