"""These functions describe the report's charts as JSON, which the page's scripts draw.

A chart of kind "steps" has lines over training steps, one of kind "paths" has points that are joined in order, and one
of kind "bars" has categories.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from boundary_jax.analysis import curves
from boundary_jax.analysis.report.headline import HeldOut
from boundary_jax.analysis.runs import Run, validations
from boundary_jax.evaluation import confidence as calibration

Chart = dict[str, Any]

_COLOURS = ("#0969da", "#d95f02", "#1b9e77", "#8250df", "#cf222e", "#9a6700", "#d6409f", "#0e8a9e", "#57606a")
_PATH_POINTS, _CURVE_POINTS = 12, 200


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def dynamics(runs: Sequence[Run]) -> list[Chart]:
    """Each metric gets a chart, with every run's training rollouts and its validations."""
    steps = range(int(max(run.metrics.index.max() for run in runs)) + 1)
    switches = [(run.switch_step, colour(number)) for number, run in enumerate(runs)]
    charts = []
    for metric, title in curves.DYNAMICS.items():
        series = []
        for number, run in enumerate(runs):
            training, validation = (run.metrics.get(name, pd.Series()) for name in (metric, f"eval/{metric}"))
            line = _line(run.name, number, training, steps, run.switch_step)
            series.append(line | {"validation": _numbers(validation.reindex(steps))})
        charts.append(_step_chart(title, steps, series, switches))
    return charts


def trade_offs(runs: Sequence[Run]) -> list[Chart]:
    """Each run's validations form a path, of a score against the searches that it took."""
    charts = []
    for metric, title in {"em": "Accuracy", "reliability": "Reliability"}.items():
        series = []
        for number, run in enumerate(runs):
            path = _thinned(validations(run.metrics).reindex(columns=["tool_calls", metric]).dropna(), _PATH_POINTS)
            series.append(_path(run.name, number, path, [str(step) for step in path.index]) | {"arrives": True})
        charts.append(_path_chart(f"{title} against searches", ("searches", title.lower(), "step"), series))
    return charts


def rewards_and_labels(run: Run) -> list[Chart]:
    """The charts show one run's reward, its bonuses and penalties, its labels, and its histograms of right rollouts."""
    terms, charts = curves.reward_terms(run), []
    parts = terms.iloc[:, 2:]
    tables = {
        "Reward": terms.iloc[:, : 1 if parts.empty else 2],
        "Bonuses and penalties": parts,
        "Share of questions by label": run.label_shares(),
    }
    for title, table in tables.items():
        if not table.empty:
            steps = table.index.tolist()
            lines = [_line(name, n, values, steps, run.switch_step) for n, (name, values) in enumerate(table.items())]
            charts.append(_step_chart(title, steps, lines, [(run.switch_step, _COLOURS[-1])]))
    for title, shares in curves.right_histograms(run).items():
        bars = [{"name": name, "colour": colour(n), "values": _numbers(shares[name])} for n, name in enumerate(shares)]
        axes = {"xLabel": "right rollouts in a group", "yLabel": "share of groups", "categories": list(shares.index)}
        charts.append({"kind": "bars", "title": title, **axes, "series": bars})
    return charts


def confidence(title: str, passes: Sequence[HeldOut], runs: Sequence[Run]) -> list[Chart]:
    """The result holds a set's calibration and risk-coverage curves, or nothing if no run has a confidence."""
    calibrations, risks = [], []
    for run, step, rows in passes:
        if (drafts := calibration.drafts(rows)).empty:
            continue
        number, name = runs.index(run), f"{run.name}, step {step}, {len(drafts):,} drafts"
        bins = calibration.calibration_curve(drafts.confidence, drafts.right)
        error = calibration.expected_calibration_error(bins)
        notes = [f"{count:,}" for count in bins["count"]]
        calibrations.append(_path(f"{name}: ECE {error:.3f}", number, bins[["confidence", "accuracy"]], notes))
        curve = calibration.risk_coverage_curve(drafts.confidence, drafts.right)
        area, curve = calibration.area_under_risk_coverage(curve), _thinned(curve, _CURVE_POINTS)
        notes = [f"{threshold:.3f}" for threshold in curve.threshold]
        risks.append(_path(f"{name}: AURC {area:.3f}", number, curve[["coverage", "risk"]], notes))
    if not calibrations:
        return []
    return [
        _path_chart(f"{title}: calibration", ("confidence", "accuracy", "drafts"), calibrations) | {"diagonal": True},
        _path_chart(f"{title}: risk against coverage", ("coverage", "risk", "threshold"), risks),
    ]


def _step_chart(
    title: str, steps: Sequence[int], series: Sequence[Chart], switches: Sequence[tuple[int | None, str]]
) -> Chart:
    marks = [{"step": int(step), "colour": stroke} for step, stroke in switches if step is not None]
    return {
        "kind": "steps",
        "title": title,
        "xLabel": "step",
        "steps": list(steps),
        "series": series,
        "switches": marks,
    }


def _line(name: str, number: int, values: pd.Series, steps: Sequence[int], switch_step: int | None) -> Chart:
    smoothed = curves.smooth(values.dropna(), switch_step)
    exact = _numbers(values.reindex(steps))
    return {"name": name, "colour": colour(number), "values": exact, "smoothed": _numbers(smoothed.reindex(steps))}


def _path_chart(title: str, labels: tuple[str, str, str], series: Sequence[Chart]) -> Chart:
    """`labels` name the three values of a point: its x, its y and its note."""
    x, y, note = labels
    return {"kind": "paths", "title": title, "xLabel": x, "yLabel": y, "noteLabel": note, "series": series}


def _path(name: str, number: int, points: pd.DataFrame, notes: Sequence[str]) -> Chart:
    x, y = (_numbers(points[column]) for column in points)
    return {"name": name, "colour": colour(number), "points": list(zip(x, y, notes, strict=True))}


def _thinned(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """The result has at most `count` evenly spaced rows, with the first and the last among them."""
    return table.iloc[np.linspace(0, len(table) - 1, min(count, len(table))).round().astype(int)]


def _numbers(values: Iterable[float]) -> list[float | None]:
    return [round(float(value), 6) if math.isfinite(value) else None for value in values]
