"""These functions measure how well an agent's confidence predicts that its answer is right."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from boundary_jax.rewards.answers import exact_match

BINS = 10


def drafts(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """The table has the `confidence` of each rollout that has one, and whether the draft that it is about is `right`.

    That draft is the one at which the agent stopped searching. It counts even if the agent then abstained.
    """
    return pd.DataFrame(filter(None, map(draft_of, rows)), columns=["confidence", "right"])


def draft_of(row: Mapping[str, Any]) -> tuple[float, bool] | None:
    if row.get("confidence") is None or not row.get("decisions"):
        return None
    last = next(decision for decision in row["decisions"] if decision["action"] != "search")
    return row["confidence"], exact_match(last["draft"], row["golden_answers"]) == 1


def calibration_curve(confidence: ArrayLike, right: ArrayLike, bins: int = BINS) -> pd.DataFrame:
    """The table has a row for each equal-width bin that is not empty: its mean `confidence`, `accuracy` and `count`."""
    answers = pd.DataFrame({"confidence": confidence, "accuracy": right}, dtype=float)
    groups = answers.groupby(np.minimum((answers.confidence * bins).astype(int), bins - 1).to_numpy())
    return groups.mean().assign(count=groups.size())


def expected_calibration_error(curve: pd.DataFrame) -> float:
    """The ECE is the mean of |accuracy - confidence| over a calibration curve's bins, weighted by their counts."""
    return float(np.average((curve.accuracy - curve.confidence).abs(), weights=curve["count"]))


def risk_coverage_curve(confidence: ArrayLike, right: ArrayLike) -> pd.DataFrame:
    """The table has a row for each distinct confidence, from the highest, taken as the `threshold` for answering.

    `coverage` is the share of the questions that are then answered, and `risk` the share of those that are wrong.
    """
    answers = pd.DataFrame({"threshold": confidence, "right": right}, dtype=float)
    kept = answers.groupby("threshold").right.agg(["sum", "size"]).iloc[::-1].cumsum()
    return pd.DataFrame({"coverage": kept["size"] / len(answers), "risk": 1 - kept["sum"] / kept["size"]}).reset_index()


def area_under_risk_coverage(curve: pd.DataFrame) -> float:
    """The AURC is the mean risk over the questions, each taken at the threshold that first covers it."""
    return float(curve.risk @ np.diff(curve.coverage, prepend=0))
