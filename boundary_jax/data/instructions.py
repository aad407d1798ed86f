"""This module takes questions out of the prompts that another framework built round them."""

import re
from collections.abc import Sequence
from os.path import commonprefix

from boundary_jax.errors import InputError

TAGS = re.compile(r"</?(?:think|search|answer|information|result|tool_call)>|<\|\w+\|>|\[/?INST\]")
_ORDERS = re.compile(
    rf"{TAGS.pattern}|\\boxed\{{|answer the (?:following |given )?question|step by step"
    r"|you are an? [\w ]{0,30}assistant|your (?:final )?answer|^(?:Answer|A):",
    re.IGNORECASE | re.MULTILINE,
)
_LABELLED = re.compile(r"(.*[.?!:>\n]|) *(?:Question|QUESTION|Query|Q|User|Human):\s*(.*)", re.DOTALL)
_REPLY = re.compile(r"<\|\w+\|>|\[/INST\]|\s(?:Answer|Assistant):|\nA:")
_OPENING = re.compile(r"(?:\S+ +)+\S{3,}[.:!]\s|\S+:\s|.+\n")
_CLOSING = re.compile(r"(?:[?!]\s|\w\w\.\s|\n)\s*\S+\s.+")


def bare_questions(prompts: Sequence[str]) -> list[str]:
    """Extracts the questions. Text before the last `Question:` may hold facts, so is cut only if it never varies."""
    parts = [_LABELLED.fullmatch(prompt) for prompt in prompts]
    openings = {found[1] if found else "" for found in parts}
    has_orders = any(map(_ORDERS.search, openings))
    if all(parts) and len(openings) == 1 and (has_orders or openings == {""} or len(set(prompts)) > 1):
        pieces = [_REPLY.split(found[2])[0].strip().partition("\n") for found in parts if found]
        if not all(question and (not rest or _ORDERS.search(rest)) for question, _, rest in pieces):
            raise InputError("cannot tell where the prompt's question ends")
        prompts, has_orders = [question.strip() for question, _, _ in pieces], False
    if has_orders or any(map(TAGS.search, prompts)):
        raise InputError("cannot tell the question from the instructions round it")
    # Instructions in any wording show as a sentence with which every prompt begins or ends.
    start, end = commonprefix(prompts), commonprefix([text[::-1] for text in prompts])[::-1]  # noqa: RUF071
    if len(set(prompts)) > 1 and (found := _OPENING.match(start) or _CLOSING.search(end)):
        raise InputError(f"every prompt holds {found[0].strip()!r:.80}, which is no question")
    return list(prompts)
