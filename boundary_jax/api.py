"""This module is the Python interface, `boundary_jax.load` and `boundary_jax.train`. docs/python.md shows its use."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from boundary_jax.config import load_config, with_overrides
from boundary_jax.engines.engine import GREEDY, Sampling
from boundary_jax.errors import InputError
from boundary_jax.retrieval.client import RetriedTool
from boundary_jax.retrieval.retriever import CachedRetriever, Retriever
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Task
from boundary_jax.runs import train as training
from boundary_jax.runs.folder import RunFolder, run_with_weights
from boundary_jax.runs.policy import load_agent
from boundary_jax.runs.settings import for_reading, resolve
from boundary_jax.trajectory import SEARCH, Passage, Question, Search, Trajectory


@dataclass(frozen=True)
class Answer:
    question: str
    text: str | None  # It is None if the agent abstained, or ended with no answer.
    abstained: bool
    searches: Sequence[Search]
    trajectory: Trajectory = field(repr=False)

    @property
    def confidence(self) -> float | None:
        """Returns the critic's probability that the last draft is right. Only a `counterfactual` agent has one."""
        return self.trajectory.confidence

    @property
    def passages(self) -> list[Passage]:
        """Returns every passage that the agent read, without repeats."""
        return list(dict.fromkeys(passage for search in self.searches for passage in search.passages))


@dataclass(frozen=True)
class SearchAgent:
    """A trained agent answers questions. Threads may share it, and their calls run one after another."""

    agent: Agent = field(repr=False)
    step: int
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False, compare=False)

    def ask(self, question: str) -> Answer:
        return self.ask_all([question])[0]

    def ask_all(self, questions: Sequence[str], sampling: Sampling = GREEDY, seed: int = 0) -> list[Answer]:
        """Answers the questions as one batch."""
        if isinstance(questions, str) or not all(isinstance(text, str) and text.strip() for text in questions):
            raise InputError("ask_all takes a list of questions, and none may be empty")
        asked = [Question(str(number), text.strip(), ()) for number, text in enumerate(questions, start=1)]
        with self._lock:
            self.agent.env.check(asked)
            rollouts = self.agent.run([Task(question, SEARCH, (seed, n)) for n, question in enumerate(asked)], sampling)
        answers = []
        for question, rollout in zip(asked, rollouts, strict=True):
            outcome = rollout.outcome
            text = None if outcome.abstained or outcome.answer is None else outcome.answer.strip()
            answers.append(Answer(question.text, text, outcome.abstained, rollout.searches, rollout))
        return answers


def load(
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: int | None = None,
    retriever: Retriever | None = None,
) -> SearchAgent:
    """Loads the agent of a run's folder or an export. `overrides` are config fields, as in {"retrieval.index": ...}."""
    run = run_with_weights(path)
    if not (run or (Path(path).expanduser() / "agent.json").is_file()):
        raise InputError(f"{path} is neither a run's folder with weights nor an export")
    if step is not None and not run:
        raise InputError("an export holds one step; `step` is for a run's folder")
    config = for_reading(run.config(), overrides or {}) if run else load_config(str(path))
    settings = resolve(with_overrides(config, overrides or {}), run)
    tool = None if retriever is None else CachedRetriever(RetriedTool(retriever))
    return SearchAgent(*load_agent(settings, run, step, retriever=tool))


def train(config: ConfigDict | str, workdir: str | Path, overrides: Mapping[str, Any] | None = None) -> RunFolder:
    """Trains, or resumes, and writes the run's report. `config` may be a name, as in "bapo:world"."""
    config = with_overrides(load_config(config) if isinstance(config, str) else config, overrides or {})
    from boundary_jax.analysis.report import check_report, write_report

    check_report(RunFolder(workdir).report)
    run = training.train(config, workdir)
    if jax.process_index() == 0:
        write_report([run.path], run.report)
    return run
