"""These functions name the rules of a tag protocol that a saved rollout broke. Rows save only that it broke one."""

import re
from collections.abc import Iterator, Sequence

from boundary_jax.protocol import PROTOCOLS

Spans = Sequence[tuple[str, str]]  # Each span is its author and its text.

_TAG = re.compile(r"(</?(?:think|search|answer)>)")


def broken_rules(protocol: str, spans: Spans, prediction: str | None) -> list[str]:
    """The result has a sentence for each broken rule, apart from those about a method's own tools."""
    turns = [""]
    for author, text in spans:
        if author == "policy":
            turns[-1] += text
        elif author in ("search", "tool"):
            turns.append("")
    check = {"plain": _plain_rules, "tools": _function_rules}.get(protocol, _boxed_rules)
    # The policy may carry on from think tags that its chat template wrote, or start afresh.
    openings = ("", "".join(text for author, text in spans if author == "template"))
    broken = min((list(check([opening + turns[0], *turns[1:]])) for opening in openings), key=len)
    if broken or prediction is not None:
        return broken
    return [r"Its answer block has no complete \boxed{}."]


def _boxed_rules(turns: Sequence[str]) -> Iterator[str]:
    text = "".join(turns)
    opened, closed = text.count("<think>"), text.count("</think>")
    if opened != closed:
        yield f"It has {opened} <think> and {closed} </think>, and they must be equally many."
    elif not opened:
        yield "It has no <think> block, and needs at least one."
    yield from _answer_rules(text)
    if "<search>" in turns[-1]:
        yield "Its last turn has a <search>, which got no result."


def _function_rules(turns: Sequence[str]) -> Iterator[str]:
    yield from _answer_rules("".join(turns))
    for number, turn in enumerate(turns[:-1], start=1):
        if not ((call := PROTOCOLS["tools"].call_in(turn)) and call.tool):
            yield f"Turn {number} has no call in valid JSON."
    if "<tool_call>" in turns[-1]:
        yield "Its last turn has a <tool_call>, which got no result."


def _answer_rules(text: str) -> Iterator[str]:
    opened, closed = text.count("<answer>"), text.count("</answer>")
    if not (opened or closed):
        yield "It has no <answer> block, and needs exactly one."
    elif (opened, closed) != (1, 1):
        yield f"It has {opened} <answer> and {closed} </answer>, and needs exactly one of each."
    elif text.index("</answer>") < text.index("<answer>"):
        yield "Its </answer> comes before its <answer>."


def _plain_rules(turns: Sequence[str]) -> Iterator[str]:
    for number, turn in enumerate(turns, start=1):
        action = "answer" if number == len(turns) else "search"
        pieces, needed = _TAG.split(turn), ["<think>", "</think>", f"<{action}>", f"</{action}>"]
        if (tags := pieces[1::2]) != needed:
            found = " ".join(tags[:8]) + " …" * (len(tags) > 8) or "no tags"
            yield f"Turn {number} has {found}, and needs exactly {' '.join(needed)}."
        elif "".join(pieces[::4]).strip():
            yield f"Turn {number} has text outside its blocks."
