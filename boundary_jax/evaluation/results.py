"""This module computes metrics, bootstrap intervals and paired differences from saved rollouts, with no model."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from boundary_jax.data.jsonl import read_records
from boundary_jax.digests import digest
from boundary_jax.errors import InputError
from boundary_jax.evaluation.confidence import BINS, draft_of
from boundary_jax.evaluation.metrics import Means, answer_counts, ratio, reliability, summarize
from boundary_jax.rewards import official
from boundary_jax.rewards.answers import against_golds, exact_match, holds_answer, normalize, unhedged_credit
from boundary_jax.trajectory import Outcome

Row = Mapping[str, Any]

RESAMPLES = 2000
OVERLAPS = ("overlap/training", "overlap/validation")
_OFFICIAL = ("official/em", "official/f1")


class Estimate(NamedTuple):
    value: float  # It is NaN for a ratio whose denominator is 0.
    low: float
    high: float


def row_counts(row: Row) -> dict[str, float]:
    """Returns what one saved rollout adds to the metrics."""
    golds, searches = row["golden_answers"], row["searches"]
    outcome = against_golds(Outcome(row["prediction"], row["valid"], row["abstained"], row["tool_calls"]), golds)
    counts = answer_counts(outcome, golds) | {"reward": row["reward"], "tokens": row["tokens"]}
    counts["official/em"] = unhedged_credit(official.exact_match, outcome, golds)
    counts["official/f1"] = unhedged_credit(official.f1, outcome, golds)
    counts["redundant"] = sum(_enough(row, searches[:number]) for number in range(1, len(searches)))
    counts |= {"answered": outcome.answered, "no_answer_rate": not (outcome.answered or outcome.abstained)}
    if draft := draft_of(row):
        counts |= {"estimated": 1, f"gap {min(int(draft[0] * BINS), BINS - 1)}": draft[1] - draft[0]}
    if "seen" in row:
        counts |= {name: name == f"overlap/{row['seen']}" for name in OVERLAPS}
    if "own_answer" in row:
        known = exact_match(row["own_answer"], golds)
        echoed = sum(holds_answer(shown([search]), search.get("own_answer")) for search in searches)
        counts |= {"known": known, "known_and_searched": known * bool(searches)}
        counts |= {"known_queries": echoed} if row.get("queries_asked", True) else {}
    return counts | (_judged_counts(row, counts) if "verdicts" in row else {})


def shown(searches: Sequence[Row]) -> str:
    return "\n".join(f"{p['title']}: {p['text']}" for search in searches for p in search["passages"])


def _enough(row: Row, earlier: Sequence[Row]) -> bool:
    """Returns whether these searches found every supporting title or, for a question that lists none, a gold answer."""
    if not row["supporting_titles"]:
        return any(holds_answer(shown(earlier), gold) for gold in row["golden_answers"])
    found = {normalize(passage["title"]) for search in earlier for passage in search["passages"]}
    return found >= set(map(normalize, row["supporting_titles"]))


def _judged_counts(row: Row, counts: Mapping[str, float]) -> dict[str, float]:
    """Returns the judge's counts. With an unreadable verdict, an answer keeps its EM and a search is left out."""
    verdicts = row["verdicts"]
    asked = [verdict for kind in verdicts.values() for verdict in kind]
    right, known = (float(bool(counts.get(name)) or True in verdicts[name]) for name in ("em", "known"))
    judged = {"em": right, "right_answer": right * (not counts["idk_rate"])}
    judged |= {"known": known, "known_and_searched": known * bool(row["searches"])}
    for name in ("known_queries", "redundant"):
        judged |= {name: verdicts[name].count(True), f"{name}/read": row["tool_calls"] - verdicts[name].count(None)}
    judged |= {"asked": len(asked), "unreadable": asked.count(None)}
    return {f"judged/{name}": count for name, count in judged.items()}


def _metrics(means: Means) -> dict[str, Any]:
    metrics = summarize(means) | {"accuracy": means["em"]} | {name: means[name] for name in _OFFICIAL}
    metrics |= {name: means[name] for name in OVERLAPS if name in means}
    metrics |= {name: means[name] for name in ("answered", "no_answer_rate")}
    metrics["error_rate"] = 1 - ratio(means["right_answer"], means["answered"])
    if "estimated" in means:
        gaps = sum(abs(mean) for name, mean in means.items() if name.startswith("gap "))
        metrics["calibration_error"] = ratio(gaps, means["estimated"])
    metrics["proxy/redundant_search"] = ratio(means["redundant"], means["tool_calls"])
    if "known" in means:
        metrics["proxy/question_over_search"] = ratio(means["known_and_searched"], means["known"])
    if "known_queries" in means:
        metrics["proxy/step_over_search"] = ratio(means["known_queries"], means["tool_calls"])
    if judged := {name.removeprefix("judged/"): mean for name, mean in means.items() if name.startswith("judged/")}:
        own = {"accuracy": judged["em"], **reliability(judged["em"], judged["right_answer"], means["idk_rate"])}
        own["redundant_search"] = ratio(judged["redundant"], judged["redundant/read"])
        if "known" in means:
            own["question_over_search"] = ratio(judged["known_and_searched"], judged["known"])
            own["step_over_search"] = ratio(judged["known_queries"], judged["known_queries/read"])
        own["unreadable"] = ratio(judged["unreadable"], judged["asked"])
        metrics |= {f"judged/{name}": value for name, value in own.items()}
    return metrics


def _resampled(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    """Returns each metric on the rows, and then on each resample. Equally many rows get the same resamples."""
    counts, rng = _counts(rows).assign(rollouts=1.0), np.random.default_rng(0)
    if "measured" in rows[0]:  # A question's rollouts are alike, so they are drawn together.
        counts = counts.groupby(np.array([row["question_id"] for row in rows]), sort=False).sum()
    table, size = counts.to_numpy(), len(counts)
    resamples = [np.bincount(rng.integers(size, size=size), minlength=size) @ table for _ in range(RESAMPLES)]
    sums = np.transpose([table.sum(0), *resamples])
    return _metrics(dict(zip(counts, sums / sums[-1], strict=True)))


def _counts(rows: Sequence[Row]) -> pd.DataFrame:
    return pd.DataFrame(map(row_counts, rows), dtype=float).fillna(0)


def _estimate(values: np.ndarray) -> Estimate:
    defined = values[1:][np.isfinite(values[1:])]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (math.nan, math.nan)
    return Estimate(float(values[0]), float(low), float(high))


def estimates(rows: Sequence[Row]) -> dict[str, Estimate]:
    """Returns each metric with its 95% bootstrap interval over questions."""
    return {name: _estimate(values) for name, values in _resampled(rows).items()}


def official_values(rows: Sequence[Row]) -> dict[str, float]:
    """Returns the metrics, without intervals, as they are when the benchmarks' official EM and F1 replace ours."""
    counts = _counts(rows)
    counts["em"], counts["f1"] = counts["official/em"], counts["official/f1"]
    counts["right_answer"] = counts["em"] * (1 - counts["idk_rate"])
    return {name: float(value) for name, value in _metrics(counts.mean().to_dict()).items()}


def paired(rows: Sequence[Row], baseline: Sequence[Row]) -> list[Sequence[Row]]:
    """Returns both sets of rows in one order, or raises if their questions differ."""
    ordered = [sorted(side, key=lambda row: (row["question"], row["question_id"])) for side in (rows, baseline)]
    asked = ([(row["question"], row["question_id"], sorted(row["golden_answers"])) for row in s] for s in ordered)
    first, second = ([(text, golds) for (text, _, golds), _ in itertools.groupby(side)] for side in asked)
    if first != second:
        raise InputError(f"{rows[0]['input']} had other questions in the two evaluations, so they cannot be paired")
    return list(ordered)


def differences(rows: Sequence[Row], baseline: Sequence[Row]) -> dict[str, Estimate]:
    """Returns each metric's difference by a paired bootstrap, whose resamples take the same questions from both."""
    if ("measured" in rows[0]) != ("measured" in baseline[0]):
        raise InputError("the output of `score` can be paired with another of `score`, and not with that of `eval`")
    ours, theirs = map(_resampled, paired(rows, baseline))
    return {name: _estimate(values - theirs[name]) for name, values in ours.items() if name in theirs}


def by_input(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Groups rows by their input. An input that mixes benchmarks is followed by each of them, as INPUT/BENCHMARK."""
    parts: dict[str, list[Row]] = {}
    for name in dict.fromkeys(row["input"] for row in rows):
        own = parts[name] = [row for row in rows if row["input"] == name]
        if len({row["benchmark"] for row in own}) > 1:
            for row in own:
                parts.setdefault(f"{name}/{row['benchmark']}", []).append(row)
    return parts


def transcripts_of(result: Path) -> Path:
    return result.with_name(f"{result.name.removesuffix('.json')}.rollouts.jsonl")


@dataclass(frozen=True)
class Result:
    """A result holds the summary and the rollouts that `eval` wrote."""

    summary: Mapping[str, Any]
    rows: Sequence[Row]


def scored_result(rows: Sequence[Row]) -> Result:
    """Returns the rows that `score` wrote as a result. Rollouts without search count only if there are no others."""
    measured = [{**row, **row["measured"], "input": "rollouts", "queries_asked": False} for row in rows]
    return Result({}, [row for row in measured if row["search_enabled"]] or measured)


def read_any_result(path: str | Path) -> Result:
    """Reads what `eval` or `score` wrote."""
    with suppress(InputError, StopIteration):
        if "measured" in next(read_records(path))[1]:
            rows = [row for _, row in read_records(path)]
            if all(isinstance(row.get("measured"), dict) for row in rows):
                return scored_result(rows)
    return read_result(path)


def read_result(path: str | Path) -> Result:
    """Reads a result, and refuses rollouts that are not the very ones which the summary was made from."""
    path = Path(path).expanduser()
    try:
        summary = json.loads(path.read_text(encoding="utf-8-sig"))
        mark, counts = summary["fingerprint"][:16], {name: r["questions"] for name, r in summary["results"].items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} was not written by `boundary-jax eval`: {error!r}") from error
    rows = [row for _, row in read_records(transcripts_of(path))]
    if any(row.get("fingerprint") != mark for row in rows):
        fault = "belongs to another evaluation"
    elif {name: len(part) for name, part in by_input(rows).items()} != counts:
        fault = "does not hold one row for each question"
    elif summary.get("rollouts_sha256", found := digest(rows)) != found:  # Format 1 has none.
        fault = "has changed since it was written"
    else:
        return Result(summary, rows)
    raise InputError(f"{transcripts_of(path)} {fault}, so it does not match {path.name}")
