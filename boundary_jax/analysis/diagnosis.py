"""This module detects known training failures, such as reward hacking, from a run's metrics."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from boundary_jax.analysis.runs import validations

FEWEST_STEPS = 3
_WINDOW_SHARE = 0.1
_NOISE = 3  # A change must exceed this many standard errors.
_EARLY_LOSS = 0.15


class Finding(NamedTuple):
    name: str
    evidence: str
    advice: str


def can_diagnose(metrics: pd.DataFrame) -> bool:
    """The checks need a few steps of the policy's own rollouts, and find nothing without them."""
    return metrics.reward.count() >= FEWEST_STEPS


def diagnose(metrics: pd.DataFrame) -> Iterator[Finding]:
    """The checks compare the latest mean over a tenth of the steps with the best. `metrics` is `Run.metrics`."""
    if not can_diagnose(metrics):
        return
    steps = metrics.dropna(subset="reward")
    window = max(FEWEST_STEPS, round(_WINDOW_SHARE * len(steps)))
    means = steps.rolling(window, min_periods=1).mean().iloc[window - 1 :]
    now, best = means.iloc[-1], means.loc[means.em.idxmax()]
    # Steps differ mostly by their questions, so neighbouring steps show the noise.
    lost = best.em - now.em > max(0.05, _NOISE * steps.em.diff().std() / window**0.5)
    # A collapse within the first window shows only against the validation before RL.
    validated = validations(metrics)
    if not lost and len(validated) and validated.em.iloc[0] - validated.em.iloc[-1] > _EARLY_LOSS:
        best, lost = validated.iloc[0], True
    accuracy = f"EM went from {best.em:.0%} near step {best.name} to {now.em:.0%}"

    if now.idk_rate > 0.8 or (lost and now.idk_rate - best.idk_rate > 0.1):
        yield Finding(
            "Abstention hacking",
            f"Abstention went from {best.idk_rate:.0%} to {now.idk_rate:.0%}, and {accuracy}.",
            "It gives up on questions that it could answer. Lower the IDK bonus, or switch stage later.",
        )
    if lost and now.tool_calls < 0.5 * best.tool_calls and now.no_search_share > 0.6:
        yield Finding(
            "Search collapse",
            f"Searches went from {best.tool_calls:.2f} to {now.tool_calls:.2f}, and {accuracy}.",
            "It guesses where it should search. Lower the search penalty or the targets' weight, or switch later.",
        )
    if now.well_formed < max(0.5, means.well_formed.max() - 0.2):
        yield Finding(
            "Format collapse",
            f"{now.well_formed:.0%} of rollouts are well formed; at best it was {means.well_formed.max():.0%}.",
            "Read the malformed rollouts. Lower the learning rate, raise the token limits, or add a warm start.",
        )
    first_gap = means.logprob_gap.iloc[0]
    if now.logprob_gap > min(0.1, max(0.02, 5 * first_gap)):
        yield Finding(
            "Sampler drift",
            f"The sampler's log-probs are {now.logprob_gap:.3f} from the trainer's; at first it was {first_gap:.3f}.",
            "Check the servers' dtype and weights, and turn rollout.overlap off.",
        )
