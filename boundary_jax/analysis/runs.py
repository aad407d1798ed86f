"""A `Run` presents a run folder as DataFrames."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from boundary_jax.analysis.names import short_names
from boundary_jax.analysis.summaries import is_right, read_summaries
from boundary_jax.data.jsonl import read_records
from boundary_jax.errors import InputError
from boundary_jax.evaluation.results import read_result, transcripts_of
from boundary_jax.runs.folder import RunFolder


class Run:
    """Each table shows what the folder held when it was first read, so the run may still be training."""

    def __init__(self, path: str | Path, name: str | None = None) -> None:
        self.folder = RunFolder(path)
        self.config = self.folder.config()
        self.name = name or self.folder.path.name
        if re.fullmatch(r"seed\d+", self.name):  # A sweep names the parent folder after the config.
            self.name = f"{self.folder.path.parent.name}/{self.name}"
        self.evaluation: dict[int, Path] = {}  # The rollouts of an `eval`, by step, replace the folder's own test.
        self._summaries: dict[str, pd.DataFrame] = {}

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The table has a row for each step."""
        if not (rows := self.folder.metrics()):
            raise InputError(f"{self.folder.path} has logged no step yet")
        return pd.DataFrame(rows).set_index("step").astype(float)

    @property
    def switch_step(self) -> int | None:
        """The switch step is the first step of stage 2, or None if the run has not reached it."""
        return min(self.metrics.index[self.metrics.stage == 2], default=None)

    def rollouts(self, step: int | None = None, kind: str = "train") -> pd.DataFrame:
        """The table holds a step's rollouts, by default the latest, with `right`. `kind` may be "eval" or "test"."""
        steps = self.folder.rollout_steps(kind)
        if not steps or step not in (None, *steps):
            raise InputError(f"{self.folder.path} has no {kind} rollouts{f' of step {step}' * (step is not None)}")
        rows = [row for _, row in read_records(self.folder.rollouts(kind, steps[-1] if step is None else step))]
        return pd.DataFrame(rows).assign(
            right=[is_right(r["prediction"], r["abstained"], r["golden_answers"]) for r in rows]
        )

    def rollout_files(self, kind: str) -> dict[int, Path]:
        """The result maps each finished step that has rollouts of this kind to their file."""
        if kind == "test" and self.evaluation:
            return self.evaluation
        last = self.metrics.index.max()
        return {step: self.folder.rollouts(kind, step) for step in self.folder.rollout_steps(kind) if step <= last}

    def summaries(self, kind: str) -> pd.DataFrame:
        """The table has a row for each saved rollout of this kind, without its text."""
        if kind not in self._summaries:
            self._summaries[kind] = read_summaries(self.rollout_files(kind))
        return self._summaries[kind]

    @cached_property
    def visits(self) -> pd.DataFrame:
        """The table has a row for each step's visit to a training question. `right` counts rollouts with search.

        Where a method gives no label, the label is `solved` or `unsolved`, as BAPO's bonus implies.
        """
        rows = self.summaries("train")
        rows = rows[~rows.frozen | rows.groupby("step").frozen.transform("all")]
        counts = {
            "rollouts": rows.search_enabled,
            "right": rows.search_enabled & rows.right,
            "abstained": rows.search_enabled & rows.abstained,
            "tool_calls": rows.search_enabled * rows.tool_calls,
            "rollouts_without_search": ~rows.search_enabled,
            "right_without_search": ~rows.search_enabled & rows.right,
        }
        groups = rows.assign(**counts).groupby(["step", "question_index"])
        visits = groups[["question_id", "question", "label"]].first().join(groups[list(counts)].sum()).reset_index()
        return visits.assign(
            label=visits.label.fillna((visits.right > 0).map({True: "solved", False: "unsolved"})),
            tool_calls=visits.tool_calls / visits.rollouts.clip(lower=1),
        )

    def label_shares(self) -> pd.DataFrame:
        """The table has a row for each step, and a column for each label."""
        return pd.crosstab(self.visits.step, self.visits.label, normalize="index")

    def label_moves(self) -> pd.DataFrame:
        """A cell counts how often a question went from the row's label to the column's, between two visits."""
        before = self.visits.groupby(["question_id", "question"]).label.shift().dropna()
        labels = sorted(self.visits.label.unique())
        moves = pd.crosstab(before.rename("from"), self.visits.label[before.index].rename("to"))
        return moves.reindex(index=labels, columns=labels, fill_value=0)


def open_runs(paths: Sequence[str | Path], evaluations: Sequence[str | Path] = ()) -> list[Run]:
    """Runs are named by the parts in which their paths differ. Each output of `eval` becomes the test of its run."""
    runs = [Run(path, name) for path, name in zip(paths, short_names(paths), strict=True)]
    for path in evaluations:
        summary = read_result(path).summary
        run = next((run for run in runs if summary["run"] and run.folder.path == Path(summary["run"])), None)
        if run is None:
            raise InputError(f"{path} evaluates {summary['run'] or 'a model'}, which is not one of these runs")
        if run.evaluation:
            raise InputError(f"{path} is a second evaluation of {run.name}; pass one for each run")
        run.evaluation = {summary["step"]: transcripts_of(Path(path).expanduser())}
    return runs


def validations(metrics: pd.DataFrame) -> pd.DataFrame:
    """The table holds the validation scores, at the steps that have them."""
    return metrics.filter(like="eval/").dropna(how="all").rename(columns=lambda name: name.removeprefix("eval/"))


def final_scores(runs: Sequence[Run]) -> pd.DataFrame:
    """The table holds each run's latest validation."""
    rows = {}
    for run in runs:
        validated = validations(run.metrics)
        rows[run.name] = {"step": validated.index[-1], **validated.iloc[-1]}
    return pd.DataFrame.from_dict(rows, orient="index")
