"""The rollouts of `frozen.model` are sampled once before training, and kept in the run folder."""

import dataclasses
import json
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from boundary_jax.engines.engine import Sampling
from boundary_jax.errors import InputError
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Task
from boundary_jax.trajectory import Author, Ending, Group, Outcome, Question, Span, Trajectory, variant_name


class FrozenGroups:
    """The groups stay on disk, since an epoch of long rollouts would not fit in memory."""

    def __init__(self, path: Path, questions: Sequence[Question], sizes: Mapping[str, int]) -> None:
        self._numbers = {question: number for number, question in enumerate(questions)}
        self._sizes = {variant_name(variant): size for variant, size in sizes.items()}
        self._store = sqlite3.connect(path, check_same_thread=False)  # With overlap, a second thread reads it.
        self._store.execute(
            "CREATE TABLE IF NOT EXISTS groups (question INTEGER PRIMARY KEY, model TEXT, rollouts TEXT)"
        )

    def missing(self, batches: Sequence[Sequence[Question]]) -> list[list[Question]]:
        """Returns each batch's questions that are neither stored nor in an earlier batch."""
        seen, parts = {number for (number,) in self._store.execute("SELECT question FROM groups")}, []
        for batch in batches:
            parts.append([question for question in dict.fromkeys(batch) if self._numbers[question] not in seen])
            seen.update(self._numbers[question] for question in batch)
        return list(filter(None, parts))

    def sample(
        self, agent: Agent, model: str, batches: Sequence[Sequence[Question]], sampling: Sampling, seed: int
    ) -> None:
        """`model` identifies the agent's weights. Each batch is stored whole, so an interruption loses one at most."""
        if self._store.execute("SELECT 1 FROM groups WHERE model != ?", (model,)).fetchone():
            raise InputError("the weights of frozen.model have changed since this run first sampled from them")
        prompts = [variant for variant, size in self._sizes.items() for _ in range(size)]
        for batch in tqdm(batches, desc="frozen rollouts", unit="batch"):
            # These seeds are one number longer than those of validation, which also stand at step 0.
            tasks = [
                Task(question, variant, (seed, 0, self._numbers[question], n, 1))
                for question in batch
                for n, variant in enumerate(prompts)
            ]
            sampled = iter(agent.run(tasks, sampling))
            rows = [(self._numbers[q], model, json.dumps([_to_row(next(sampled)) for _ in prompts])) for q in batch]
            with self._store:
                self._store.executemany("INSERT INTO groups VALUES (?, ?, ?)", rows)

    def groups(self, index: int, question: Question) -> list[Group]:
        query = "SELECT rollouts FROM groups WHERE question = ?"
        rows = iter(json.loads(self._store.execute(query, (self._numbers[question],)).fetchone()[0]))
        return [
            Group(index, question, variant, tuple(_from_row(next(rows)) for _ in range(size)), frozen=True)
            for variant, size in self._sizes.items()
        ]

    def close(self) -> None:
        self._store.close()


def _to_row(trajectory: Trajectory) -> dict:
    spans = [(span.author, span.text, span.tokens) for span in trajectory.spans]
    return vars(trajectory) | {"outcome": dataclasses.asdict(trajectory.outcome), "spans": spans}


def _from_row(row: dict) -> Trajectory:
    parts: dict = {
        "outcome": Outcome(**row["outcome"]),
        "spans": tuple(Span(Author(author), text, tuple(tokens)) for author, text, tokens in row["spans"]),
        "prompt": tuple(row["prompt"]),
        "ending": Ending(row["ending"]),
        "decisions": (),
        "asides": (),
    }
    return Trajectory(**row | parts)
