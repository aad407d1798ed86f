"""These estimators turn a group's rewards into group-relative advantages, as in GRPO."""

import math
import statistics
from collections.abc import Callable, Sequence

from boundary_jax.trajectory import Span, Trajectory

Estimator = Callable[[Sequence[float]], list[float]]


def standardize(rewards: Sequence[float]) -> list[float]:
    """Returns A_i = (R_i - mean R) / (std R + 1e-6), with the sample standard deviation.

    Equal rewards give exactly zero, which lets the update skip their rollouts.
    """
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6) for reward in rewards]


def center(rewards: Sequence[float]) -> list[float]:
    """Returns A_i = R_i - mean R. Dividing by the std would make a small cost weigh as much as a wrong answer."""
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def rewards_to_go(
    rollouts: Sequence[Trajectory], totals: Sequence[float], steps: Sequence[Sequence[float]]
) -> dict[Span, float]:
    """Returns A = (the rewards from a span's turn on - mean R) / (std R + 1e-6), where R are the rollouts' totals.

    Equal totals give no deviation to divide by, and so no advantage. Branches that share a span give it their mean.
    """
    if not all(map(math.isfinite, totals)) or max(totals) - min(totals) < 1e-9:
        return {}
    mean, deviation = statistics.fmean(totals), statistics.stdev(totals)
    returns: dict[Span, list[float]] = {}
    for rollout, total, rewards in zip(rollouts, totals, steps, strict=True):
        for number, turn in enumerate(rollout.turns):
            for span in turn.spans:
                returns.setdefault(span, []).append(total - sum(rewards[:number]))
    return {span: (statistics.fmean(values) - mean) / (deviation + 1e-6) for span, values in returns.items()}
