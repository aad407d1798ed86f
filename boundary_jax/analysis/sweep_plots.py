"""These functions draw a sweep's plots."""

import pandas as pd
from matplotlib.figure import Figure

from boundary_jax.analysis.claims import SENSITIVITY
from boundary_jax.analysis.comparison import Runs
from boundary_jax.analysis.intervals import over_seeds

_HEADLINE = ("grpo", "grpo_idk", "bapo", "saas", "akbe")
_CURVES = {"em": "accuracy", "tool_calls": "searches", "idk_rate": "abstains"}
_SMOOTHING = 5


def training_curves(runs: Runs) -> Figure:
    """The curves are of the sampled training batches. A large sweep shows the papers' methods and GRPO."""
    names = list(dict.fromkeys(name for name, _ in runs))
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(_CURVES))
    for name in [name for name in names if name in _HEADLINE or len(names) <= 8]:
        tables = [pd.DataFrame(run.metrics()).set_index("step") for (n, _), run in runs.items() if n == name]
        for panel, metric in zip(panels, _CURVES, strict=True):
            seeds = pd.concat([table.get(metric, pd.Series()) for table in tables], axis=1).astype(float).dropna()
            if len(seeds):
                smooth = seeds.rolling(_SMOOTHING, center=True, min_periods=1).mean()
                panel.plot(smooth.mean(axis=1), label=name)
                panel.fill_between(smooth.index, smooth.min(axis=1), smooth.max(axis=1), alpha=0.15, linewidth=0)
    for panel, title in zip(panels, _CURVES.values(), strict=True):
        panel.set(title=title, xlabel="step")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"Training rollouts: the mean and range over seeds, smoothed over {_SMOOTHING} steps", size=10)
    return figure


def overview(scores: pd.DataFrame) -> Figure:
    """The figure shows every config's test scores, with a dot for each seed and a bar for the mean."""
    names = list(scores.index.unique("config"))
    figure = Figure(figsize=(11, 1 + 0.2 * len(names)), layout="constrained")
    for panel, metric in zip(figure.subplots(1, 3, sharey=True), ("accuracy", "reliability", "searches"), strict=True):
        colours = ["C1" if name in _HEADLINE else "C0" for name in names]
        panel.barh(names, scores[metric].groupby("config").mean()[names], color=colours, alpha=0.5)
        panel.plot(scores[metric].to_numpy(), scores.index.get_level_values("config").to_numpy(), "k.", markersize=4)
        panel.set(title=metric, ylim=(len(names) - 0.4, -0.6))
        panel.tick_params(labelsize=8)
    return figure


def sensitivity(runs: Runs, scores: pd.DataFrame) -> Figure:
    """The figure shows the test scores against each hyperparameter that the papers vary."""
    metrics = ("accuracy", "reliability", "searches")
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(len(metrics), len(SENSITIVITY), sharex="col", sharey="row")
    for column, (config, field, others) in zip(grid.T, SENSITIVITY, strict=True):
        names = (config, *(f"{config} {field}={value}" for value in others))
        values = dict(sorted({run.config()[field]: name for (name, _), run in runs.items() if name in names}.items()))
        for panel, metric in zip(column, metrics, strict=True):
            if points := [over_seeds(scores[metric][name]) for name in values.values()]:
                panel.errorbar([str(value) for value in values], *zip(*points, strict=True), marker="o", capsize=3)
        column[-1].set_xlabel(f"{config} {field}")
    for panel, metric in zip(grid[:, 0], metrics, strict=True):
        panel.set_ylabel(metric)
    return figure
