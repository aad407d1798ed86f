"""Runs an agent on questions, with search, and scores every one of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from boundary_jax.evaluation.metrics import answer_metrics
from boundary_jax.rewards.method import Method, Signal
from boundary_jax.rollout.agent import Agent
from boundary_jax.engines.engine import Sampling
from boundary_jax.rollout.episode import Task
from boundary_jax.trajectory import Group, Question


@dataclass(frozen=True)
class Evaluation:
    groups: list[Group]
    signals: list[Signal]  # The method's correctness, with no bonus or penalty.

    @property
    def metrics(self) -> dict[str, float]:
        return answer_metrics(self.groups, self.signals)


def evaluate(
    agent: Agent, method: Method, questions: Sequence[Question], sampling: Sampling, seed: int, samples: int = 1
) -> Evaluation:
    # Training seeds have their step, from 1, where these have 0.
    tasks = [Task(q, True, (seed, 0, index, n)) for index, q in enumerate(questions) for n in range(samples)]
    with tqdm(total=len(tasks), desc="evaluate", unit="rollout", leave=False, disable=None) as bar:
        trajectories = agent.run(tasks, sampling, lambda _: bar.update())
    groups = [
        Group(index, question, True, tuple(trajectories[index * samples : (index + 1) * samples]))
        for index, question in enumerate(questions)
    ]
    return Evaluation(groups, [Signal(method.scores(group), reinforce=False) for group in groups])
