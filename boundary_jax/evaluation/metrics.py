"""These metrics are averages over rollouts. Rates run from 0 to 1."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from boundary_jax.rewards.answers import cover_match, exact_match, f1, unhedged_credit
from boundary_jax.rewards.method import Signal
from boundary_jax.trajectory import SEARCH, Author, Ending, Group, Outcome

Means = Mapping[str, Any]  # It maps a count to its mean over rollouts: a number, or an array with one per resample.


def answer_counts(outcome: Outcome, golds: Sequence[str]) -> dict[str, float]:
    """Returns what one rollout adds to the metrics. EM and F1 ignore the format."""
    em = unhedged_credit(exact_match, outcome, golds)
    return {
        "em": em,
        "f1": unhedged_credit(f1, outcome, golds),
        "cover_em": unhedged_credit(cover_match, outcome, golds),
        "tool_calls": outcome.searches,
        "idk_rate": outcome.abstained,
        "well_formed": outcome.valid,
        "no_search_share": outcome.searches == 0,
        "right_answer": em * (not outcome.abstained),  # On an unanswerable question, EM is for abstaining.
    }


def ratio(numerator: Any, denominator: Any) -> Any:
    """Returns the quotient, or NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def reliability(accuracy: Any, right_answer: Any, idk_rate: Any) -> dict[str, Any]:
    """Returns BAPO's precision = right answers / (1 - rho), and reliability = (1 - rho) precision + rho accuracy."""
    return {"precision": ratio(right_answer, 1 - idk_rate), "reliability": right_answer + idk_rate * accuracy}


def summarize(means: Means) -> dict[str, Any]:
    plain = ("reward", "em", "f1", "cover_em", "tool_calls", "idk_rate", "well_formed", "no_search_share")
    return {
        **{name: means[name] for name in plain},
        **reliability(means["em"], means["right_answer"], means["idk_rate"]),
        "tool_productivity": np.nan_to_num(ratio(means["em"], means["tool_calls"])),  # AKBE's is 0 with no calls.
        "response_tokens": means["tokens"],
    }


def answer_metrics(groups: Sequence[Group], signals: Sequence[Signal]) -> dict[str, float]:
    counts = [
        answer_counts(rollout.outcome, group.question.golds) | {"reward": reward, "tokens": len(rollout.response)}
        for group, signal in zip(groups, signals, strict=True)
        for rollout, reward in zip(group.trajectories, signal.rewards, strict=True)
    ]
    means = {name: fmean([count[name] for count in counts]) for name in counts[0]}
    metrics = {name: float(value) for name, value in summarize(means).items()}
    for name in dict.fromkeys(name for signal in signals for name in signal.parts):
        metrics[f"part/{name}"] = sum(sum(signal.parts.get(name, ())) for signal in signals) / len(counts)
    return metrics


def batch_metrics(groups: Sequence[Group], signals: Sequence[Signal]) -> dict[str, float]:
    """Returns a training batch's metrics. Names with no prefix describe the rollouts under the `search` prompt."""
    metrics: dict[str, float] = {}
    prefixes = ["frozen/" * group.frozen + f"{group.variant}/" * (group.variant != SEARCH) for group in groups]
    for prefix in sorted(set(prefixes)):
        chosen = [i for i in range(len(groups)) if prefixes[i] == prefix]
        part = answer_metrics([groups[i] for i in chosen], [signals[i] for i in chosen])
        metrics |= {prefix + name: value for name, value in part.items()}

    labels = {group.index: signal.label for group, signal in zip(groups, signals, strict=True)}
    metrics |= {f"label/{label}": n / len(labels) for label, n in Counter(labels.values()).items() if label}
    rollouts = [trajectory for group in groups for trajectory in group.trajectories]
    spans = [span for rollout in rollouts for span in rollout.spans]
    results = sum(span.author is Author.SEARCH for span in spans)
    return metrics | {
        **{f"ending/{ending}": fmean(rollout.ending is ending for rollout in rollouts) for ending in Ending},
        "flat_groups": fmean(len(set(signal.rewards)) == 1 for signal in signals),
        "no_search_rollouts": sum(len(g.trajectories) for g in groups if not (g.search_enabled or g.frozen))
        / len(labels),
        "redraws": sum(group.redraws for group in groups),
        "truncation_rate": sum(rollout.truncated_results for rollout in rollouts) / max(1, results),
        "tokens/unknown": sum(rollout.unknown_tokens for rollout in rollouts),
    }
