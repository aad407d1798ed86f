"""These are the config's `loss` and `optimizer` sections. They import no JAX, so that a config is checked at once."""

from dataclasses import dataclass
from typing import Annotated, Literal

from boundary_jax.rules import Positive, PositiveShare, Range

_Decay = Annotated[float, Range("in [0, 1)", lambda x: 0 <= x < 1)]


@dataclass(frozen=True)
class LossSettings:
    clip_low: float = 0.2
    clip_high: float = 0.2
    # Where the advantage A is negative, the loss is capped at this many times |A|.
    dual_clip: Annotated[float, Range("0 or above 1", lambda x: x == 0 or x > 1)] = 0.0
    kl: float = 0.0
    entropy: float = 0.0
    importance_cap: float = 2.0  # This truncates the importance weight for the sampler, and 0 turns that off.
    aggregation: Literal["token", "sequence"] = "token"
    ratio: Literal["token", "sequence"] = "token"  # GSPO takes one importance ratio for a sequence.
    clip_keeps_gradient: bool = False  # As in AEPO, tokens past the upper clip keep a gradient.
    entropy_advantage: float = 0.0  # As in AEPO, advantages are scaled by the tokens' entropy.
    dpo_beta: float = 0.0  # Above 0, targets are preferred to rejected rollouts, and not imitated.
    flat_share: PositiveShare = 1.0  # This share of the rollouts with no advantage estimates the KL and entropy terms.


@dataclass(frozen=True)
class OptimizerSettings:
    learning_rate: float = 1e-6
    warmup_steps: int = 0
    beta1: _Decay = 0.9
    beta2: _Decay = 0.999
    weight_decay: float = 0.01
    max_grad_norm: Positive = 1.0
