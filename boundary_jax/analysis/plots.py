"""Each function here returns a Matplotlib figure of runs, and needs no display."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from boundary_jax.analysis.curves import DYNAMICS, reward_terms, right_histograms, smooth, step_seconds
from boundary_jax.analysis.runs import Run, final_scores

_WIDTHS, _HEIGHT = {1: 6.2, 2: 6.2, 3: 11.5}, 2.5  # These are inches, and the width depends on the columns.
_SWITCH = "stage 2 starts"


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns, rows = min(count, 3), -(-count // 3)
    figure = Figure(figsize=(_WIDTHS[columns], _HEIGHT * rows + 0.4), layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return figure, panels


def _plain(text: str) -> str:
    """Matplotlib would read dollars as mathematics, and leave out a label that starts with an underscore."""
    return f" {text}".replace("$", r"\$")


def _label(panel: Axes, title: str, x: str = "step", y: str = "") -> None:
    panel.set_title(title, fontsize=10, loc="left")
    panel.set_xlabel(x, fontsize=8)
    panel.set_ylabel(y, fontsize=8)
    if x == "step":
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _legend(figure: Figure, panels: Sequence[Axes]) -> None:
    entries = {label: handle for p in panels for handle, label in zip(*p.get_legend_handles_labels(), strict=True)}
    if entries:
        labels = sorted(entries, key=_SWITCH.__eq__)
        handles = [entries[label] for label in labels]
        figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False, fontsize=8, columnspacing=1)


def _mark_switch(panel: Axes, run: Run, colour: str = "0.3") -> None:
    if run.switch_step is not None:
        panel.axvline(run.switch_step - 0.5, color=colour, linestyle=":", linewidth=1.2)
        panel.plot([], [], ":", color="0.3", label=_SWITCH)


def dynamics(runs: Sequence[Run], metrics: Mapping[str, str] = DYNAMICS) -> Figure:
    """Lines are the sampled training batches, smoothed, and dots are greedy validations. `metrics` maps to titles."""
    figure, panels = _panels(len(metrics))
    for number, run in enumerate(runs):
        for panel, metric in zip(panels, metrics, strict=True):
            sampled, greedy = (run.metrics.get(name, pd.Series()).dropna() for name in (metric, f"eval/{metric}"))
            panel.plot(smooth(sampled, run.switch_step), color=f"C{number}", linewidth=1.4, label=_plain(run.name))
            panel.plot(greedy, "o", color=f"C{number}", markersize=3.5 if len(greedy) < 40 else 1.5, mfc="white")
            _mark_switch(panel, run, f"C{number}" if len(runs) > 1 else "0.3")
    for panel, title in zip(panels, metrics.values(), strict=True):
        _label(panel, title)
    _legend(figure, panels)
    return figure


def reward_parts(run: Run) -> Figure:
    """The figure shows the mean reward, and the parts that it is the sum of."""
    terms, (figure, panels) = reward_terms(run), _panels(2)
    parts = terms.iloc[:, 2:]
    panels[0].plot(smooth(terms.iloc[:, 0], run.switch_step), color="k", label="reward")
    panels[0].plot(smooth(terms.iloc[:, 1], run.switch_step), color="C0", linewidth=1, label="correctness")
    for number, (name, values) in enumerate(parts.items(), start=1):
        panels[1].plot(smooth(values, run.switch_step), color=f"C{number}", label=_plain(name))
    for panel, title in zip(panels, ("Reward", "Bonuses and penalties" + ": none" * parts.empty), strict=True):
        _mark_switch(panel, run)
        _label(panel, title)
    _legend(figure, panels)
    return figure


def boundary(run: Run) -> Figure:
    """The figure shows the labels over time, and how questions move between them."""
    figure, (over_time, moving) = _panels(2)
    shares, moves = run.label_shares().apply(smooth, args=(run.switch_step,)), run.label_moves()
    if len(shares):
        over_time.stackplot(shares.index, shares.T, labels=list(map(_plain, shares)), alpha=0.8)
    over_time.margins(0)
    _mark_switch(over_time, run, "k")
    _label(over_time, "Share of questions by label")
    if not moves.to_numpy().any():
        moving.axis("off")
        moving.text(0.5, 0.5, "No question has been\nvisited twice yet.", ha="center", color="0.4")
    else:
        rates = moves.div(moves.sum(axis=1).clip(lower=1), axis=0).to_numpy()
        moving.imshow(rates, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), count in np.ndenumerate(moves.to_numpy()):
            colour = "white" if rates[row, column] > 0.6 else "black"
            moving.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=8)
        names = [_plain(name.replace("_", "\n")) for name in moves.index]
        moving.set_xticks(range(len(names)), names, fontsize=7)
        moving.set_yticks(range(len(names)), names, fontsize=7)
        _label(moving, "Moves between visits", "at the next visit", "at one visit")
    _legend(figure, [over_time])
    return figure


def correct_histogram(run: Run) -> Figure:
    """The figure shows questions by how many of their rollouts were right, in the run's first and last quarter."""
    histograms = right_histograms(run)
    figure, panels = _panels(max(1, len(histograms)))
    for panel, (title, shares) in zip(panels, histograms.items(), strict=False):
        places = np.arange(len(shares))
        for offset, (name, heights) in zip((-0.2, 0.2), shares.items(), strict=False):
            panel.bar(places + offset, heights, 0.4, label=name)
        panel.set_xticks(places, shares.index, rotation=45)
        _label(panel, title, "right rollouts in a group", "share of questions")
    _legend(figure, panels)
    return figure


def trade_off(runs: Sequence[Run]) -> Figure:
    """Each run's validations form a path that ends in a large dot. Up and to the left is better."""
    figure, panels = _panels(2)
    last = final_scores(runs)
    for panel, (metric, title) in zip(panels, {"em": "Accuracy", "reliability": "Reliability"}.items(), strict=True):
        for number, run in enumerate(runs):
            path = run.metrics[["eval/tool_calls", f"eval/{metric}"]].dropna()
            path = path.iloc[np.unique(np.linspace(0, len(path) - 1, 12).round().astype(int))]
            panel.plot(*path.to_numpy().T, ".-", color=f"C{number}", alpha=0.35, linewidth=1)
            panel.plot(*last.loc[run.name, ["tool_calls", metric]], "o", color=f"C{number}", label=_plain(run.name))
        _label(panel, f"{title} against searches", "searches per question")
    _legend(figure, panels)
    return figure


def step_time(runs: Sequence[Run]) -> Figure:
    """The figure shows each run's mean seconds a step, by phase."""
    seconds, (figure, (panel,)) = step_seconds(runs), _panels(1)
    figure.set_figheight(1.3 + 0.3 * len(runs))
    for phase, ends in seconds.cumsum(axis=1).items():
        panel.barh(
            list(map(_plain, seconds.index)), seconds[phase], left=ends - seconds[phase], label=phase, height=0.6
        )
    panel.invert_yaxis()
    _label(panel, "Where a step's time goes", "seconds per step")
    _legend(figure, [panel])
    return figure
