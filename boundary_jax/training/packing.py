"""This module packs examples as prefix trees into rows of a fixed length.

Examples that start alike, such as a group's rollouts up to where they differ, are stored and computed
once. With `.` for a token that carries no loss:

    examples   p. a b      row     p a b c d q e
               p. a c d    ends    5 5 3 5 5 7 7
               q. e

Identical examples are the limit of this: one path, with a loss term for each of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from boundary_jax.trajectory import Span, Tokens

_TERMS_PER_TOKEN = 8  # A term is a few scalars, so spare room for them costs little.


@dataclass(frozen=True)
class Example:
    """Each token under the loss mask adds one term to the loss, with these weights."""

    tokens: Int[np.ndarray, " T"]
    loss_mask: Bool[np.ndarray, " T"]  # It is true where the policy wrote the token, and never for the first.
    sampler_logprobs: Float[np.ndarray, " E"]  # It is NaN for a token that was not sampled in this context.
    advantage: float | Float[np.ndarray, " E"] = 0.0
    rl_weight: float = 0.0
    supervised_weight: float = 0.0
    sequence_id: int = 0  # It numbers the rollout or DPO pair, for a loss that is not a sum over tokens.

    @property
    def loss_tokens(self) -> int:
        return len(self.sampler_logprobs)

    @property
    def is_flat(self) -> bool:
        """A rollout with no advantage has only its KL and entropy terms, which need no old policy."""
        return bool(self.rl_weight) and not np.any(self.advantage)


def example_of(prompt: Tokens, spans: Sequence[Span], sampled: bool = True) -> Example:
    tokens, loss_mask, logprobs = list(prompt), [False] * len(prompt), list[float]()
    for span in spans:
        tokens += span.tokens
        loss_mask += [span.sampled] * len(span.tokens)
        if span.sampled:
            logprobs += span.logprobs if sampled else [math.nan] * len(span.tokens)
    end = np.flatnonzero(loss_mask)[-1] + 1  # What follows changes no loss.
    return Example(np.array(tokens[:end], np.int32), np.array(loss_mask[:end]), np.array(logprobs))


class Terms(NamedTuple):
    """There is one loss term for each token under the loss mask of each example. Padding has zero weights."""

    label_index: Int[np.ndarray, "B E"]  # This is the index of the term's token in `Rows.labels`.
    advantage: Float[np.ndarray, "B E"]
    rl_weight: Float[np.ndarray, "B E"]
    supervised_weight: Float[np.ndarray, "B E"]
    sampler_logprob: Float[np.ndarray, "B E"]
    sequence_id: Int[np.ndarray, "B E"]


class Rows(NamedTuple):
    """This is a micro-batch. The head predicts a row's first `counts` labels, from the states at `logit_indices`."""

    tokens: Int[np.ndarray, "B T"]
    positions: Int[np.ndarray, "B T"]
    ends: Int[np.ndarray, "B T"]
    logit_indices: Int[np.ndarray, "B labels"]
    labels: Int[np.ndarray, "B labels"]
    counts: Int[np.ndarray, " B"]
    terms: Terms

    def with_terms(self, **changes: np.ndarray) -> Self:
        return self._replace(terms=self.terms._replace(**changes))


@dataclass
class _Bundle:
    examples: list[Example]
    tokens: int
    terms: int


def pack(examples: Sequence[Example], row_tokens: int, rows: int, devices: int = 1) -> list[Rows]:
    """Packs the examples into micro-batches of `rows` rows. Several devices get rows of about equal tokens."""
    filled = fill_rows(examples, row_tokens, spread_over=rows if devices > 1 else None)
    batches = [empty_rows(rows, row_tokens) for _ in range(math.ceil(len(filled) / rows))]
    for index, members in enumerate(filled):
        _write_row(batches[index // rows], index % rows, sorted(members, key=_sort_key))
    return batches


def shortened(rows: Rows, length: int) -> Rows:
    """Cuts the rows to `length` tokens, if only padding lies beyond. The labels stay in whole chunks of the head."""
    if rows.positions[:, length:].any():
        return rows
    return rows._replace(**{name: getattr(rows, name)[:, :length] for name in ("tokens", "positions", "ends")})


def _sort_key(example: Example) -> bytes:
    """Sorting by this lists a prefix tree's paths depth first."""
    return example.tokens.tobytes()


def _common_prefix(first: Example, second: Example) -> int:
    length = min(len(first.tokens), len(second.tokens))
    differences = np.flatnonzero(first.tokens[:length] != second.tokens[:length])
    return int(differences[0]) if len(differences) else length


def fill_rows(examples: Sequence[Example], row_tokens: int, spread_over: int | None = None) -> list[list[Example]]:
    """Returns the examples of each row. Neighbours that are mostly alike are bundled, and large bundles go in first.

    With `spread_over`, the rows up to the next multiple of it, which would be computed anyway, are filled evenly.
    Flat examples go last, so that whole micro-batches of them need no pass of the old policy, and with any of those
    only the last micro-batch is spread.
    """
    ordered = sorted(examples, key=_sort_key)
    common = _common_prefix(ordered[0], ordered[-1])  # Every row holds this prefix once.

    def merge(bundle: _Bundle, into: _Bundle, shared: int) -> bool:
        tokens, terms = into.tokens + bundle.tokens - shared, into.terms + bundle.terms
        fits = tokens <= row_tokens and terms <= row_tokens * _TERMS_PER_TOKEN
        if fits:
            into.examples += bundle.examples
            into.tokens, into.terms = tokens, terms
        return fits

    bundles: list[_Bundle] = []
    for example in ordered:
        single = _Bundle([example], len(example.tokens), example.loss_tokens)
        if single.tokens > row_tokens:
            raise ValueError(f"an example of {single.tokens} tokens does not fit a row of {row_tokens}")
        shared = _common_prefix(bundles[-1].examples[-1], example) if bundles else 0
        # A branch may be much longer than its neighbour, and still hold nearly all of it.
        alike = bundles and 2 * (shared - common) >= min(single.tokens, len(bundles[-1].examples[-1].tokens)) - common
        if not (alike and merge(single, bundles[-1], shared)):
            bundles.append(single)

    flat = [all(example.is_flat for example in bundle.examples) for bundle in bundles]
    bundles = [bundles[n] for n in sorted(range(len(bundles)), key=lambda n: (flat[n], -bundles[n].tokens))]

    def arrange(ready: int) -> list[_Bundle]:
        """Puts each bundle into the emptiest of `ready` rows or, if that is 0, into the first row that has room."""
        rows: list[_Bundle] = []
        for bundle in bundles:
            candidates = sorted(rows, key=lambda row: row.tokens) if ready else rows
            if len(rows) < ready or not any(merge(bundle, row, common) for row in candidates):
                rows.append(replace(bundle, examples=list(bundle.examples)))
        return rows

    rows = arrange(0)
    if spread_over and any(flat) and (whole := (len(rows) - 1) // spread_over * spread_over):
        last = [example for row in rows[whole:] for example in row.examples]
        if len(spread := fill_rows(last, row_tokens)) <= spread_over:
            spread = fill_rows(last, row_tokens, spread_over)
        return [row.examples for row in rows[:whole]] + spread
    if spread_over:
        computed = math.ceil(len(rows) / spread_over) * spread_over
        rows = even if len(even := arrange(computed)) <= computed else rows
    return [row.examples for row in rows]


def empty_rows(rows: int, length: int) -> Rows:
    tokens, positions, logit_indices, labels = np.zeros((4, rows, length), np.int32)
    ends = np.tile(np.arange(1, length + 1, dtype=np.int32), (rows, 1))  # Padding sees only itself.
    shape = (rows, length * _TERMS_PER_TOKEN)
    advantage, rl_weight, supervised_weight = np.zeros((3, *shape), np.float32)
    unsampled = np.full(shape, np.nan, np.float32)
    label_index, sequence_id = np.zeros((2, *shape), np.int32)
    terms = Terms(label_index, advantage, rl_weight, supervised_weight, unsampled, sequence_id)
    return Rows(tokens, positions, ends, logit_indices, labels, np.zeros(rows, np.int32), terms)


def _write_row(batch: Rows, row: int, ordered: Sequence[Example]) -> None:
    path = np.zeros(0, np.int32)  # This holds the index in the row of each token of the current example.
    used, indices, parents = 0, [], []
    for index, example in enumerate(ordered):
        shared = _common_prefix(ordered[index - 1], example) if index else 0
        new = np.arange(used, used + len(example.tokens) - shared)
        path, used = np.concatenate([path[:shared], new]), used + len(new)
        batch.tokens[row, new] = example.tokens[shared:]
        batch.positions[row, new] = np.arange(shared, len(example.tokens))
        batch.ends[row, path] = used
        indices.append(path[example.loss_mask])
        parents.append(path[:-1][example.loss_mask[1:]])

    predicted, first, label_index = np.unique(np.concatenate(indices), return_index=True, return_inverse=True)
    batch.counts[row] = len(predicted)
    batch.logit_indices[row, : len(predicted)] = np.concatenate(parents)[first]
    batch.labels[row, : len(predicted)] = batch.tokens[row, predicted]

    terms, filled, sizes = batch.terms, (row, slice(len(label_index))), [e.loss_tokens for e in ordered]
    terms.label_index[filled] = label_index
    terms.advantage[filled] = np.concatenate([np.broadcast_to(e.advantage, e.loss_tokens) for e in ordered])
    for name in ("rl_weight", "supervised_weight", "sequence_id"):
        getattr(terms, name)[filled] = np.repeat([getattr(e, name) for e in ordered], sizes)
    terms.sampler_logprob[filled] = np.concatenate([e.sampler_logprobs for e in ordered])
