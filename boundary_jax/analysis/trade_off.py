"""These functions show what a calibration certifies: the error, the share answered and the searches."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from boundary_jax.analysis.tables import Cell, Table
from boundary_jax.evaluation.calibration import Calibration, Cost

_ERRORS = (0.02, 0.05, 0.1, 0.2)


def _costs(calibration: Calibration) -> dict[Cost, str]:
    return {p.search_cost: "unset" if p.search_cost is None else f"{p.search_cost:g}" for p in calibration.points}


def table(calibration: Calibration, max_error: float | None = None) -> Table:
    rows: list[list[Cell]] = []
    for error in sorted({*_ERRORS, max_error or _ERRORS[0]}):
        for cost, name in _costs(calibration).items():
            if point := calibration.best_point(error, cost):
                answered, wrong = point.answered / calibration.certified_on, point.wrong / point.answered
                rows.append([error, name, f"{answered:.1%}", f"{wrong:.1%}", f"{point.searches:.2f}", ""])
            else:
                needed = calibration.questions_needed(error, cost)
                why = f"needs about {needed:,} questions" if needed else "out of this agent's reach"
                rows.append([error, name, "", "", "", f"not certified: {why}"])
    return Table(["max_error", "search_cost", "answered", "wrong", "searches", ""], rows)


def figure(calibration: Calibration) -> Figure:
    """Each step of a curve is the setting that `max_error` chooses from there on."""
    drawing = Figure(figsize=(9, 3.4), layout="constrained")
    answered, searches = drawing.subplots(1, 2, sharex=True)
    for cost, name in _costs(calibration).items():
        bounds = sorted({1.0, *(point.bound for point in calibration.points if point.search_cost == cost)})
        best = [point for bound in bounds if (point := calibration.best_point(bound, cost))]
        answered.step(bounds, [point.answered / calibration.certified_on for point in best], where="post", label=name)
        searches.step(bounds, [point.searches for point in best], where="post")
    widest = max(point.bound for point in calibration.points if point.threshold == 0)
    for panel, title in ((answered, "Questions answered"), (searches, "Searches a question")):
        panel.set(title=title, xlabel="max_error", xlim=(0, min(1, 1.1 * widest)), ylim=(0, None))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    answered.yaxis.set_major_formatter(PercentFormatter(1))
    drawing.legend(title="search_cost", loc="outside right center", frameon=False)
    return drawing
