"""These functions turn logits into tokens."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from boundary_jax.engines.engine import Sampling

_BLOCK = 128  # It divides the usual vocabularies, which then need no padding.


@partial(jax.jit, static_argnames="sampling")
def sample(
    logits: Float[Array, "B V"],
    rows: Int[Array, " R"],
    uniforms: Float[Array, "R 2"],
    seen: Bool[Array, "B V"] | None,
    sampling: Sampling,
) -> tuple[Int[Array, " R"], Float[Array, " R"]]:
    """Draws a token and its log-prob for each rollout, from its row of `logits`.

    A draw depends on the rollout's own two uniforms and not on its place in the batch.
    `seen` marks the tokens of each row's context, and is needed only for a repetition penalty.
    """
    logits = _scale(logits, seen, sampling)
    if sampling.greedy:
        tokens = jnp.argmax(logits, axis=-1)[rows]
    else:
        tokens = _draw(_truncate(logits, sampling), rows, uniforms)
    return tokens, logits[rows, tokens] - jax.nn.logsumexp(logits, axis=-1)[rows]


@partial(jax.jit, static_argnames="sampling")
def watched_logprobs(
    logits: Float[Array, "B V"],
    rows: Int[Array, " R"],
    ids: Int[Array, "R watched"],
    seen: Bool[Array, "B V"] | None,
    sampling: Sampling,
) -> Float[Array, "R watched"]:
    """Returns the log-prob that `sample` would give each of a rollout's `ids`."""
    logits = _scale(logits, seen, sampling)
    return logits[rows[:, None], ids] - jax.nn.logsumexp(logits, axis=-1)[rows, None]


@partial(jax.jit, static_argnames=("sampling", "count"))
def top_logprobs(
    logits: Float[Array, "B V"], seen: Bool[Array, "B V"] | None, sampling: Sampling, count: int
) -> Float[Array, "B count"]:
    return jax.lax.top_k(jax.nn.log_softmax(_scale(logits, seen, sampling)), count)[0]


def _scale(logits: Float[Array, "B V"], seen: Bool[Array, "B V"] | None, sampling: Sampling) -> Float[Array, "B V"]:
    if seen is not None:
        penalty = sampling.repetition_penalty
        logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    return logits / (sampling.temperature or 1.0)


def _truncate(logits: Float[Array, "B V"], sampling: Sampling) -> Float[Array, "B V"]:
    """Applies top-k, then top-p over what is left, as transformers does."""
    if not sampling.top_k and sampling.top_p == 1:
        return logits
    best, _ = jax.lax.top_k(logits, min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    probs = jax.nn.softmax(best)
    kept = jnp.cumsum(probs, axis=-1) - probs < sampling.top_p
    lowest = jnp.where(kept, best, jnp.inf).min(-1, keepdims=True)
    return jnp.where(logits >= lowest, logits, -jnp.inf)


def _draw(logits: Float[Array, "B V"], rows: Int[Array, " R"], uniforms: Float[Array, "R 2"]) -> Int[Array, " R"]:
    """Picks a block of the vocabulary, then a token in it: two random numbers, where Gumbel needs V."""
    masses = jnp.exp(logits - logits.max(-1, keepdims=True))
    masses = jnp.pad(masses, ((0, 0), (0, -logits.shape[-1] % _BLOCK))).reshape(len(logits), -1, _BLOCK)
    block = _invert(masses.sum(-1)[rows], uniforms[:, 0])
    return block * _BLOCK + _invert(masses[rows, block], uniforms[:, 1])


def _invert(masses: Float[Array, "R options"], uniforms: Float[Array, " R"]) -> Int[Array, " R"]:
    """Returns the last option with any mass whose interval starts at or below the uniform."""
    ends = jnp.cumsum(masses, axis=-1)
    reached = (ends - masses <= uniforms[:, None] * ends[:, -1:]) & (masses > 0)
    first = jnp.argmax(masses > 0, axis=-1, keepdims=True)
    return jnp.where(reached, jnp.arange(masses.shape[-1]), first).max(-1)
