"""This module reads and writes OpenAI's chat completions."""

import dataclasses
import json
import time
import uuid
from typing import Any, NamedTuple

from boundary_jax.api import Answer
from boundary_jax.trajectory import Ending

_WORDS = {"abstained": "I don't know.", "no_answer": "I did not reach an answer."}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        super().__init__(message)
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Asked(NamedTuple):
    question: str
    max_error: Any
    search_cost: Any
    stream: bool
    with_usage: bool


def read_request(body: bytes, model: str) -> Asked:
    """The question is the last message. The agent was trained on single questions, so it sees no earlier one."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON: {error}") from error
    if not isinstance(request, dict) or not isinstance(request.get("model"), str):
        raise ApiError(400, f'The body must be an object with "model": "{model}" and "messages".', param="model")
    if request["model"] != model:
        raise ApiError(404, f"There is no model {request['model']!a:.80}; use {model!a}.", "model_not_found", "model")
    if request.get("n") not in (None, 1):
        raise ApiError(400, "The agent decodes greedily, so n must be 1.", param="n")
    if request.get("stream") not in (None, True, False):
        raise ApiError(400, "stream must be true or false.", param="stream")
    match request.get("messages"):
        case [*_, {"role": "user", "content": str(text)}]:
            pass
        case [*_, {"role": "user", "content": list(parts)}] if all(map(_is_text, parts)):
            text = "\n".join(part["text"] for part in parts)
        case _:
            raise ApiError(400, "The last message must be the user's, and hold only text.", param="messages")
    if not text.strip() or text != text.encode(errors="replace").decode():
        raise ApiError(400, "The question is empty, or holds half of a surrogate pair.", param="messages")
    with_usage = isinstance(options := request.get("stream_options"), dict) and options.get("include_usage") is True
    return Asked(
        text.strip(), request.get("max_error"), request.get("search_cost"), bool(request.get("stream")), with_usage
    )


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def completion(answer: Answer, model: str, calibrated: bool) -> dict[str, Any]:
    rollout, citations = answer.trajectory, answer.citations
    ran_out = answer.status == "no_answer" and rollout.ending in (Ending.LENGTH, Ending.BUDGET)
    message = {"role": "assistant", "content": answer.text or _WORDS[answer.status], "refusal": None}
    read, written = len(rollout.prompt), len(rollout.response)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {"index": 0, "message": message, "logprobs": None, "finish_reason": "length" if ran_out else "stop"}
        ],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        "boundary": {
            "status": answer.status,
            "abstained": answer.abstained,
            "confidence": answer.confidence,
            "calibrated": calibrated,
            "searches": list(map(dataclasses.asdict, answer.searches)),
            "citations": list(map(dataclasses.asdict, citations)),
            "from_memory": answer.text is not None and not citations,
        },
    }


def events(whole: dict[str, Any], with_usage: bool) -> bytes:
    """Returns a completion as server-sent events. An answer may be withheld until its end, so it comes in one piece."""
    (choice,), head = whole["choices"], {key: whole[key] for key in ("id", "created", "model")}

    def chunk(delta: dict[str, str], finish: str | None = None) -> dict[str, Any]:
        part = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return head | {"object": "chat.completion.chunk", "choices": [part]}

    chunks = [
        chunk({"role": "assistant", "content": choice["message"]["content"]}),
        chunk({}, choice["finish_reason"]) | {"boundary": whole["boundary"]},
        *[chunk({}) | {"choices": [], "usage": whole["usage"]}] * with_usage,
    ]
    return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")).encode()
