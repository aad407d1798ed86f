"""The output head runs in chunks, and only on the positions under the loss mask."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real

from boundary_jax.model.matmul import matmul, transposed_matmul
from boundary_jax.model.sharding import VOCABULARY_AXES, constrain_sharding

LogprobEntropy = Float[Array, "B T 2"]  # The last axis holds the label's log-prob and the entropy.


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def chunked_logprobs(
    chunk: int,
    temperature: float,
    hidden: Float[Array, "B T D"],
    head: Float[Array, "V D"],
    labels: Int[Array, "B T"],
    count: Int[Array, ""],
) -> LogprobEntropy:
    """Returns the log-probs and entropies of each row's first `count` labels, with logits for `chunk` at a time.

    `chunk` divides T. The number of chunks is not known when this is compiled, and JAX cannot
    differentiate such a loop, so the backward pass is written out.
    """
    return _forward(chunk, temperature, hidden, head, labels, count)[0]


def _take(array: Real[Array, "B T ..."], index: Array, chunk: int) -> Real[Array, "positions n"]:
    part = jax.lax.dynamic_slice_in_dim(array, index * chunk, chunk, axis=1)
    return constrain_sharding(part.reshape(len(array) * chunk, -1), "data", None)


def _put(array: Float[Array, "B T n"], index: Array, part: Float[Array, "positions n"]) -> Float[Array, "B T n"]:
    part = part.reshape(len(array), -1, array.shape[2]).astype(array.dtype)
    return jax.lax.dynamic_update_slice_in_dim(array, part, index * part.shape[1], axis=1)


def _logits(hidden: Float[Array, "positions D"], head: Float[Array, "V D"]) -> Float[Array, "positions V"]:
    return constrain_sharding(matmul("td,vd->tv", head.dtype.name, hidden, head), "data", VOCABULARY_AXES)


def _statistics(
    logits: Float[Array, "positions V"], labels: Int[Array, "positions 1"], temperature: float
) -> Float[Array, "positions 4"]:
    """Returns the log-prob and the entropy, and then the two terms of the log-sum-exp."""
    max_logit = logits.max(-1, keepdims=True)
    shifted = (logits - max_logit) / temperature
    total = jnp.exp(shifted).sum(-1, keepdims=True)
    label_logit = (jnp.take_along_axis(logits, labels, axis=-1) - max_logit) / temperature
    mean = jnp.sum(jnp.exp(shifted) * shifted, -1, keepdims=True) / total
    log_total = jnp.log(total)
    return jnp.concatenate([label_logit - log_total, log_total - mean, max_logit, log_total], axis=-1)


def _logit_gradient(
    logits: Float[Array, "positions V"],
    labels: Int[Array, "positions 1"],
    temperature: float,
    stats: Float[Array, "positions 4"],
    cotangent: Float[Array, "#positions 2"],
) -> Float[Array, "positions V"]:
    _, entropy, max_logit, log_total = jnp.split(stats, 4, axis=-1)
    dlogprob, dentropy = jnp.split(cotangent / temperature, 2, axis=-1)
    logprobs = (logits - max_logit) / temperature - log_total
    dlabel = jnp.where(jnp.arange(logits.shape[1]) == labels, dlogprob, 0)
    return dlabel - jnp.exp(logprobs) * (dlogprob + dentropy * (logprobs + entropy))


def _forward(
    chunk: int, temperature: float, hidden: Array, head: Array, labels: Array, count: Array
) -> tuple[LogprobEntropy, tuple[Array, ...]]:
    def run_chunk(index: Array, stats: Array) -> Array:
        logits = _logits(_take(hidden, index, chunk), head)
        return _put(stats, index, _statistics(logits, _take(labels, index, chunk), temperature))

    stats = jax.lax.fori_loop(0, -(-count // chunk), run_chunk, jnp.zeros((*labels.shape, 4)))
    return stats[..., :2], (hidden, head, labels, count, stats)


def _backward(
    chunk: int, temperature: float, saved: tuple[Array, ...], cotangent: LogprobEntropy
) -> tuple[Array, Array, None, None]:
    hidden, head, labels, count, stats = saved
    dtype = head.dtype.name

    def add_chunk(index: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        inputs, own_labels, *own = (_take(array, index, chunk) for array in (hidden, labels, stats, cotangent))
        dlogits = _logit_gradient(_logits(inputs, head), own_labels, temperature, *own)
        dinputs = matmul("tv,vd->td", dtype, dlogits, head, dtype)
        return _put(gradients[0], index, dinputs), gradients[1] + transposed_matmul(dtype, dlogits, inputs, dtype)

    start = (jnp.zeros_like(hidden), jnp.zeros_like(head, jnp.float32))
    dhidden, dhead = jax.lax.fori_loop(0, -(-count // chunk), add_chunk, start)
    return dhidden, dhead.astype(head.dtype), None, None


def _forward_with_slopes(
    chunk: int, temperature: float, hidden: Array, head: Array, labels: Array, count: Array
) -> tuple[LogprobEntropy, Float[Array, "B T D"]]:
    def run_chunk(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, own_labels = _logits(_take(hidden, index, chunk), head), _take(labels, index, chunk)
        stats = _statistics(logits, own_labels, temperature)
        dlogits = _logit_gradient(logits, own_labels, temperature, stats, jnp.array([[1.0, 0.0]]))
        slopes = matmul("tv,vd->td", head.dtype.name, dlogits, head, head.dtype.name)
        return _put(found[0], index, stats[:, :2]), _put(found[1], index, slopes)

    return jax.lax.fori_loop(0, -(-count // chunk), run_chunk, (jnp.zeros((*labels.shape, 2)), jnp.zeros_like(hidden)))


def _scale_slopes(
    chunk: int, temperature: float, slopes: Float[Array, "B T D"], cotangent: LogprobEntropy
) -> tuple[Array, None, None, None]:
    return (cotangent[..., :1] * slopes).astype(slopes.dtype), None, None, None


chunked_logprobs.defvjp(_forward, _backward)

# This form gives no gradient to the head, or through the entropy. Each log-prob's gradient is then one vector, which
# the forward pass can find while it has the logits, and so they are computed once and not twice.
frozen_head_logprobs = jax.custom_vjp(chunked_logprobs.fun, nondiff_argnums=(0, 1))
frozen_head_logprobs.defvjp(_forward_with_slopes, _scale_slopes)
