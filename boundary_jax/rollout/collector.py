"""The collector samples the groups that a method asks for, and scores them."""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from boundary_jax.data.questions import batch_at
from boundary_jax.engines.engine import Sampling
from boundary_jax.rewards import dapo
from boundary_jax.rewards.method import Draw, Method, Signal, State, checked_signal, score_groups
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Task
from boundary_jax.rollout.frozen import FrozenGroups
from boundary_jax.trajectory import Group, Question, Trajectory, variant_name

Sample = Callable[[Sequence[tuple[Question, Draw]]], list[Trajectory]]  # It gives one rollout for each pair.

_STRAGGLERS_ONE_IN = 10


class Batch(NamedTuple):
    groups: list[Group]
    signals: list[Signal]
    sampled_tokens: int  # It counts those of discarded rollouts too.
    search_retries: int
    stage: int
    straggler_seconds: float  # It is summed over the lots of rollouts, each of which waits for its own last tenth.


@dataclass(frozen=True)
class Collector:
    """Sampling is never truncated here: the update assumes that tokens came from the whole distribution."""

    agent: Agent
    method: Method
    questions: Sequence[Question]
    frozen: FrozenGroups | None
    size: int
    rounds: int  # Above 1, flat groups give way to further draws, as in DAPO's dynamic sampling.
    overlong_share: float
    temperature: float
    seed: int
    shift: int = 0  # A fork with another batch size moves this many questions on, to where its parent was.

    def questions_at(self, step: int) -> list[list[Question]]:
        """Returns the questions of each round that the step may need."""
        first = (step - 1) * self.rounds + 1
        return [batch_at(self.questions, self.size, self.seed, first + n, self.shift) for n in range(self.rounds)]

    def sample(self, step: int, state: State) -> Batch:
        drawn: list[Trajectory] = []
        retries, agent = self._retries(), self.agent.following(self.method, state, training=True)
        scheduler, sampling = agent.scheduler(), Sampling(self.temperature)
        waits: list[float] = []

        def sample(wanted: Sequence[tuple[Question, Draw]]) -> list[Trajectory]:
            tasks = [
                _task(question, draw, (self.seed, step, n))
                for n, (question, draw) in enumerate(wanted, start=len(drawn))
            ]
            ends: list[float] = []
            drawn.extend(agent.run(tasks, sampling, lambda _: ends.append(time.monotonic()), scheduler))
            waits.append(straggler_seconds(ends))
            return drawn[len(drawn) - len(tasks) :]

        groups: list[Group] = []
        for number, questions in enumerate(self.questions_at(step)):
            new = sample_groups(sample, self.method, questions, state)
            if self.frozen:
                new += score_groups(
                    self.method, [group for pair in enumerate(questions) for group in self.frozen.groups(*pair)]
                )
            groups += [replace(group, index=number * self.size + group.index) for group in new]
            signals = self._signals(groups, state, step)
            if len(informative := dapo.informative(groups, signals)) >= self.size:
                break
        if number > 0:
            groups = dapo.refill(groups, informative, self.size)
            signals = self._signals(groups, state, step)
        if self.overlong_share:
            limit = self.agent.env.max_response_tokens
            signals = [
                dapo.penalize_length(*pair, limit, self.overlong_share) for pair in zip(groups, signals, strict=True)
            ]
        return Batch(groups, signals, sampled_tokens(drawn), self._retries() - retries, state["stage"], sum(waits))

    def _retries(self) -> int:
        return getattr(self.agent.retriever, "retries", 0)

    def _signals(self, groups: Sequence[Group], state: State, step: int) -> list[Signal]:
        return checked_signal(self.method, groups, state, random.Random(f"{self.seed}/{step}"))


def _task(question: Question, draw: Draw, seed: tuple[int, ...]) -> Task:
    variant, prefix = variant_name(draw.variant), tuple(draw.prefix)
    return Task(question, variant, seed, prefix, draw.opening, draw.greedy, draw.entropy_over)


def sampled_tokens(rollouts: Sequence[Trajectory]) -> int:
    """A span counts once however many branches share it, and reading a fork counts as a token."""
    spans = {span for rollout in rollouts for branch in (*rollout.branches, *rollout.asides) for span in branch.spans}
    decisions = [decision for rollout in rollouts for decision in rollout.decisions]
    spans.update(decision.repeated_query for decision in decisions if decision.repeated_query)
    return sum(len(span.logprobs) for span in spans) + sum(decision.fork is not None for decision in decisions)


def straggler_seconds(ends: Sequence[float]) -> float:
    """Returns how long the last tenth of the rollouts ran on alone, given the times at which all ended, in order."""
    return ends[-1] - ends[-1 - len(ends) // _STRAGGLERS_ONE_IN] if ends else 0.0


def sample_groups(sample: Sample, method: Method, questions: Sequence[Question], state: State) -> list[Group]:
    groups: dict[tuple[int, str], Group] = {}
    while draws := method.request(questions, list(groups.values()), state):
        sampled = iter(sample([(questions[d.index], d) for d in draws for _ in range(d.size)]))
        for draw in draws:
            key, redraws = (draw.index, variant_name(draw.variant)), 0
            trajectories = tuple(itertools.islice(sampled, draw.size))
            if old := groups.get(key):
                trajectories = trajectories if draw.replace else old.trajectories + trajectories
                redraws = old.redraws + draw.replace
            groups[key] = Group(draw.index, questions[draw.index], draw.variant, trajectories, redraws)
        groups = dict(zip(groups, score_groups(method, list(groups.values())), strict=True))
    return list(groups.values())
