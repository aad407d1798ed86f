"""These functions compute what the Matplotlib figures and the report's charts both draw."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from boundary_jax.analysis.runs import Run

DYNAMICS = {
    "em": "Accuracy (EM)",
    "idk_rate": "IDK rate",
    "tool_calls": "Searches per rollout",
    "no_search_share": "Rollouts with no search",
    "well_formed": "Well formed",
    "response_tokens": "Response length, in tokens",
}
_POINTS = 15  # A curve is smoothed to about this many independent points.
_SHARES = ("none", "under half", "half", "over half", "all")


def smooth(values: pd.Series, switch_step: int | None) -> pd.Series:
    """The result is a centred moving average over steps, whose window never crosses the stage switch."""
    window = max(1, len(values) // _POINTS) | 1
    in_stage_2 = values.index >= (switch_step or 0)
    return values.groupby(in_stage_2).transform(lambda stage: stage.rolling(window, center=True, min_periods=1).mean())


def reward_terms(run: Run) -> pd.DataFrame:
    """The table has a row for each training step: the mean `reward`, `correctness`, and each bonus or penalty."""
    reward = run.metrics.reward.dropna()
    parts = run.metrics.filter(regex="^part/").loc[reward.index].fillna(0)
    parts = parts.rename(columns=lambda name: name.removeprefix("part/").replace("_", " "))
    totals = pd.DataFrame({"reward": reward, "correctness": reward - parts.sum(axis=1)})
    return totals.join(parts.rename(columns={name: f"{name} bonus" for name in totals}))


def right_histogram(steps: pd.Series, right: pd.Series, sizes: pd.Series) -> pd.DataFrame:
    """A column gives the share of groups in each bin of right rollouts, for the first or the last quarter of the steps.

    Groups of one size are binned by their count, as in AKBE's analysis. Otherwise they are binned by their share.
    """
    steps, right, sizes = (values[sizes > 0] for values in (steps, right, sizes))
    if sizes.empty:
        return pd.DataFrame()
    if sizes.nunique() == 1:
        bins, names = right, [f"{count} of {sizes.iloc[0]}" for count in range(sizes.iloc[0] + 1)]
    else:
        bins, names = 2 + np.sign(2 * right - sizes) - (right == 0) + (right == sizes), list(_SHARES)
    quarter = (steps - 1) * 4 // steps.max()
    parts = {"first quarter of the steps": quarter.min(), "last quarter of the steps": quarter.max()}
    if quarter.nunique() == 1:
        parts = {"all steps": quarter.min()}
    shares = {name: bins[quarter == part].value_counts(normalize=True) for name, part in parts.items()}
    return pd.DataFrame(shares).reindex(range(len(names))).fillna(0).set_axis(names)


def right_histograms(run: Run) -> dict[str, pd.DataFrame]:
    """The result holds a histogram, by its title, for each kind of group that the run sampled."""
    visits = run.visits
    histograms = {
        "Right rollouts with search": right_histogram(visits.step, visits.right, visits.rollouts),
        "Right rollouts without search": right_histogram(
            visits.step, visits.right_without_search, visits.rollouts_without_search
        ),
    }
    return {title: shares for title, shares in histograms.items() if not shares.empty}


def step_seconds(runs: Sequence[Run]) -> pd.DataFrame:
    """The table holds the mean seconds a step, by phase. The first step compiles, and counts only if it is alone."""
    phases = {run.name: run.metrics.filter(like="seconds/").iloc[min(2, len(run.metrics) - 1) :] for run in runs}
    table = pd.DataFrame({name: seconds.fillna(0).mean() for name, seconds in phases.items()}).T.fillna(0)
    return table.rename(columns=lambda name: name.removeprefix("seconds/"))
