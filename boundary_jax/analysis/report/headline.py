"""The headline gives each run's latest held-out scores, with intervals and paired differences from the first run."""

from collections.abc import Iterator, Mapping, Sequence
from math import nan
from typing import NamedTuple

from boundary_jax.analysis.report.glossary import METRICS, SPLITS
from boundary_jax.analysis.runs import Run, validations
from boundary_jax.data.jsonl import read_records
from boundary_jax.errors import InputError
from boundary_jax.evaluation.results import Estimate, Row, differences, estimates


class HeldOut(NamedTuple):
    """This tuple holds a run's latest evaluation on one set of held-out questions."""

    run: Run
    step: int
    rows: list[Row]  # A validation whose rollouts were deleted has none.


class Line(NamedTuple):
    name: str
    step: int | None
    questions: int | None
    scores: list[Estimate]  # They are in the order of `METRICS`, and absent if the two runs had other questions.
    baseline: str = ""  # A line of differences names the run that it subtracts.


def held_out_sets(runs: Sequence[Run]) -> dict[str, list[HeldOut]]:
    """The result holds the runs' evaluations by the title of their set: validation, and then each test input."""
    sets: dict[str, list[HeldOut]] = {}
    for run in runs:
        for step in validations(run.metrics).index[-1:]:
            sets.setdefault("Validation", []).append(HeldOut(run, step, _read(run, "validation", step)))
    for run in runs:
        for step in sorted(run.rollout_files("test"))[-1:]:
            rows = _read(run, "test", step)
            for name in dict.fromkeys(row["input"] for row in rows):
                own = [row for row in rows if row["input"] == name]
                sets.setdefault("Test" if name == "test" else f"Test on {name}", []).append(HeldOut(run, step, own))
    return sets


def score_lines(passes: Sequence[HeldOut]) -> Iterator[Line]:
    """Each run gets a line, and then each later run gets one for its difference from the first."""
    for run, step, rows in passes:
        if rows:
            yield Line(run.name, step, len(rows), _in_order(estimates(rows)))
        else:
            logged = validations(run.metrics).loc[step]
            yield Line(run.name, step, None, [Estimate(logged.get(name, nan), nan, nan) for name in METRICS])
    first, *others = passes
    for other in others:
        if other.rows and first.rows:
            try:
                scores = _in_order(differences(other.rows, first.rows))
            except InputError:
                scores = []
            yield Line(other.run.name, None, len(other.rows), scores, first.run.name)


def _in_order(scores: Mapping[str, Estimate]) -> list[Estimate]:
    return [scores[name] for name in METRICS]


def _read(run: Run, split: str, step: int) -> list[Row]:
    """The rows get the keys that only `eval` writes, so that its estimators take them."""
    path = run.rollout_files(SPLITS[split]).get(step)
    return [{"input": split, "searches": [], **row} for _, row in read_records(path)] if path else []
