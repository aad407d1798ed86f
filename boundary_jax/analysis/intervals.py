"""This module takes means over seeds, with Student's t intervals."""

from typing import NamedTuple

import pandas as pd
from scipy import stats


class Interval(NamedTuple):
    mean: float
    margin: float  # This is half the width of the 95% interval, or NaN for a single seed.

    def text(self, metric: str = "", sign: str = "") -> str:
        digits = 2 if metric.endswith("searches") and not metric.startswith("accuracy") else 1
        mean = "n/a" if pd.isna(self.mean) else f"{self.mean:{sign}.{digits}f}"
        return mean if pd.isna(self.margin) else f"{mean} ± {self.margin:.{digits}f}"


def over_seeds(values: pd.Series) -> Interval:
    return Interval(values.mean(), stats.t.ppf(0.975, values.count() - 1) * values.sem())
