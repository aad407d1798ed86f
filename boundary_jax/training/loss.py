"""The loss is the clipped surrogate of GRPO, DAPO, GSPO or AEPO, with optional KL, entropy and supervised terms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from boundary_jax.training.packing import Terms
from boundary_jax.training.settings import LossSettings

PerTerm = Float[Array, "B E"]

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


def clipped_surrogate(ratio: PerTerm, advantage: PerTerm, settings: LossSettings) -> PerTerm:
    """Returns -min(r A, clip(r, 1 - low, 1 + high) A)."""
    ceiling = (1 + settings.clip_high) * (ratio / jax.lax.stop_gradient(ratio) if settings.clip_keeps_gradient else 1)
    clipped = jnp.clip(ratio, 1 - settings.clip_low, ceiling)
    loss = -jnp.minimum(ratio * advantage, clipped * advantage)
    if settings.dual_clip:
        loss = jnp.where(advantage < 0, jnp.minimum(loss, -settings.dual_clip * advantage), loss)
    return loss


def sequence_means(values: PerTerm, mask: Bool[Array, "B E"], sequence_ids: Int[Array, "B E"]) -> PerTerm:
    """Each term gets the mean over its rollout, whose terms are neighbours in one row."""
    runs = jnp.cumsum(jnp.diff(sequence_ids, prepend=sequence_ids[:, :1]) != 0, axis=1)
    total = jax.vmap(lambda row, run: jax.ops.segment_sum(row, run, len(row), indices_are_sorted=True)[run])
    return total(values, runs) / jnp.maximum(total(mask.astype(values.dtype), runs), 1)


def kl_estimate(log_ratio: PerTerm) -> PerTerm:
    """Returns k3 = exp(d) - d - 1, for d = log pi_ref - log pi. Clamping d keeps the gradient finite too."""
    log_ratio = jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return jnp.minimum(jnp.expm1(log_ratio) - log_ratio, _MAX_KL)


def policy_loss(
    logprob: PerTerm, entropy: PerTerm, old: PerTerm, reference: PerTerm, terms: Terms, settings: LossSettings
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Returns a micro-batch's part of its mini-batch's loss, and sums for the metrics.

    The terms' weights already hold the mini-batch's denominators, so the parts simply add up.
    """
    rl_mask, sampled = terms.rl_weight != 0, ~jnp.isnan(terms.sampler_logprob)
    # Masking inputs, not results, keeps whatever padding holds out of the gradient.
    log_ratio = jnp.where(rl_mask, logprob - old, 0)
    if settings.ratio == "sequence":
        log_ratio = sequence_means(log_ratio, jnp.asarray(rl_mask), jnp.asarray(terms.sequence_id))
    ratio = jnp.exp(jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    sampler_gap = jax.lax.stop_gradient(jnp.where(sampled, old - terms.sampler_logprob, 0))

    surrogate = clipped_surrogate(ratio, jnp.asarray(terms.advantage), settings)
    if settings.importance_cap:
        surrogate *= jnp.minimum(jnp.exp(sampler_gap), settings.importance_cap)
    losses = {
        "policy_loss": jnp.sum(terms.rl_weight * surrogate),
        "supervised_loss": -jnp.sum(terms.supervised_weight * jnp.where(terms.supervised_weight, logprob, 0)),
    }
    loss = losses["policy_loss"] + losses["supervised_loss"]
    if settings.kl:
        losses["kl"] = jnp.sum(terms.rl_weight * kl_estimate(jnp.where(rl_mask, reference - logprob, 0)))
        loss += settings.kl * losses["kl"]
    if settings.entropy:
        loss -= settings.entropy * jnp.sum(terms.rl_weight * jnp.where(rl_mask, entropy, 0))

    outside = jnp.where(terms.advantage > 0, ratio > 1 + settings.clip_high, ratio < 1 - settings.clip_low)
    return loss, {
        "loss": loss,
        **losses,
        "sampled": jnp.sum(sampled),
        "logprob_gap": jnp.sum(jnp.abs(sampler_gap)),
        "entropy": jnp.sum(jnp.where(sampled, entropy, 0)),
        "clip_rate": jnp.sum(outside & (terms.advantage != 0)),
    }
