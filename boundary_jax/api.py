"""This module is the Python interface, `train`, `calibrate` and `load`. docs/python.md shows its use."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import jax
from ml_collections import ConfigDict

from boundary_jax.config import load_config, with_overrides
from boundary_jax.data.questions import read_questions
from boundary_jax.engines.engine import GREEDY, Sampling
from boundary_jax.errors import InputError
from boundary_jax.evaluation.calibration import SEARCH_COSTS, Calibration
from boundary_jax.evaluation.citations import Citation, citations
from boundary_jax.evaluation.dials import Dials, check_dials
from boundary_jax.retrieval.client import RetriedTool
from boundary_jax.retrieval.retriever import CachedRetriever, Retriever
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Player, Task
from boundary_jax.runs import calibrate as calibrating
from boundary_jax.runs.folder import RunFolder, Step, run_with_weights
from boundary_jax.runs.parent import Parent
from boundary_jax.runs.policy import load_agent
from boundary_jax.runs.settings import Settings, for_reading, resolve
from boundary_jax.trajectory import SEARCH, Passage, Question, Search, Trajectory

_SAMPLED = "a calibration holds for greedy decoding only"


@dataclass(frozen=True)
class Answer:
    question: str
    text: str | None  # It is None if the agent abstained, or ended with no answer.
    abstained: bool
    searches: Sequence[Search]
    trajectory: Trajectory = field(repr=False)

    @classmethod
    def of(cls, question: str, rollout: Trajectory) -> Answer:
        text = (rollout.outcome.answer or "").strip() if rollout.outcome.answered else None
        return cls(question, text, rollout.outcome.abstained, rollout.searches, rollout)

    @property
    def status(self) -> Literal["answered", "abstained", "no_answer"]:
        """An agent that neither answered nor abstained broke off. A failure is an exception, and never a status."""
        return "abstained" if self.abstained else "no_answer" if self.text is None else "answered"

    @property
    def confidence(self) -> float | None:
        """Returns the estimated probability that the last draft is right, even if it was withheld."""
        return self.trajectory.confidence

    @property
    def citations(self) -> list[Citation]:
        return citations(self.question, self.text, self.searches) if self.text else []

    @property
    def from_memory(self) -> bool:
        """Returns whether there is an answer that no passage which the agent read supports."""
        return self.text is not None and not self.citations

    @property
    def passages(self) -> list[Passage]:
        """Returns every passage that the agent read, without repeats."""
        return list(dict.fromkeys(passage for search in self.searches for passage in search.passages))


@dataclass(frozen=True)
class SearchAgent:
    """A trained agent answers questions. Threads may share it, and their calls run one after another."""

    agent: Agent = field(repr=False)
    step: int
    dials: Dials = field(repr=False)
    max_error: float | None = None
    search_cost: float | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False, compare=False)

    def player(self, max_error: float | None = None, search_cost: float | None = None, greedy: bool = True) -> Player:
        """Returns what plays a question. A dial that is None has the value that the agent was loaded with."""
        dials = self.dials if greedy else Dials(self.agent, None, _SAMPLED)
        max_error = self.max_error if max_error is None else max_error
        return dials.player(max_error, self.search_cost if search_cost is None else search_cost)

    def ask(self, question: str, *, max_error: float | None = None, search_cost: float | None = None) -> Answer:
        return self.ask_all([question], max_error=max_error, search_cost=search_cost)[0]

    def ask_all(
        self,
        questions: Sequence[str],
        sampling: Sampling = GREEDY,
        seed: int = 0,
        *,
        max_error: float | None = None,
        search_cost: float | None = None,
    ) -> list[Answer]:
        """Answers the questions as one batch."""
        if isinstance(questions, str) or not all(isinstance(text, str) and text.strip() for text in questions):
            raise InputError("ask_all takes a list of questions, and none may be empty")
        asked = [Question(str(number), text.strip(), ()) for number, text in enumerate(questions, start=1)]
        agent = replace(self.agent, player=self.player(max_error, search_cost, sampling == GREEDY))
        with self._lock:
            agent.env.check(asked)
            rollouts = agent.run([Task(question, SEARCH, (seed, n)) for n, question in enumerate(asked)], sampling)
        return [Answer.of(question.text, rollout) for question, rollout in zip(asked, rollouts, strict=True)]


def open_agent(
    settings: Settings,
    run: RunFolder | None,
    step: Step = None,
    retriever: Retriever | None = None,
    max_error: float | None = None,
    search_cost: float | None = None,
    calibration: str | Path | None = None,
) -> SearchAgent:
    """Opens the agent of resolved settings, and refuses dials that it cannot honour."""
    check_dials(max_error, search_cost)
    agent, step = load_agent(settings, run, step, retriever=retriever)
    opened = SearchAgent(
        agent, step, calibrating.load_dials(agent, settings, run, step, calibration), max_error, search_cost
    )
    opened.player()
    return opened


def load(
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: Step = None,
    retriever: Retriever | None = None,
    max_error: float | None = None,
    search_cost: float | None = None,
) -> SearchAgent:
    """Loads the agent of a run's folder or an export. `overrides` are config fields, as in {"retrieval.index": ...}."""
    tool = None if retriever is None else CachedRetriever(RetriedTool(retriever))
    if tool:
        overrides = {**(overrides or {}), **dict.fromkeys(("retrieval.corpus", "retrieval.index", "retrieval.url"))}
        overrides = {**overrides, "retrieval.tool": "retriever"}  # A calibration must see that it is another.
    return open_agent(*_settings_of(path, overrides, step), step, tool, max_error, search_cost)


def calibrate(
    path: str | Path,
    source: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: Step = None,
    search_costs: Sequence[float] = SEARCH_COSTS,
) -> Calibration:
    """Calibrates a run or an export on a source of labelled questions, and stores the result there."""
    settings, run = _settings_of(path, overrides, step)
    file = calibrating.calibration_file(settings, run)
    assert file
    return calibrating.calibrate(settings, run, step, read_questions(source), file, search_costs)


def _settings_of(
    path: str | Path, overrides: Mapping[str, Any] | None, step: Step
) -> tuple[Settings, RunFolder | None]:
    run = run_with_weights(path)
    if not (run or (Path(path).expanduser() / "agent.json").is_file()):
        raise InputError(f"{path} is neither a run's folder with weights nor an export")
    if step is not None and not run:
        raise InputError("an export holds one step; `step` is for a run's folder")
    config = for_reading(run.config(), overrides or {}) if run else load_config(str(path))
    return resolve(with_overrides(config, overrides or {}), run), run


def train(
    config: ConfigDict | str | None,
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    fork_from: str | Path | None = None,
) -> RunFolder:
    """Trains, or resumes, and writes the run's report. `config` may be a name, as in "bapo:world".

    `fork_from` is RUN[:STEP]. A fork's config may be None, for its parent's.
    """
    parent = None if fork_from is None else Parent.named(str(fork_from))
    if config is None:
        config = (parent.run if parent else RunFolder(workdir)).config()
    config = with_overrides(load_config(config) if isinstance(config, str) else config, overrides or {})
    from boundary_jax.analysis.report import check_report, write_report
    from boundary_jax.runs import train as training

    check_report(RunFolder(workdir).report)
    run = training.train(config, workdir, parent)
    if jax.process_index() == 0:
        write_report([run.path], run.report)
    return run
