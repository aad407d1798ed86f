"""This trains the agents that boundary.py and drafted.py test."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import boundary_jax
from boundary_jax.data.jsonl import write_records
from boundary_jax.data.questions import question_record
from boundary_jax.trajectory import Question

FEW = 16  # A run's validations, which no benchmark reads, are cut to this many questions to save time.


def train_once(
    config: str, run: Path, train: Sequence[Question], validation: Sequence[Question], fields: Mapping[str, Any]
) -> None:
    """Trains or resumes, unless the run has finished. The two question files are written beside its folder."""
    if (run / "report.html").exists():
        return
    files = {"data.train": Path(f"{run}-train.jsonl"), "data.eval": Path(f"{run}-few.jsonl")}
    for path, questions in zip(files.values(), (train, validation[:FEW]), strict=True):
        write_records(path, map(question_record, questions))
    boundary_jax.train(config, run, {**files, **fields})
