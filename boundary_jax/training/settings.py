"""These are the config's `loss` and `optimizer` sections. They import no JAX, so that a config is checked at once."""

from dataclasses import dataclass
from typing import Annotated, Literal

from boundary_jax.rules import Positive, PositiveShare, Range

_Decay = Annotated[float, Range("in [0, 1)", lambda x: 0 <= x < 1)]


@dataclass(frozen=True)
class LossSettings:
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: Annotated[float, Range("0 or above 1", lambda x: x == 0 or x > 1)] = 0.0  # In |A|, where A < 0.
    kl: float = 0.0
    entropy: float = 0.0
    importance_cap: float = 2.0  # 0 turns the sampler correction off.
    aggregation: Literal["token", "sequence"] = "token"
    ratio: Literal["token", "sequence"] = "token"  # GSPO's is by sequence.
    clip_keeps_gradient: bool = False  # This is AEPO's upper clip.
    entropy_advantage: float = 0.0  # This is AEPO's scaling of advantages.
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
