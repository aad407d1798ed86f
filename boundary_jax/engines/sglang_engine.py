"""This engine samples from SGLang servers. Only token ids cross the wire, and a failed request is never a result."""

import contextlib
import logging
import math
import resource
import threading
import uuid
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from boundary_jax.engines.engine import Completion, Failure, Finish, Request
from boundary_jax.engines.in_flight import Call, InFlight
from boundary_jax.engines.sglang_server import Server
from boundary_jax.engines.snapshots import Snapshot, Snapshots
from boundary_jax.errors import ServiceError, Unavailable
from boundary_jax.model.weights import Weights
from boundary_jax.trajectory import Tokens

_PROMPTS_PER_REQUEST = 16  # This bounds how many prompts' servers are remembered.
_OTHER_FILES = 1024  # The rest of the process keeps the usual limit for itself.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Call(Call):
    server: Server
    rid: str = ""  # This is SGLang's request id for the latest attempt.


def timeout_seconds(new_tokens: int, in_flight: int) -> float:
    """The timeout is long enough for a CPU. A server that dies closes its connections, and is noticed at once."""
    return 60 + new_tokens * (0.25 + in_flight / 128)


def allow_sockets(count: int) -> None:
    """Raises the soft limit of open files, which is often 1,024, as far as these need and the hard limit allows."""
    needed, (soft, hard) = count + _OTHER_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    if allowed < needed:
        log.warning("Up to %d files may be open, above the limit of %d; raise `ulimit -Hn`.", needed, hard)


class SglangEngine:
    def __init__(
        self, servers: Sequence[Server], snapshots: Snapshots, end_tokens: frozenset[int], concurrency: int
    ) -> None:
        self.concurrency, self._servers, self._snapshots, self._end_tokens = concurrency, servers, snapshots, end_tokens
        self._snapshot: Snapshot | None = None
        self._in_flight = InFlight[_Call]()
        allow_sockets(2 * concurrency)  # A request has one, and its abort another.
        self.reset()

    def load(self, weights: Weights, version: int) -> None:
        """Writes the weights. Each server is sent them before its next request, as it is after a restart."""
        self._snapshot = self._snapshots.load(weights, version)

    def reset(self) -> None:
        for rollout in list(self._in_flight.calls):
            self.cancel(rollout)
        self._affinity: dict[Tokens, Server] = {}

    def submit(self, requests: Sequence[Request]) -> None:
        in_flight = Counter(call.server for call in self._in_flight.calls.values())
        for request in requests:
            call = _Call(request, self._route(request, in_flight))
            in_flight[call.server] += 1
            seconds = timeout_seconds(request.max_new_tokens, max(in_flight[call.server], len(requests)))
            self._in_flight.start(call, partial(self._serve, seconds=seconds))

    def cancel(self, rollout: int) -> None:
        if call := self._in_flight.cancel(rollout):
            threading.Thread(target=_abort, args=(call,), daemon=True).start()

    def collect(self) -> list[Completion | Failure]:
        return self._in_flight.collect()

    def _route(self, request: Request, in_flight: Counter[Server]) -> Server:
        """A group starts on the idlest server. Its turns and branches stay there, where their prefix is cached."""
        prompt = request.tokens[: request.prompt_length]
        server = self._affinity.pop(prompt, None) or min(self._servers, key=in_flight.__getitem__)
        self._affinity[prompt] = server
        if len(self._affinity) > _PROMPTS_PER_REQUEST * self.concurrency:
            del self._affinity[next(iter(self._affinity))]
        return server

    def _serve(self, call: _Call, seconds: float) -> Completion:
        return call.server.retries.call(lambda: self._generate(call, seconds), seconds, call.cancelled.is_set)

    def _generate(self, call: _Call, seconds: float) -> Completion:
        assert self._snapshot, "load() comes first"
        snapshot, request, server, sampling = self._snapshot, call.request, call.server, call.request.sampling
        if call.cancelled.is_set():
            raise Unavailable("the request was cancelled")
        call.rid = uuid.uuid4().hex
        if sampling.top_k == 1 and sampling.temperature not in (0, 1):
            # This draws the same tokens. With top_k=1, the server would leave the temperature out of its log-probs.
            sampling = replace(sampling, top_k=2, top_p=1e-6)
        parameters = {
            **vars(sampling),  # Its fields have SGLang's names.
            "top_k": sampling.top_k or -1,
            "max_new_tokens": request.max_new_tokens,
            "stop": request.stop,
            "stop_token_ids": sorted(self._end_tokens),
            "skip_special_tokens": False,
            # A deterministic server would otherwise give every rollout of a group the same seed.
            "sampling_seed": zlib.crc32(repr(request.seed).encode()),
        }
        body = {"rid": call.rid, "input_ids": request.tokens, "sampling_params": parameters, "return_logprob": True}
        if request.watch:
            body["token_ids_logprob"] = request.watch
        if request.top_logprobs:
            body["top_logprobs_num"] = request.top_logprobs
        try:
            server.ensure_weights(snapshot)
            return self._completion(request, server.call("/generate", body, seconds), snapshot)
        except (Unavailable, KeyError, IndexError, TypeError) as error:
            server.invalidate()
            _abort(call)  # After a timeout, the server may still be working on it.
            if isinstance(error, Unavailable):
                raise
            raise Unavailable(f"its reply is not one of SGLang's ({error!r})") from error

    def _completion(self, request: Request, reply: dict[str, Any], snapshot: Snapshot) -> Completion:
        meta, tokens = reply["meta_info"], tuple(reply["output_ids"])
        reason, rows = meta["finish_reason"], meta["output_token_logprobs"]
        if reason["type"] == "abort" or reason.get("matched") == "NaN happened":
            raise Unavailable(f"it ended a request early: {reason}")
        if meta["weight_version"] != snapshot.name or len(meta.get("weight_versions") or ()) > 1:
            raise Unavailable("it sampled from other weights")
        if not tokens or tokens != tuple(row[1] for row in rows) or not all(math.isfinite(row[0]) for row in rows):
            raise Unavailable("its tokens and their log-probs do not agree")
        if reason["type"] == "length" and len(tokens) < request.max_new_tokens:
            raise Unavailable(f"it cut a turn at {len(tokens)} of {request.max_new_tokens} tokens")
        finish = Finish.STOP if isinstance(reason.get("matched"), str) else Finish.END_OF_TURN
        finish = Finish.LENGTH if reason["type"] == "length" else finish
        first = {row[1]: row[0] for row in meta["output_token_ids_logprobs"][0]} if request.watch else {}
        watched = tuple(float(first[token]) for token in request.watch)
        top = tuple([row[0] for row in best] for best in meta["output_top_logprobs"]) if request.top_logprobs else ()
        logprobs = tuple(row[0] for row in rows)
        return Completion(request.rollout, tokens, logprobs, finish, snapshot.version, watched, top)


def _abort(call: _Call) -> None:
    if call.rid:  # SGLang would take an empty id for every request.
        with contextlib.suppress(ServiceError):
            call.server.call("/abort_request", {"rid": call.rid}, seconds=5)
