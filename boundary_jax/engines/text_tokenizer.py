"""A chat endpoint takes text, so here an id is a piece of text read as a number, and a negative id starts a message.

An episode then runs as it does on a model's own ids. Limits in tokens are approximate, since the pieces are.
"""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from boundary_jax.prompts import QUESTION, chat_messages
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.trajectory import Tokens

END = -1
_MARKS = {"system": -2, "user": -3, "assistant": -4, "tool": -5, "functions": -6}
_ROLES = {mark: role for role, mark in _MARKS.items()}
_PIECE = re.compile(r" ?[A-Za-z]{1,8}|\s{1,8}|.", re.DOTALL)


def token_of(piece: bytes) -> int:
    return int.from_bytes(b"\1" + piece)


class TextTokenizer:
    reply_opening, end_of_turn, end_tokens, size = "", END, frozenset({END}), 0

    def __init__(self, prefill: bool) -> None:
        """With `prefill`, a result goes inside the assistant's message, as in training. Otherwise the user sends it."""
        self._prefill = prefill

    def encode(self, text: str) -> Tokens:
        return tuple(token_of(piece.encode()) for piece in _PIECE.findall(text))

    def encode_prompt(self, template: str, question: str, tools: str = "") -> Tokens:
        tokens = [_MARKS["functions"], token_of(tools.encode())] if tools else []
        for message in chat_messages(template):
            tokens += [_MARKS[message["role"]], *self.encode(message["content"].replace(QUESTION, question))]
        return (*tokens, _MARKS["assistant"])

    def encode_reply(self, before: str, untrusted: str, after: str) -> Tokens:
        text = before + untrusted + after
        return self.encode(text) if self._prefill else (_MARKS["user"], *self.encode(text.strip()), _MARKS["assistant"])

    def encode_function_result(self, untrusted: str) -> Tokens:
        return (_MARKS["tool"], *self.encode(untrusted), _MARKS["assistant"])

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = (token.to_bytes((token.bit_length() + 7) // 8)[1:] for token in tokens if token > 0)
        return b"".join(pieces).decode(errors="replace")

    def token_ends(self, untrusted: str) -> list[int]:
        return [piece.end() for piece in _PIECE.finditer(untrusted)]

    def is_plain(self, text: str) -> bool:
        return True

    def count_unknown(self, tokens: Sequence[int]) -> int:
        return 0

    def unknown_words(self, untrusted: str) -> list[str]:
        return []

    def chat(self, tokens: Tokens) -> dict[str, Any]:
        """Returns the `messages`, and any `tools`, of a context. The last is the assistant's, and unfinished."""
        starts = [index for index, token in enumerate(tokens) if token in _ROLES]
        body: dict[str, Any] = {"messages": []}
        for start, end in itertools.pairwise([*starts, len(tokens)]):
            role, text = _ROLES[tokens[start]], self.decode(tokens[start:end])
            if role == "functions":
                body["tools"] = json.loads(text)
            elif role == "tool":
                identity = f"call{len(body['messages']):05}"
                body["messages"][-1] = _calling(body["messages"][-1]["content"], identity)
                body["messages"].append({"role": role, "tool_call_id": identity, "content": text})
            else:
                body["messages"].append({"role": role, "content": text})
        return body


def _calling(turn: str, identity: str) -> dict[str, Any]:
    call = PROTOCOLS["tools"].call_in(turn)
    assert call
    function = {"name": call.tool or "unknown", "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    said = turn.rpartition("<tool_call>")[0].strip()
    return {
        "role": "assistant",
        "content": said,
        "tool_calls": [{"id": identity, "type": "function", "function": function}],
    }
