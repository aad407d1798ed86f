"""Validation, sweeps and `eval` all run an agent on questions through this one evaluator."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from boundary_jax.engines.engine import GREEDY, Sampling
from boundary_jax.errors import InputError
from boundary_jax.evaluation.records import rollout_records
from boundary_jax.rewards.method import Method, Signal, score_groups
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Task
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Group, Question

Row = dict[str, Any]
Evaluation = tuple[list[Group], list[Signal]]  # A signal holds the method's correctness, with no bonus or penalty.

_ENGINE_FILLS = 8  # Between two saves, the engine's concurrency is filled this many times.


def saved_rows(progress: Path) -> list[Row]:
    lines = progress.read_bytes().split(b"\n")[:-1] if progress.exists() else []
    return [row for line in lines for row in json.loads(line)]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    agent: Agent
    method: Method
    seed: int
    sampling: Sampling = GREEDY

    def evaluate(self, questions: Sequence[Question]) -> Evaluation:
        """Returns one rollout for each question, with its reward."""
        with tqdm(total=len(questions), desc="evaluate", unit="question", leave=False, disable=None) as bar:
            return self._sample(list(enumerate(questions)), bar)

    def transcripts(self, inputs: Mapping[str, Sequence[Question]], progress: Path, over_search: bool) -> list[Row]:
        """Returns a row for each question, with all that any metric needs. It saves to `progress`, and resumes there.

        With `over_search`, each question and each query is also asked with no search allowed.
        """
        rows = saved_rows(progress)
        names = [name for name, questions in inputs.items() for _ in questions]
        numbered = [pair for questions in inputs.values() for pair in enumerate(questions)]
        size = _ENGINE_FILLS * self.agent.engine.concurrency
        bar = tqdm(total=len(numbered), initial=len(rows), desc="evaluate", unit="question", disable=None)
        with progress.open("ab") as file, bar:
            file.truncate(progress.read_bytes().rfind(b"\n") + 1)  # A killed process may have left part of a line.
            for first in range(len(rows), len(numbered), size):
                batch = _rows(names[first : first + size], self._sample(numbered[first : first + size], bar))
                if over_search:
                    self._add_own_answers(batch)
                file.write(f"{json.dumps(batch)}\n".encode())
                file.flush()
                rows += batch
        return rows

    def _sample(self, numbered: Sequence[tuple[int, Question]], bar: tqdm) -> Evaluation:
        # Training's seeds hold the step, from 1, where these hold 0, so the two never collide.
        tasks = [Task(question, SEARCH, (self.seed, 0, index, 0)) for index, question in numbered]
        rollouts = self.agent.run(tasks, self.sampling, lambda _: bar.update())
        groups = [Group(*pair, SEARCH, (rollout,)) for pair, rollout in zip(numbered, rollouts, strict=True)]
        groups = score_groups(self.method, groups)
        return groups, [Signal(self.method.scores(group), reinforce=False) for group in groups]

    def _add_own_answers(self, rows: Sequence[Row]) -> None:
        """Adds the greedy no-search answer to each question and query. A query too long for a prompt gets None."""
        holders = [*rows, *(search for row in rows for search in row["searches"])]
        texts = [holder.get("query") or holder["question"] for holder in holders]
        questions = [Question(text[:40], text, ()) for text in dict.fromkeys(texts)]
        tasks = [Task(question, NO_SEARCH, (self.seed,)) for question in questions if self._fits(question)]
        outcomes = [trajectory.outcome for trajectory in self.agent.run(tasks, GREEDY)]
        own = {t.question.text: None if o.abstained else o.answer for t, o in zip(tasks, outcomes, strict=True)}
        for holder, text in zip(holders, texts, strict=True):
            holder["own_answer"] = own.get(text)

    def _fits(self, question: Question) -> bool:
        try:
            return bool(self.agent.env.prompt(question, NO_SEARCH))
        except InputError:
            return False


def _rows(names: Sequence[str], evaluation: Evaluation) -> list[Row]:
    rows = []
    for name, group, record in zip(names, evaluation[0], rollout_records(*evaluation), strict=True):
        about = {"input": name, **{key: record[key] for key in ("benchmark", "supporting_titles")}}
        rows.append({**about, **record, "searches": list(map(dataclasses.asdict, group.trajectories[0].searches))})
    return rows
