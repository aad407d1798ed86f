"""This engine does continuous batching over a prefix cache, in the trainer's process.

What runs together depends only on the order of the requests, never on the clock, so a run repeats exactly.
"""

import functools
import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Array, Float

from boundary_jax.engines.cached_model import BLOCK, CachedModel, Chunks
from boundary_jax.engines.engine import Completion, Failure, Finish, Inspect, Inspection, Request, Sampling
from boundary_jax.engines.inspection import inspect
from boundary_jax.engines.prefix_cache import SCRATCH, PrefixCache
from boundary_jax.engines.sampling import sample, top_logprobs, watched_logprobs
from boundary_jax.errors import DivergenceError
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import Weights

_PREFILL_ROWS = (8, 32)  # The second for full batches, the first for what is left.
_SHORT_CHUNK = 4  # For the few tokens of a forced opening, which would be mostly padding in a usual chunk.


@dataclass(eq=False, slots=True)
class _Sequence:
    request: Request
    tokens: list[int]
    slots: np.ndarray  # The cache slot of each token, padded to the longest context.
    last_slot: int
    uniforms: np.ndarray  # Two for each token that it may draw.
    logprobs: list[float] = field(default_factory=list)
    watched: tuple[float, ...] = ()
    top_logprobs: list[list[float]] = field(default_factory=list)


_Chunk = tuple[_Sequence, int, int]  # A sequence's tokens from one position up to another.


def _cut(chunks: Sequence[_Chunk], length: int) -> list[_Chunk]:
    return [(s, first, min(first + length, stop)) for s, start, stop in chunks for first in range(start, stop, length)]


class JaxEngine:
    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        context: int,
        concurrency: int,
        cache_dtype: str = "bfloat16",
        cache_tokens: int | None = None,
    ) -> None:
        """The cache fits `concurrency` whole contexts. A caller that sets `cache_tokens` must keep within them."""
        self.concurrency = concurrency
        self._tokenizer = tokenizer
        self._vocab_size = spec.architecture.vocab_size
        self._context = -(-context // BLOCK) * BLOCK
        # Short chunks waste less on padding; long ones read a long context less often.
        self._chunk_length = 16 if context <= 2048 else 64
        self._decode_rows = sorted({max(1, concurrency * sixteenths // 16) for sixteenths in (1, 2, 4, 8, 12, 16)})
        self._slots = (cache_tokens or concurrency * context) + 1
        self._model = CachedModel(spec, self._slots, cache_dtype)
        self._version = 0
        # Most tokens lack the last character of every stop string, and need no decoding in context.
        self._may_complete = functools.cache(
            lambda token, stops: any(stop[-1] in tokenizer.decode([token]) or not stop.isascii() for stop in stops)
        )
        self.reset()

    def load(self, weights: Weights, version: int) -> None:
        self._model.load(weights)
        self._version = version
        self.reset()

    def reset(self) -> None:
        # With an empty cache, a batch cannot depend on what this process sampled before it.
        self._cache = PrefixCache(self._slots)
        self._live: list[_Sequence] = []
        self._unfilled: deque[_Chunk] = deque()

    def submit(self, requests: Sequence[Request]) -> None:
        # Hold every prefix first: making room for one request must not evict another's earlier turns.
        prefixes = [self._cache.hold_prefix(request.tokens) for request in requests]
        for request, slots in zip(requests, prefixes, strict=True):
            for token in request.tokens[len(slots) :]:
                slots.append(self._cache.hold_child(slots[-1] if slots else SCRATCH, token))
            uniforms = np.random.default_rng(request.seed).random((request.max_new_tokens, 2), np.float32)
            sequence = _Sequence(request, list(request.tokens), np.zeros(self._context, np.int32), slots[-1], uniforms)
            sequence.slots[: len(slots)] = slots
            self._live.append(sequence)
            # The last token is left to the decode step, which needs its logits.
            first, last = np.count_nonzero(self._cache.queued[sequence.slots[: len(slots) - 1]]), len(slots) - 1
            self._cache.queued[sequence.slots[first:last]] = True
            self._unfilled += _cut([(sequence, int(first), last)], self._chunk_length)

    def cancel(self, rollout: int) -> None:
        sequences = [sequence for sequence in self._live if sequence.request.rollout == rollout]
        # Other sequences may count on a prefix that it was to compute.
        while any(chunk[0] in sequences for chunk in self._unfilled):
            self._prefill(_PREFILL_ROWS[0])
        for sequence in sequences:
            self._remove(sequence)

    def collect(self) -> list[Completion | Failure]:
        """Adds at most one token to each sequence."""
        while len(self._unfilled) >= _PREFILL_ROWS[1]:
            self._prefill(_PREFILL_ROWS[1])
        # A part-filled prefill waits for more work, unless it holds up half of the rollouts.
        while self._unfilled and 2 * len(self._ready()) <= len(self._live):
            self._prefill(_PREFILL_ROWS[0])
        ready = self._ready()
        return self._decode(ready) if ready else []

    def inspect(self, need: Inspect) -> Inspection:
        """Runs the tokens through the model at once, apart from the cache."""
        return inspect(self._model, need)

    def _ready(self) -> list[_Sequence]:
        computed = self._cache.computed
        return [s for s in self._live if s.logprobs or len(s.tokens) == 1 or computed[s.slots[len(s.tokens) - 2]]]

    def _prefill(self, rows: int) -> None:
        chunks = [self._unfilled.popleft() for _ in range(min(rows, len(self._unfilled)))]
        short = _cut(chunks, _SHORT_CHUNK)
        size = next((size for size in _PREFILL_ROWS if size >= len(short)), None)
        if size and size * _SHORT_CHUNK < rows * self._chunk_length:
            self._model.forward(self._lay_out(short, size, _SHORT_CHUNK))
        else:
            self._model.forward(self._lay_out(chunks, rows, self._chunk_length))

    def _lay_out(self, chunks: Sequence[_Chunk], rows: int, length: int) -> Chunks:
        """Pads the chunks to a compiled shape, and marks their slots as computed."""
        batch = Chunks(*(np.zeros((rows, width), np.int32) for width in (length, length, length, self._context)))
        for row, (sequence, start, stop) in enumerate(chunks):
            batch.tokens[row, : stop - start] = sequence.tokens[start:stop]
            batch.positions[row, : stop - start] = range(start, stop)
            batch.slots[row, : stop - start] = sequence.slots[start:stop]
            batch.contexts[row] = sequence.slots
        self._cache.queued[batch.slots] = self._cache.computed[batch.slots] = True
        return batch

    def _lay_out_last(self, sequences: Collection[_Sequence], rows: int) -> Chunks:
        """Does what `_lay_out` would for each sequence's last token, without its loop over rows."""
        columns, contexts = np.zeros((3, rows, 1), np.int32), np.zeros((rows, self._context), np.int32)
        columns[:, : len(sequences), 0] = list(
            zip(*[(s.tokens[-1], len(s.tokens) - 1, s.last_slot) for s in sequences], strict=True)
        )
        contexts[: len(sequences)] = [sequence.slots for sequence in sequences]
        tokens, positions, slots = columns
        self._cache.queued[slots] = self._cache.computed[slots] = True
        return Chunks(tokens, positions, slots, contexts)

    def _decode(self, ready: Sequence[_Sequence]) -> list[Completion | Failure]:
        """Adds a token to each sequence. Those with the same context share one row of the model."""
        distinct = {sequence.last_slot: sequence for sequence in ready}
        size = next(size for size in self._decode_rows if size >= len(distinct))
        logits = self._model.logits(self._model.forward(self._lay_out_last(distinct.values(), size)))
        row_of = {slot: row for row, slot in enumerate(distinct)}
        by_sampling: dict[Sampling, list[_Sequence]] = {}
        for sequence in ready:
            by_sampling.setdefault(sequence.request.sampling, []).append(sequence)
        ended: list[Completion | Failure | None] = []
        for sampling, sequences in by_sampling.items():
            drawn = self._draw(logits, [row_of[sequence.last_slot] for sequence in sequences], sequences, sampling)
            ended += map(self._append, sequences, *drawn, strict=False)  # The draws are padded.
        return [reply for reply in ended if reply]

    def _draw(
        self, logits: Float[Array, "B V"], own_rows: Sequence[int], sequences: Sequence[_Sequence], sampling: Sampling
    ) -> tuple[list[int], list[float]]:
        rows, uniforms = np.zeros(self.concurrency, np.int32), np.zeros((self.concurrency, 2), np.float32)
        rows[: len(sequences)] = own_rows
        uniforms[: len(sequences)] = [sequence.uniforms[len(sequence.logprobs)] for sequence in sequences]
        seen = None
        if sampling.repetition_penalty != 1:
            seen = np.zeros((len(logits), self._vocab_size), bool)
            for row, sequence in zip(own_rows, sequences, strict=True):
                seen[row, sequence.tokens] = True
        if watching := {n: s for n, s in enumerate(sequences) if s.request.watch and not s.logprobs}:
            ids = np.zeros((self.concurrency, max(len(s.request.watch) for s in watching.values())), np.int32)
            for n, sequence in watching.items():
                ids[n, : len(sequence.request.watch)] = sequence.request.watch
            watched = np.asarray(watched_logprobs(logits, rows, ids, seen, sampling))
            for n, sequence in watching.items():
                sequence.watched = tuple(watched[n, : len(sequence.request.watch)].tolist())
        if count := max(sequence.request.top_logprobs for sequence in sequences):
            top = top_logprobs(logits, seen, sampling, count).tolist()
            for row, sequence in zip(own_rows, sequences, strict=True):
                if sequence.request.top_logprobs:
                    sequence.top_logprobs.append(top[row][: sequence.request.top_logprobs])
        tokens, logprobs = sample(logits, rows, uniforms, seen, sampling)
        return tokens.tolist(), logprobs.tolist()

    def _append(self, sequence: _Sequence, token: int, logprob: float) -> Completion | Failure | None:
        rollout = sequence.request.rollout
        if not math.isfinite(logprob):
            self._remove(sequence)
            return Failure(rollout, DivergenceError(f"weight version {self._version} gives logits that are not finite"))
        sequence.last_slot = sequence.slots[len(sequence.tokens)] = self._cache.hold_child(sequence.last_slot, token)
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        if (finish := self._finish(sequence)) is None:
            return None
        self._remove(sequence)
        new_tokens = tuple(sequence.tokens[len(sequence.request.tokens) :])
        logprobs, top = tuple(sequence.logprobs), tuple(sequence.top_logprobs)
        return Completion(rollout, new_tokens, logprobs, finish, self._version, sequence.watched, top)

    def _remove(self, sequence: _Sequence) -> None:
        self._live.remove(sequence)
        self._cache.release(sequence.slots[: len(sequence.tokens)])

    def _finish(self, sequence: _Sequence) -> Finish | None:
        request, count = sequence.request, len(sequence.logprobs)
        if sequence.tokens[-1] in self._tokenizer.end_tokens:
            return Finish.END_OF_TURN
        if self._may_complete(sequence.tokens[-1], request.stop):
            # A stop string spans at most as many tokens as it has characters.
            tail = self._tokenizer.decode(sequence.tokens[-min(count, max(map(len, request.stop))) :])
            if any(stop in tail for stop in request.stop):
                return Finish.STOP
        return Finish.LENGTH if count == request.max_new_tokens else None
