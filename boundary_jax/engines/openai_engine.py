"""This engine samples from any OpenAI-compatible chat endpoint. It has no token ids, so it serves evaluation only."""

import contextlib
import json
import logging
import zlib
from collections.abc import Sequence
from typing import Any

from boundary_jax.chat import ChatEndpoint
from boundary_jax.engines.engine import Completion, Failure, Finish, Request
from boundary_jax.engines.in_flight import Call, InFlight
from boundary_jax.engines.text_tokenizer import END, TextTokenizer, token_of
from boundary_jax.errors import InputError, Refused, ServiceError
from boundary_jax.protocol import write_function_call

KEY_VARIABLE = "OPENAI_API_KEY"
_OPTIONAL = ("logprobs", "stop", "seed", "parallel_tool_calls")  # Some models refuse these, and no score needs them.

log = logging.getLogger(__name__)


class OpenAiEngine:
    def __init__(self, urls: Sequence[str], model: str, concurrency: int, prefill: bool, thinking: bool) -> None:
        self.concurrency, self._model, self._prefill, self._thinking = concurrency, model, prefill, thinking
        self._endpoints = [ChatEndpoint("model", url, KEY_VARIABLE, concurrency) for url in urls]
        self._tokenizer, self._in_flight = TextTokenizer(prefill), InFlight[Call]()
        self._refused: set[str] = set()

    def reset(self) -> None:
        for rollout in list(self._in_flight.calls):
            self.cancel(rollout)

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._in_flight.start(Call(request), self._complete)

    def cancel(self, rollout: int) -> None:
        self._in_flight.cancel(rollout)

    def collect(self) -> list[Completion | Failure]:
        return self._in_flight.collect()

    def _complete(self, call: Call) -> Completion:
        request, endpoint = call.request, self._endpoints[call.request.rollout % len(self._endpoints)]
        while True:
            body = {key: value for key, value in self._body(request).items() if key not in self._refused}
            try:
                choice = endpoint.choice(body, call.cancelled.is_set)
            except Refused as error:
                quoted = (key for key in _OPTIONAL for mark in "'\"`" if f"{mark}{key}{mark}" in str(error))
                if not ("status 400" in str(error) and (key := next((k for k in quoted if k in body), None))):
                    raise
                if key not in self._refused:
                    log.warning("The endpoint refuses `%s`, so it is no longer sent.", key)
                self._refused.add(key)
                continue
            try:
                return self._completion(request, choice, body["messages"][-1])
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise ServiceError(f"the model at {endpoint.url} gave a malformed completion ({error!r})") from error

    def _body(self, request: Request) -> dict[str, Any]:
        if request.watch or request.top_logprobs:
            raise InputError("this agent reads the probabilities of chosen tokens, which a chat endpoint does not give")
        sampling, body = request.sampling, self._tokenizer.chat(request.tokens)
        if not body["messages"][-1]["content"]:
            body["messages"].pop()
        elif self._prefill:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        else:
            raise InputError("this method writes part of the model's turn, which needs rollout.prefill=True")
        body |= {
            "model": self._model,
            "max_completion_tokens": request.max_new_tokens,
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "seed": zlib.crc32(repr(request.seed).encode()) >> 1,
            "logprobs": True,
        }
        # The server must see a function call whole to parse it.
        body |= {"parallel_tool_calls": False} if "tools" in body else {"stop": list(request.stop)}
        unusual = {"top_p": 1, "top_k": 0, "repetition_penalty": 1}  # OpenAI's own API has only the first.
        body |= {name: vars(sampling)[name] for name, usual in unusual.items() if vars(sampling)[name] != usual}
        return body if self._thinking else body | {"chat_template_kwargs": {"enable_thinking": False}}

    def _completion(self, request: Request, choice: dict[str, Any], last: dict[str, Any]) -> Completion:
        begun = last["content"] if last["role"] == "assistant" else ""
        text = _turn(choice["message"]).removeprefix(begun)  # Some servers repeat what they were to continue.
        ran_out = choice.get("finish_reason") == "length"
        if not (ran_out or any(stop in text for stop in request.stop)):
            text += _stripped_stop(choice, begun + text, request.stop)
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        text = text[: min(ends, default=None)].encode(errors="replace").decode()
        tokens, logprobs = _scored_tokens(choice, text) or (self._tokenizer.encode(text), ())
        if ends or ran_out:
            return Completion(request.rollout, tokens, logprobs, Finish.STOP if ends else Finish.LENGTH, 0)
        return Completion(request.rollout, (*tokens, END), logprobs and (*logprobs, 0.0), Finish.END_OF_TURN, 0)


def _turn(message: dict[str, Any]) -> str:
    """Returns the message as the model wrote it, before the server took its reasoning and its call apart."""
    text = message.get("content") or message.get("refusal") or ""
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        text = f"<think>{reasoning}</think>{text}"
    for call in (message.get("tool_calls") or [])[:1]:
        arguments = call["function"]["arguments"]
        with contextlib.suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        text += write_function_call(call["function"]["name"], arguments)
    return text


def _stripped_stop(choice: dict[str, Any], turn: str, stops: Sequence[str]) -> str:
    """Returns the stop string that the API left out. Where the server does not name it, it closes the open tag."""
    for key in ("matched_stop", "stop_reason"):  # These are SGLang's and vLLM's.
        if key in choice:
            return choice[key] if choice[key] in stops else ""
    position, stop = max((turn.rfind(stop.replace("/", "")), stop) for stop in stops)
    return stop if position >= 0 and choice.get("finish_reason") == "stop" else ""


def _scored_tokens(choice: dict[str, Any], text: str) -> tuple[tuple[int, ...], tuple[float, ...]] | None:
    """Returns the endpoint's tokens and log-probs, if they spell the text. What is left becomes one sure token."""
    rest, tokens, logprobs = text.encode(), [], []
    for entry in (choice.get("logprobs") or {}).get("content") or []:
        if not rest.startswith(piece := bytes(entry.get("bytes") or entry["token"].encode())):
            break
        rest = rest.removeprefix(piece)
        tokens.append(token_of(piece))
        logprobs.append(min(0.0, float(entry["logprob"])))
    if not tokens or b">" in rest.rstrip(b">"):  # At most the closing tag may be missing.
        return None
    return (*tokens, *[token_of(rest)] * bool(rest)), (*logprobs, *[0.0] * bool(rest))
