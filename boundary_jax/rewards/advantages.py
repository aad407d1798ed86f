"""These estimators turn a group's rewards into group-relative advantages, as in GRPO."""

import statistics
from collections.abc import Callable, Sequence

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
