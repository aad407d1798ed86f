"""A test set's rollouts as rows that hold all that any metric needs, sampled so that an interruption loses little."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from boundary_jax.errors import InputError
from boundary_jax.evaluation.records import rollout_records
from boundary_jax.rewards.method import Method, Signal
from boundary_jax.rollout.agent import Agent
from boundary_jax.engines.engine import GREEDY, Sampling
from boundary_jax.rollout.episode import Task
from boundary_jax.trajectory import Group, Question

Row = dict[str, Any]

_ENGINE_FILLS = 8  # Questions between two saves, in units of the engine's concurrency.


def saved_rows(progress: Path) -> list[Row]:
    lines = progress.read_bytes().split(b"\n")[:-1] if progress.exists() else []
    return [row for line in lines for row in json.loads(line)]


@dataclasses.dataclass(frozen=True)
class Examiner:
    agent: Agent
    method: Method
    sampling: Sampling
    seed: int
    over_search: bool  # Also ask each question, and each query, with no search allowed.

    def transcripts(self, inputs: Mapping[str, Sequence[Question]], progress: Path) -> list[Row]:
        """One row for each question. `progress` gets a line for each finished batch, and is where this resumes."""
        rows = saved_rows(progress)
        numbered = [(name, *pair) for name, questions in inputs.items() for pair in enumerate(questions)]
        size = _ENGINE_FILLS * self.agent.engine.concurrency
        bar = tqdm(total=len(numbered), initial=len(rows), desc="evaluate", unit="question", disable=None)
        with progress.open("ab") as file, bar:
            file.truncate(progress.read_bytes().rfind(b"\n") + 1)  # A killed process may have left part of a line.
            for first in range(len(rows), len(numbered), size):
                batch = self._batch(numbered[first : first + size], bar)
                file.write(f"{json.dumps(batch)}\n".encode())
                file.flush()
                rows += batch
        return rows

    def _batch(self, numbered: Sequence[tuple[str, int, Question]], bar: tqdm) -> list[Row]:
        tasks = [Task(question, True, (self.seed, 0, index, 0)) for _, index, question in numbered]
        trajectories, rows = self.agent.run(tasks, self.sampling, lambda _: bar.update()), []
        for (name, index, question), trajectory in zip(numbered, trajectories, strict=True):
            group = Group(index, question, True, (trajectory,))
            (record,) = rollout_records([group], [Signal(self.method.scores(group), reinforce=False)])
            searches = [dataclasses.asdict(search) for search in trajectory.searches]
            about = {"input": name, "benchmark": question.source, "supporting_titles": question.supporting_titles}
            rows.append({**about, **record, "searches": searches})
        if self.over_search:
            searches = [search for row in rows for search in row["searches"]]
            own = self._own_answers([*(row["question"] for row in rows), *(search["query"] for search in searches)])
            for holder in (*rows, *searches):
                holder["own_answer"] = own.get(holder.get("query") or holder["question"])
        return rows

    def _own_answers(self, texts: Sequence[str]) -> dict[str, str | None]:
        """Greedy, and from memory. A query too long to be a prompt has none."""
        questions = [Question(text[:40], text, ()) for text in dict.fromkeys(texts)]
        tasks = [Task(question, False, (self.seed,)) for question in questions if self._fits(question)]
        outcomes = [trajectory.outcome for trajectory in self.agent.run(tasks, GREEDY)]
        return {t.question.text: None if o.abstained else o.answer for t, o in zip(tasks, outcomes, strict=True)}

    def _fits(self, question: Question) -> bool:
        try:
            return bool(self.agent.env.prompt(question, search_enabled=False))
        except InputError:
            return False
