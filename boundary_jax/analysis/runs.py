"""A run folder as DataFrames."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.json

from boundary_jax.analysis.names import short_names
from boundary_jax.data.jsonl import read_records
from boundary_jax.errors import InputError
from boundary_jax.rewards.answers import exact_match
from boundary_jax.runs.folder import RunFolder

_SUMMARY = pa.schema(
    {
        "question_id": pa.string(),
        "question_index": pa.int64(),
        "question": pa.string(),
        "golden_answers": pa.list_(pa.string()),
        "prediction": pa.string(),
        "label": pa.string(),
        "tool_calls": pa.int64(),
        **dict.fromkeys(("search_enabled", "frozen", "abstained"), pa.bool_()),
    }
)
_BLOCK_BYTES = 1 << 26  # It must hold a whole row.


def is_right(prediction: str | None, abstained: bool, golds: Sequence[str]) -> bool:
    """By exact match. A question with no golds is unanswerable, and only abstaining is right."""
    return not abstained and exact_match(prediction, golds) == 1 if len(golds) else abstained


class Run:
    """What the folder holds when each table is first read. It may still be training."""

    def __init__(self, path: str | Path, name: str | None = None) -> None:
        self.folder = RunFolder(path)
        self.config = self.folder.config()
        self.name = name or self.folder.path.name

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each step."""
        if not (rows := self.folder.metrics()):
            raise InputError(f"{self.folder.path} has logged no step yet")
        return pd.DataFrame(rows).set_index("step").astype(float)

    @property
    def switch_step(self) -> int | None:
        """The first step of stage 2."""
        return min(self.metrics.index[self.metrics.stage == 2], default=None)

    def rollouts(self, step: int | None = None, kind: str = "train") -> pd.DataFrame:
        """One step's saved rollouts, by default the latest, each with `right`. `kind` may also be "eval"."""
        steps = self.folder.rollout_steps(kind)
        if not steps or step not in (None, *steps):
            raise InputError(f"{self.folder.path} has no {kind} rollouts{f' of step {step}' * (step is not None)}")
        rows = [row for _, row in read_records(self.folder.rollouts(kind, steps[-1] if step is None else step))]
        return pd.DataFrame(rows).assign(
            right=[is_right(r["prediction"], r["abstained"], r["golden_answers"]) for r in rows]
        )

    @cached_property
    def visits(self) -> pd.DataFrame:
        """A row for each time that training met a question. The counts are of its rollouts with search.

        A method that gives no label has `solved` or `unsolved`, as BAPO's bonus implies.
        """
        steps = [step for step in self.folder.rollout_steps("train") if step <= self.metrics.index.max()]
        columns = ["step", "question_index", "question_id", "question", "label", "rollouts", "right", "abstained"]
        rows = [row for step in steps for row in self._visits_of(step)]
        return pd.DataFrame(rows, columns=[*columns, "tool_calls", "right_without_search"])

    def _visits_of(self, step: int) -> list[tuple]:
        # Arrow skips the long texts many times faster than Python would parse them.
        parse = pyarrow.json.ParseOptions(_SUMMARY, unexpected_field_behavior="ignore")
        read = pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES)
        rows = pyarrow.json.read_json(self.folder.rollouts("train", step), read, parse).to_pylist()
        rows = [row for row in rows if not row["frozen"]] or rows
        visits = []
        for index, members in itertools.groupby(
            sorted(rows, key=lambda r: r["question_index"]), lambda r: r["question_index"]
        ):
            group = list(members)
            searched = [row for row in group if row["search_enabled"]]
            right = [
                r["search_enabled"] for r in group if is_right(r["prediction"], r["abstained"], r["golden_answers"])
            ]
            label = group[0]["label"] or ("solved" if any(right) else "unsolved")
            counts = len(searched), sum(right), sum(row["abstained"] for row in searched)
            calls = sum(row["tool_calls"] for row in searched) / max(1, len(searched))
            visits.append(
                (step, index, group[0]["question_id"], group[0]["question"], label, *counts, calls, right.count(False))
            )
        return visits

    def label_shares(self) -> pd.DataFrame:
        """A row for each step, and a column for each label."""
        return pd.crosstab(self.visits.step, self.visits.label, normalize="index")

    def label_moves(self) -> pd.DataFrame:
        """How often a question went from the row's label to the column's, between one visit and its next."""
        before = self.visits.groupby(["question_id", "question"]).label.shift().dropna()
        labels = sorted(self.visits.label.unique())
        moves = pd.crosstab(before.rename("from"), self.visits.label[before.index].rename("to"))
        return moves.reindex(index=labels, columns=labels, fill_value=0)


def open_runs(paths: Sequence[str | Path]) -> list[Run]:
    """Named by the parts in which their paths differ."""
    return [Run(path, name) for path, name in zip(paths, short_names(paths), strict=True)]


def validations(metrics: pd.DataFrame) -> pd.DataFrame:
    """The validation scores, at the steps that have them."""
    return metrics.filter(like="eval/").dropna(how="all").rename(columns=lambda name: name.removeprefix("eval/"))


def final_scores(runs: Sequence[Run]) -> pd.DataFrame:
    """Each run's latest validation."""
    rows = {}
    for run in runs:
        validated = validations(run.metrics)
        rows[run.name] = {"step": validated.index[-1], **validated.iloc[-1]}
    return pd.DataFrame.from_dict(rows, orient="index")
