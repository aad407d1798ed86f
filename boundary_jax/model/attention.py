"""Attention over rows that hold prefix trees, with its backward pass written out so that no scores are kept."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from boundary_jax.model.matmul import KEPT, matmul, matmul_over_rows

Folded = Float[Array, "B K queries H"]  # A group's query heads as more queries: one large product per key-value head.
Keys = Float[Array, "B K S H"]
Ends = Int[Array, "B S"]

MASKED = -1e30  # Finite, so that a fully masked block gives no NaN.

QUERY_BLOCK = 128  # Scores exist for this many tokens of a row at a time.
_MAX_SPANS = 8  # Each is compiled on its own.


def tree_attention(
    queries: Float[Array, "B T K G H"],
    keys: Float[Array, "B T K H"],
    values: Float[Array, "B T K H"],
    ends: Int[Array, "B T"],
) -> Float[Array, "B T K G H"]:
    """Token i sees token j when j <= i < ends[j]. The queries are already scaled.

    A row lists its trees depth first, and `ends[j]` is where j's subtree stops, so each token sees
    exactly its ancestors. One causal sequence has `ends = T`; packed ones have the end of each.
    """
    rows, length, kv_heads, group, head_size = queries.shape
    padding = (0, -length % min(length, QUERY_BLOCK))
    queries, keys, values = (
        jnp.pad(jnp.swapaxes(x, 1, 2), [(0, 0), (0, 0), padding, *[(0, 0)] * (x.ndim - 3)])
        for x in (queries, keys, values)
    )
    folded = queries.reshape(rows, kv_heads, -1, head_size)
    mixed = _attend(folded, keys, values, jnp.pad(ends, ((0, 0), padding)))
    return jnp.swapaxes(mixed.reshape(rows, kv_heads, -1, group, head_size)[:, :, :length], 1, 2)


def _spans(length: int) -> Iterator[tuple[int, int]]:
    """No token sees a later one, so each span of queries leaves the later keys out."""
    span = QUERY_BLOCK * -(-length // (QUERY_BLOCK * _MAX_SPANS))
    return ((start, min(start + span, length)) for start in range(0, length, span))


def _in_blocks(step: Callable, carry: Any, start: int, stop: int, group: int, *folded: Folded) -> tuple[Any, Any]:
    """Runs `step(carry, places, *blocks)` over a span, a block at a time, and joins what it gives for each query."""
    places, folded = (
        jnp.repeat(jnp.arange(start, stop), group),
        tuple(x[:, :, start * group : stop * group] for x in folded),
    )
    if stop - start <= QUERY_BLOCK:
        return step(carry, places, *folded)
    count = (stop - start) // QUERY_BLOCK
    blocks = [jnp.moveaxis(x.reshape(*x.shape[:2], count, -1, x.shape[3]), 2, 0) for x in folded]
    carry, parts = jax.lax.scan(lambda carry, inputs: step(carry, *inputs), carry, (places.reshape(count, -1), *blocks))
    return carry, jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[4]), parts)


def _visible(ends: Ends, places: Int[Array, " queries"]) -> Bool[Array, "B 1 queries S"]:
    return (jnp.arange(ends.shape[1]) <= places[:, None]) & (places[:, None] < ends[:, None, None])


@jax.custom_vjp
def _attend(queries: Folded, keys: Keys, values: Keys, ends: Ends) -> Folded:
    return _forward(queries, keys, values, ends)[0]


def _forward(queries: Folded, keys: Keys, values: Keys, ends: Ends) -> tuple[Folded, tuple[Array, ...]]:
    dtype, group = queries.dtype.name, queries.shape[2] // keys.shape[2]

    def step(stop: int, _: None, places: Array, block: Folded) -> tuple[None, tuple[Folded, Folded]]:
        scores = matmul("bkqh,bksh->bkqs", dtype, block, keys[:, :, :stop])
        scores = jnp.where(_visible(ends[:, :stop], places), scores, MASKED)
        peak = scores.max(-1, keepdims=True)
        shares = jnp.exp(scores - peak)
        total = shares.sum(-1, keepdims=True)
        return None, (matmul("bkqs,bksh->bkqh", dtype, shares, values[:, :, :stop]) / total, peak + jnp.log(total))

    parts = [
        _in_blocks(partial(step, stop), None, start, stop, group, queries)[1] for start, stop in _spans(keys.shape[2])
    ]
    mixed, normalizers = (checkpoint_name(jnp.concatenate(part, axis=2), KEPT) for part in zip(*parts, strict=True))
    return mixed, (queries, keys, values, ends, mixed, normalizers)


def _backward(saved: tuple[Array, ...], cotangent: Folded) -> tuple[Folded, Keys, Keys, None]:
    queries, keys, values, ends, mixed, normalizers = saved
    dtype, (_, _, length, _) = queries.dtype.name, keys.shape
    baseline = jnp.sum(cotangent * mixed, -1, keepdims=True)

    def step(stop: int, sums: tuple[Keys, Keys], places: Array, *blocks: Folded) -> tuple[tuple[Keys, Keys], Folded]:
        block, pulled, normalizer, offset = blocks
        scores = matmul("bkqh,bksh->bkqs", dtype, block, keys[:, :, :stop])
        shares = jnp.exp(jnp.where(_visible(ends[:, :stop], places), scores - normalizer, MASKED))
        for_scores = shares * (matmul("bkqh,bksh->bkqs", dtype, pulled, values[:, :, :stop]) - offset)
        for_keys = matmul_over_rows(dtype, block, for_scores)
        for_values = matmul_over_rows(dtype, pulled, shares)
        return (sums[0] + for_keys, sums[1] + for_values), matmul(
            "bkqs,bksh->bkqh", dtype, for_scores, keys[:, :, :stop]
        )

    sums, parts = (jnp.zeros((*keys.shape[:2], keys.shape[3], 0)),) * 2, []
    for start, stop in _spans(length):
        sums = jax.tree.map(partial(jnp.pad, pad_width=[(0, 0)] * 3 + [(0, stop - start)]), sums)
        inputs = (queries, cotangent, normalizers, baseline)
        sums, part = _in_blocks(partial(step, stop), sums, start, stop, queries.shape[2] // length, *inputs)
        parts.append(part)
    for_keys, for_values = (jnp.swapaxes(x, 2, 3).astype(dtype) for x in sums)
    return jnp.concatenate(parts, axis=2).astype(dtype), for_keys, for_values, None


_attend.defvjp(_forward, _backward)
