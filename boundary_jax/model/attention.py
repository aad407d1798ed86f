"""Attention runs over rows that hold prefix trees. Its backward pass is written out, so that it saves no scores."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from boundary_jax.model.matmul import SAVED, matmul, transposed_matmul

Queries = Float[Array, "B T K G H"]
KeysOrValues = Float[Array, "B T K H"]
Folded = Float[Array, "B K queries H"]  # A group's query heads count as more queries, for one matmul per KV head.
PerQuery = Float[Array, "B K queries _"]
Keys = Float[Array, "B K S H"]
Sums = tuple[Float[Array, "B K H S"], Float[Array, "B K H S"]]  # The backward pass adds up dk and dv, transposed.
Ends = Int[Array, "B S"]

MASKED = -1e30  # It is finite, so that a fully masked block gives no NaN.

QUERY_BLOCK = 128  # Scores exist for this many tokens of a row at a time.
_MAX_SEGMENTS = 8  # Each segment of a row is compiled on its own.


def tree_attention(queries: Queries, keys: KeysOrValues, values: KeysOrValues, ends: Int[Array, "B T"]) -> Queries:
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
    out = _attend(folded, keys, values, jnp.pad(ends, ((0, 0), padding)))
    return jnp.swapaxes(out.reshape(rows, kv_heads, -1, group, head_size)[:, :, :length], 1, 2)


def _segments(length: int) -> Iterator[tuple[int, int]]:
    """Yields the bounds of a row's segments. No token sees a later one, so a segment leaves the later keys out."""
    segment = QUERY_BLOCK * -(-length // (QUERY_BLOCK * _MAX_SEGMENTS))
    return ((start, min(start + segment, length)) for start in range(0, length, segment))


def _in_blocks(step: Callable, carry: Any, start: int, stop: int, group: int, *folded: PerQuery) -> tuple[Any, Any]:
    """Runs `step(carry, indices, *blocks)` over a segment, a block at a time, and joins its outputs."""
    indices = jnp.repeat(jnp.arange(start, stop), group)
    folded = tuple(x[:, :, start * group : stop * group] for x in folded)
    if stop - start <= QUERY_BLOCK:
        return step(carry, indices, *folded)
    count = (stop - start) // QUERY_BLOCK
    blocks = [jnp.moveaxis(x.reshape(*x.shape[:2], count, -1, x.shape[3]), 2, 0) for x in folded]
    carry, parts = jax.lax.scan(lambda carry, xs: step(carry, *xs), carry, (indices.reshape(count, -1), *blocks))
    return carry, jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[4]), parts)


def _visible(ends: Ends, indices: Int[Array, " queries"]) -> Bool[Array, "B 1 queries S"]:
    return (jnp.arange(ends.shape[1]) <= indices[:, None]) & (indices[:, None] < ends[:, None, None])


@jax.custom_vjp
def _attend(queries: Folded, keys: Keys, values: Keys, ends: Ends) -> Folded:
    return _forward(queries, keys, values, ends)[0]


def _forward(queries: Folded, keys: Keys, values: Keys, ends: Ends) -> tuple[Folded, tuple[Array, ...]]:
    dtype, group = queries.dtype.name, queries.shape[2] // keys.shape[2]

    def step(stop: int, _: None, indices: Array, block: Folded) -> tuple[None, tuple[Folded, PerQuery]]:
        scores = matmul("bkqh,bksh->bkqs", dtype, block, keys[:, :, :stop])
        scores = jnp.where(_visible(ends[:, :stop], indices), scores, MASKED)
        row_max = scores.max(-1, keepdims=True)
        probs = jnp.exp(scores - row_max)
        total = probs.sum(-1, keepdims=True)
        return None, (matmul("bkqs,bksh->bkqh", dtype, probs, values[:, :, :stop]) / total, row_max + jnp.log(total))

    parts = [
        _in_blocks(partial(step, stop), None, start, stop, group, queries)[1]
        for start, stop in _segments(keys.shape[2])
    ]
    out, logsumexps = (checkpoint_name(jnp.concatenate(part, axis=2), SAVED) for part in zip(*parts, strict=True))
    return out, (queries, keys, values, ends, out, logsumexps)


def _backward(saved: tuple[Array, ...], cotangent: Folded) -> tuple[Folded, Keys, Keys, None]:
    queries, keys, values, ends, out, logsumexps = saved
    dtype, (_, _, length, _) = queries.dtype.name, keys.shape
    deltas = jnp.sum(cotangent * out, -1, keepdims=True)

    def step(stop: int, sums: Sums, indices: Array, *blocks: PerQuery) -> tuple[Sums, Folded]:
        block, dout, logsumexp, delta = blocks
        scores = matmul("bkqh,bksh->bkqs", dtype, block, keys[:, :, :stop])
        probs = jnp.exp(jnp.where(_visible(ends[:, :stop], indices), scores - logsumexp, MASKED))
        dscores = probs * (matmul("bkqh,bksh->bkqs", dtype, dout, values[:, :, :stop]) - delta)
        dk = transposed_matmul(dtype, block, dscores)
        dv = transposed_matmul(dtype, dout, probs)
        dq = matmul("bkqs,bksh->bkqh", dtype, dscores, keys[:, :, :stop])
        return (sums[0] + dk, sums[1] + dv), dq

    sums, parts = (jnp.zeros((*keys.shape[:2], keys.shape[3], 0)),) * 2, []
    for start, stop in _segments(length):
        sums = jax.tree.map(partial(jnp.pad, pad_width=[(0, 0)] * 3 + [(0, stop - start)]), sums)
        inputs = (queries, cotangent, logsumexps, deltas)
        sums, part = _in_blocks(partial(step, stop), sums, start, stop, queries.shape[2] // length, *inputs)
        parts.append(part)
    dk, dv = (jnp.swapaxes(x, 2, 3).astype(dtype) for x in sums)
    return jnp.concatenate(parts, axis=2).astype(dtype), dk, dv, None


_attend.defvjp(_forward, _backward)
