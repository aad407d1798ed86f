"""The output head, run in chunks and only on positions that carry loss."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from boundary_jax.model.matmul import matmul, matmul_over_rows
from boundary_jax.model.sharding import VOCABULARY_AXES, constrain_sharding

Scores = Float[Array, "B T 2"]  # The label's log-prob, and the entropy.


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def chunked_scores(
    chunk: int,
    temperature: float,
    hidden: Float[Array, "B T D"],
    head: Float[Array, "V D"],
    labels: Int[Array, "B T"],
    count: Int[Array, ""],
) -> Scores:
    """Scores the first `count` positions of each row, holding logits for `chunk` of them at a time.

    `chunk` divides T. The number of chunks is not known when this is compiled, and JAX cannot
    differentiate such a loop, so the backward pass is written out.
    """
    return _forward(chunk, temperature, hidden, head, labels, count)[0]


def _take(array: Float[Array, "B T ..."], index: Array, chunk: int) -> Float[Array, "positions ..."]:
    part = jax.lax.dynamic_slice_in_dim(array, index * chunk, chunk, axis=1)
    return constrain_sharding(part.reshape(len(array) * chunk, -1), "data", None)


def _put(array: Float[Array, "B T n"], index: Array, part: Float[Array, "positions n"]) -> Float[Array, "B T n"]:
    part = part.reshape(len(array), -1, array.shape[2]).astype(array.dtype)
    return jax.lax.dynamic_update_slice_in_dim(array, part, index * part.shape[1], axis=1)


def _logits(hidden: Float[Array, "positions D"], head: Float[Array, "V D"]) -> Float[Array, "positions V"]:
    return constrain_sharding(matmul("td,vd->tv", head.dtype.name, hidden, head), "data", VOCABULARY_AXES)


def _forward(
    chunk: int, temperature: float, hidden: Array, head: Array, labels: Array, count: Array
) -> tuple[Scores, tuple[Array, ...]]:
    def score(index: Array, found: Array) -> Array:
        logits = _logits(_take(hidden, index, chunk), head)
        peak = logits.max(-1, keepdims=True)
        below = (logits - peak) / temperature
        total = jnp.exp(below).sum(-1, keepdims=True)
        chosen = (jnp.take_along_axis(logits, _take(labels, index, chunk), axis=-1) - peak) / temperature
        mean = jnp.sum(jnp.exp(below) * below, -1, keepdims=True) / total
        spread = jnp.log(total)
        return _put(found, index, jnp.concatenate([chosen - spread, spread - mean, peak, spread], axis=-1))

    found = jax.lax.fori_loop(0, -(-count // chunk), score, jnp.zeros((*labels.shape, 4)))
    return found[..., :2], (hidden, head, labels, count, found[..., 1:])


def _backward(
    chunk: int, temperature: float, saved: tuple[Array, ...], cotangent: Scores
) -> tuple[Array, Array, None, None]:
    hidden, head, labels, count, found = saved
    dtype = head.dtype.name

    def add_chunk(index: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        inputs = _take(hidden, index, chunk)
        entropy, peak, spread = jnp.split(_take(found, index, chunk), 3, axis=-1)
        for_logprob, for_entropy = jnp.split(_take(cotangent, index, chunk) / temperature, 2, axis=-1)
        logprobs = (_logits(inputs, head) - peak) / temperature - spread
        for_label = jnp.where(jnp.arange(len(head)) == _take(labels, index, chunk), for_logprob, 0)
        for_logits = for_label - jnp.exp(logprobs) * (for_logprob + for_entropy * (logprobs + entropy))
        for_inputs = matmul("tv,vd->td", dtype, for_logits, head, dtype)
        return _put(gradients[0], index, for_inputs), gradients[1] + matmul_over_rows(dtype, for_logits, inputs, dtype)

    start = (jnp.zeros_like(hidden), jnp.zeros_like(head, jnp.float32))
    for_hidden, for_head = jax.lax.fori_loop(0, -(-count // chunk), add_chunk, start)
    return for_hidden, for_head.astype(head.dtype), None, None


chunked_scores.defvjp(_forward, _backward)
