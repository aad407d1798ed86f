"""These functions draw a sweep's plots."""

from collections.abc import Iterable

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from boundary_jax.analysis.comparison import Runs
from boundary_jax.analysis.intervals import over_seeds
from boundary_jax.config import leaves

_HEADLINE = ("grpo", "grpo_idk", "bapo", "saas", "akbe")
_CURVES = {"em": "accuracy", "tool_calls": "searches", "idk_rate": "abstains"}
_SMOOTHING, _MOST_CURVES = 5, 12


def colours(names: Iterable[str]) -> dict[str, tuple]:
    """Each config has one colour in all the figures. The first ten are the easiest to tell apart."""
    light = colormaps["tab20"](range(1, 20, 2))
    palette = [*colormaps["tab10"](range(10)), *light, *colormaps["tab20b"](range(20)), *colormaps["tab20c"](range(20))]
    return {name: tuple(palette[number % len(palette)]) for number, name in enumerate(dict.fromkeys(names))}


def _plain(name: str) -> str:
    return name.replace("$", r"\$")  # Matplotlib would read it as mathematics.


def training_curves(runs: Runs) -> Figure:
    """The curves are of the sampled training batches. A large sweep shows the papers' methods and GRPO."""
    names = list(dict.fromkeys(name for name, _ in runs))
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(_CURVES))
    shown, colour = [name for name in names if name in _HEADLINE], colours(names)
    for name in shown if len(names) > _MOST_CURVES and shown else names:
        tables = [pd.DataFrame(run.metrics()).set_index("step") for (n, _), run in runs.items() if n == name]
        for panel, metric in zip(panels, _CURVES, strict=True):
            seeds = pd.concat([table.get(metric, pd.Series()) for table in tables], axis=1).astype(float).dropna()
            if len(seeds):
                smooth = seeds.rolling(_SMOOTHING, center=True, min_periods=1).mean()
                panel.plot(smooth.mean(axis=1), label=_plain(name), color=colour[name])
                low, high = smooth.min(axis=1), smooth.max(axis=1)
                panel.fill_between(smooth.index, low, high, alpha=0.15, linewidth=0, color=colour[name])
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
        means = scores[metric].groupby("config").mean()[names]
        panel.barh(range(len(names)), means, tick_label=list(map(_plain, names)), color=list(colours(names).values()))
        panel.plot(scores[metric].to_numpy(), [names.index(name) for name, _ in scores.index], "k.", markersize=4)
        panel.set(title=metric, ylim=(len(names) - 0.4, -0.6))
        panel.tick_params(labelsize=8)
    return figure


def families(runs: Runs) -> list[tuple[str, dict[float, str]]]:
    """A family is the configs that differ in one number alone. Each comes as that field, and its names by value."""
    found: dict[tuple[str, str], dict[float, str]] = {}
    for name, run in {name: run for (name, _), run in runs.items()}.items():
        fields = dict(leaves(run.config()))
        for path, value in fields.items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                found.setdefault((path, repr(fields | {path: None})), {})[value] = name
    return [(path, dict(sorted(members.items()))) for (path, _), members in found.items() if len(members) > 1]


def sensitivity(runs: Runs, scores: pd.DataFrame) -> Figure | None:
    """The figure shows the test scores against each parameter that the sweep varies, if there is any."""
    if not (varied := families(runs)):
        return None
    metrics, colour = ("accuracy", "reliability", "searches"), colours(name for name, _ in runs)
    figure = Figure(figsize=(1 + 2.6 * len(varied), 6), layout="constrained")
    grid = figure.subplots(len(metrics), len(varied), sharex="col", sharey="row", squeeze=False)
    for column, (field, names) in zip(grid.T, varied, strict=True):
        values = [f"{value:g}" for value in names]
        for panel, metric in zip(column, metrics, strict=True):
            points = [over_seeds(scores[metric][name]) for name in names.values()]
            panel.plot(values, [point.mean for point in points], color="0.7")
            for value, point, name in zip(values, points, names.values(), strict=True):
                panel.errorbar([value], *point, marker="o", capsize=3, color=colour[name])
        column[0].set_title(_plain(min(names.values(), key=len).split()[0]))
        column[-1].set_xlabel(field)
    for panel, metric in zip(grid[:, 0], metrics, strict=True):
        panel.set_ylabel(metric)
    return figure
