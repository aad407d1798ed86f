"""This module states what each paper reports as differences between two configs that a sweep can test."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from boundary_jax.analysis.intervals import Interval, over_seeds

# Each of the papers' sensitivity sweeps has a config, a field, and the values beside its default.
SENSITIVITY = (
    ("bapo", "method.alpha", (0.0, 0.2)),
    ("bapo", "method.redraws", (0, 4)),
    ("saas", "method.delta", (1, 3, 4)),
    ("akbe", "method.aux_weight", (0.01, 0.2, 1.0)),
)
_WITH_AND_WITHOUT_AKBE = (("akbe_grpo", "em_grpo"), ("akbe_dapo", "dapo"), ("akbe_gspo", "gspo"), ("akbe_aepo", "aepo"))
_NEGLIGIBLE_SEARCHES, _NEGLIGIBLE_POINTS = 0.05, 1.0


class Claim(NamedTuple):
    """`config` has more of `metric` than `other` (or, with a negative `direction`, less), give or take `slack`."""

    config: str
    metric: str
    direction: int
    other: str
    slack: float = 0.0

    @property
    def text(self) -> str:
        relation = f"at most {self.slack:g} below" if self.slack else "above" if self.direction > 0 else "below"
        return f"`{self.config}`: {self.metric} {relation} `{self.other}`"


def _above(config: str, metric: str, *others: str) -> list[Claim]:
    return [Claim(config, metric, 1, other) for other in others]


def _below(config: str, metric: str, *others: str) -> list[Claim]:
    return [Claim(config, metric, -1, other) for other in others]


CLAIMS = {
    "BAPO": [
        *_below("grpo_idk", "abstains", "idk_prompt"),
        *_above("bapo", "reliability", "grpo", "grpo_idk", "search_r1", "research", "rft_idk", "idk_prompt"),
        *_above("bapo", "precision", "grpo"),
        Claim("bapo", "accuracy", 1, "grpo", slack=3),
        *_above("bapo", "reliability", "fixed_idk_bonus", "bapo_no_sample_modulator", "bapo_no_stage_modulator"),
        *_above("bapo", "accuracy", "fixed_idk_bonus", "bapo_no_sample_modulator", "bapo_no_stage_modulator"),
    ],
    "SAAS": [
        *_above("grpo", "searches", "react"),
        *_below("saas", "searches", "grpo", "search_r1", "rft", "hiprag", "stepsearch"),
        Claim("saas", "accuracy", 1, "grpo", slack=3),
        *_above("saas", "no search on memorised", "grpo", "hiprag", "stepsearch"),
        *_above("saas", "accuracy", "rft", "fixed_search_penalty", "saas_no_stages", "saas_frozen"),
        *_above("saas", "accuracy", *(f"saas method.delta={delta}" for delta in (1, 3, 4))),
    ],
    "AKBE": [
        *_below(
            "akbe", "searches", "grpo", "r1_searcher", "beta_grpo", "akbe_no_efficiency", "akbe_tool_dependent_only"
        ),
        *_below("akbe", "searches", "search_o1"),
        *_above("akbe", "accuracy", "search_o1", "grpo", "react", "otc_po", "akbe_offline", "akbe_dpo"),
        *_above("akbe", "accuracy", "akbe_no_tool_dependent", "akbe_no_hallucination", "akbe method.aux_weight=1.0"),
        *(Claim(config, "searches", -1, other) for config, other in _WITH_AND_WITHOUT_AKBE),
        *(Claim(config, "accuracy", 1, other) for config, other in _WITH_AND_WITHOUT_AKBE),
    ],
}


def verdict(claim: Claim, difference: Interval) -> str:
    """A claim is not reproduced if the interval rules out any effect that is more than negligible."""
    effect = claim.direction * difference.mean + claim.slack
    negligible = _NEGLIGIBLE_SEARCHES if claim.metric == "searches" else _NEGLIGIBLE_POINTS
    if effect - difference.margin > 0:
        return "reproduced"
    return "not reproduced" if effect + difference.margin < (0 if claim.slack else negligible) else "inconclusive"


def judge(scores: pd.DataFrame) -> Iterator[tuple[str, Claim, Interval, str]]:
    """A claim is tested on paired seeds if both its configs are in `scores`, which is indexed by config and seed."""
    for paper, claims in CLAIMS.items():
        for claim in claims:
            if claim.config in scores.index and claim.other in scores.index:
                difference = over_seeds(scores[claim.metric][claim.config] - scores[claim.metric][claim.other])
                yield paper, claim, difference, verdict(claim, difference)
