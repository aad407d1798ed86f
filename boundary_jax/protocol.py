"""This module defines the two tag protocols (response formats) and their parser, for training and `score` alike.

Scores are read from the policy's spans only. So a tag inside a passage counts for nothing, and a
result block counts only if the environment wrote it.
"""

import abc
import re
import unicodedata
from collections.abc import Sequence

from boundary_jax.trajectory import Author, Outcome, Passage, Span

SEARCH_END = "</search>"
ANSWER_END = "</answer>"
ABSTENTION = "I DON'T KNOW"
_UNKNOWN = re.compile(r"(?<![a-z])i[\s_]+do[\s_]*n(?:o|[\W\u02bc]{0,2})t[\s_]+know", re.IGNORECASE)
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


def query_of(turn: str) -> str | None:
    """Returns the query that a turn asks for. It is empty for a blank search, and None with no search block."""
    query = last_block(turn, "search")
    return None if query is None else query.strip()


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


class TagProtocol(abc.ABC):
    name: str
    result_tag: str
    result_margins: tuple[str, str]  # This whitespace goes before and after a result block.
    hint: str | None  # It follows a turn with no action. Without a hint, such a turn ends the rollout.
    grades_first_answer: bool  # Of several answer blocks, either the first or the last is graded.

    @abc.abstractmethod
    def write_answer(self, answer: str) -> str:
        """Returns the answer block that gives this answer."""

    @abc.abstractmethod
    def _extract(self, block: str) -> str | None:
        """Returns the answer in an answer block's content."""

    @abc.abstractmethod
    def _well_formed(self, turns: Sequence[str]) -> bool:
        """Returns whether the policy's text, split where results were inserted, follows the tag rules."""

    def result_parts(self, passages: Sequence[Passage]) -> tuple[str, str, str]:
        """Returns the opening tag, the retrieved text and the closing tag of a result block (the tool response)."""
        lines = [
            f"[{rank}] {passage.title}: {passage.text}" if passage.title else f"[{rank}] {passage.text}"
            for rank, passage in enumerate(passages, start=1)
        ]
        body = "\n".join(lines) or "No results."
        before, after = self.result_margins
        return f"{before}<{self.result_tag}>\n", body, f"\n</{self.result_tag}>{after}"

    def parse(self, spans: Sequence[Span]) -> Outcome:
        turns = [""]
        for span in spans:
            if span.author is Author.POLICY:
                turns[-1] += span.text
            elif span.author is Author.SEARCH:
                turns.append("")
        # The policy may carry on from think tags that its chat template wrote, or start afresh.
        opening = "".join(span.text for span in spans if span.author is Author.TEMPLATE)
        well_formed = self._well_formed(turns) or self._well_formed([opening + turns[0], *turns[1:]])
        block = (first_block if self.grades_first_answer else last_block)("".join(turns), "answer")
        answer = None if block is None else self._extract(block)
        return Outcome(
            answer=answer,
            valid=answer is not None and well_formed,
            abstained=says_unknown(block or ""),
            searches=sum(bool(query_of(turn)) for turn in turns[:-1]),
        )

    def split(self, response: str) -> list[Span]:
        """Splits plain text into spans. A result block directly after a closed search is the environment's."""
        opening = re.compile(rf"{SEARCH_END}\s*<{self.result_tag}>")
        closing = f"</{self.result_tag}>"
        spans, done = [], 0
        for match in opening.finditer(response):
            start = match.start() + len(SEARCH_END)
            if start <= done or query_of(response[done:start]) is None:
                continue
            # A block that never closes was cut by a length limit, and runs to the end.
            close = response.find(closing, start)
            end = len(response) if close < 0 else close + len(closing)
            spans += [Span(Author.POLICY, response[done:start]), Span(Author.SEARCH, response[start:end])]
            done = end
        return [*spans, Span(Author.POLICY, response[done:])]


class Boxed(TagProtocol):
    """In BAPO's and AKBE's protocol, free text is allowed between blocks, and the answer is boxed."""

    name = "boxed"
    result_tag = "result"
    result_margins = (" ", "")
    hint = None
    grades_first_answer = True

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
            and "<search>" not in turns[-1]  # A search in the last turn got no result.
        )


class Plain(TagProtocol):
    """SAAS's and Search-R1's protocol is (think search information)* think answer, with nothing between blocks."""

    name = "plain"
    result_tag = "information"
    result_margins = ("\n\n", "\n\n")
    hint = (
        "\nThat turn had no action. Put a query between <search> and </search>, "
        "or the answer between <answer> and </answer>.\n"
    )
    grades_first_answer = False

    def write_answer(self, answer: str) -> str:
        return f"<answer> {answer} {ANSWER_END}"

    def _extract(self, block: str) -> str | None:
        return block.strip()

    def _well_formed(self, turns: Sequence[str]) -> bool:
        actions = ["search"] * (len(turns) - 1) + ["answer"]
        for turn, action in zip(turns, actions, strict=True):
            pieces = re.split(r"(</?(?:think|search|answer)>)", turn)
            tags, outside_blocks = pieces[1::2], pieces[::4]
            if tags != ["<think>", "</think>", f"<{action}>", f"</{action}>"]:
                return False
            if "".join(outside_blocks).strip():
                return False
        return True


PROTOCOLS: dict[str, TagProtocol] = {protocol.name: protocol for protocol in (Boxed(), Plain())}
