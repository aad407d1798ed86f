"""This module holds the packaged prompt templates, and reads a user's.

A template is text that holds `{question}` once. A line of three dashes ends the system message and
starts the user's; with no such line, all of it is the user's.
"""

import re
from pathlib import Path

from boundary_jax.errors import InputError
from boundary_jax.protocol import ABSTENTION

QUESTION = "{question}"
_DIVIDER, _ANY_DIVIDER = "\n---\n", re.compile(r"\r?\n---\r?\n")

_REASON = "Work out the answer to the user's question. Do your reasoning between <think> and </think>. "
_BOXED_SEARCH = (
    "You can look things up in Wikipedia as often as you need: write a query between <search> and "
    "</search>, and the passages found will follow between <result> and </result>. "
)
_NO_SEARCH = "You have no tools, so rely on what you know. "
_BOX = "Finish with one <answer> block that holds the exact answer, and no more, in \\boxed{}. "
_ABSTAIN = f"If you cannot establish the answer, do not guess: write \\boxed{{{ABSTENTION}}}. "
_BOXED_EXAMPLE = (
    "A reply has this shape: <think>what is missing</think><search>a query</search> "
    "<result>passages</result><think>what they show</think><answer>\\boxed{the answer}</answer>"
)
_PLAIN_ANSWER = (
    "When you are ready, give a few words and no explanation between <answer> and </answer>, "
    "as in <answer> Nairobi </answer>."
)
_TOOLS = "Answer the user's question, and call a tool whenever you need one. "
_TOOLS_ANSWER = "End with the exact answer, and no more, as in <answer>\\boxed{Nairobi}</answer>."

TEMPLATES = {
    "boxed": _REASON + _BOXED_SEARCH + _BOX + _BOXED_EXAMPLE + _DIVIDER + QUESTION,
    "boxed_idk": _REASON + _BOXED_SEARCH + _BOX + _ABSTAIN + _BOXED_EXAMPLE + _DIVIDER + QUESTION,
    "boxed_no_search": (
        _REASON + _NO_SEARCH + _BOX
        + "A reply has this shape: <think>what you recall</think><answer>\\boxed{the answer}</answer>"
        + _DIVIDER + QUESTION
    ),
    "plain": (
        "Answer the question below. Reason between <think> and </think> before each action and after "
        "each new piece of evidence. To look something up, write a query between <search> and </search>; "
        "the best passages will follow between <information> and </information>. There is no limit on "
        f"searches. {_PLAIN_ANSWER}\nQuestion: {QUESTION}"
    ),
    "plain_no_search": (
        "Answer the question below from what you know. Reason between <think> and </think> first. "
        f"{_PLAIN_ANSWER}\nQuestion: {QUESTION}"
    ),
    # The chat template describes the tools.
    "tools": _TOOLS + _TOOLS_ANSWER + _DIVIDER + QUESTION,
    "tools_idk": _TOOLS + _ABSTAIN + _TOOLS_ANSWER + _DIVIDER + QUESTION,
    "tools_no_search": "Answer the user's question from what you know. " + _TOOLS_ANSWER + _DIVIDER + QUESTION,
    # A warm-started model learns the protocol from demonstrations, so these only say which one applies.
    "brief_boxed": f"Search if needed. Box the answer.{_DIVIDER}{QUESTION}",
    "brief_boxed_idk": f"Search if needed. Box the answer, or say you don't know.{_DIVIDER}{QUESTION}",
    "brief_boxed_no_search": f"Use memory only. Box the answer.{_DIVIDER}{QUESTION}",
    "brief_plain": f"Search if needed. Reply in plain words.{_DIVIDER}{QUESTION}",
    "brief_plain_no_search": f"Use memory only. Reply in plain words.{_DIVIDER}{QUESTION}",
    # The generated world's model knows these words and few others.
    "world_boxed": f"Search. {QUESTION}",
    "world_boxed_idk": f"Search or abstain. {QUESTION}",
    "world_boxed_no_search": f"Recall. {QUESTION}",
}  # fmt: skip


def resolve_template(source: str) -> str:
    """Returns the template that `source` gives as a packaged name, a text file, or the template's own text."""
    if QUESTION in source:
        template = source
    elif source in TEMPLATES:
        template = TEMPLATES[source]
    elif len(source) < 256 and Path(source).is_file():
        template = Path(source).read_bytes().decode("utf-8-sig")
    else:
        raise InputError(
            f"prompt {source[:80]!r} is not a file, text that holds {QUESTION}, or one of {', '.join(TEMPLATES)}"
        )
    if template.count(QUESTION) != 1:
        raise InputError(f"prompt {source[:80]!r} must hold {QUESTION} exactly once")
    return template


def chat_messages(template: str) -> list[dict[str, str]]:
    *system, user = _ANY_DIVIDER.split(template, maxsplit=1)
    return [*({"role": "system", "content": text} for text in system), {"role": "user", "content": user}]
