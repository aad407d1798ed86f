"""ARPO (arXiv 2507.19849) and AEPO (arXiv 2510.14545) fill a group by forking rollouts after a search's result.

A fork depends only on what came before it. So rollouts are sampled to their end, and forked afterwards, turn by turn.
"""

import abc
import itertools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from boundary_jax.rewards.baselines import EmGrpo
from boundary_jax.rewards.method import Draw, Signal, State
from boundary_jax.rules import Count, Share
from boundary_jax.trajectory import SEARCH, Group, Question, Trajectory, Turn

_TOKENS, _CANDIDATES, _PROBE = 20, 10, "probe"


def entropy(turn: Turn) -> float:
    return sum([value for span in turn.spans for value in span.entropies][:_TOKENS])


@dataclass(frozen=True, kw_only=True)
class Forking(EmGrpo):
    group_size: int = 16
    entropy_weight: float = 0.2
    beam_size: Count = 2

    @abc.abstractmethod
    def forks(self, uniform: float, change: float, streak: int) -> bool:
        """`change` is the entropy of the query's turn less the rollout's first. `streak` counts rounds with a fork."""

    @abc.abstractmethod
    def initial_size(self, index: int, groups: Sequence[Group]) -> int:
        """Returns how many of the question's rollouts are sampled independently."""

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        sampled = {group.index: group.trajectories for group in groups if group.variant == SEARCH}
        sizes = {index: self.initial_size(index, groups) for index in range(len(questions))}
        return [draw for n, size in sizes.items() for draw in self._next_draws(n, size, sampled.get(n, ()))]

    def _next_draws(self, index: int, initial: int, sampled: Sequence[Trajectory]) -> list[Draw]:
        """Replays the rounds of forking over the rollouts so far, up to the first round that is not sampled yet."""
        if not sampled:
            return [Draw(index, SEARCH, initial, entropy_over=_CANDIDATES)]
        rng, streak = random.Random(repr([span.origin for span in sampled[0].spans])), 0
        members = [(0, 0)] * initial  # Each has the turn that it is to write next, and the first that it wrote.
        while len(members) < self.group_size:
            draws, born = list[Draw](), list[tuple[int, int]]()
            live = [(t, *member) for t, member in zip(sampled, members, strict=False) if _has_result(t, member[0])]
            for rollout, turn, first in live:
                change = entropy(rollout.turns[turn]) - entropy(rollout.turns[first])
                for _ in range(self.beam_size - 1):
                    if len(members) + len(born) < self.group_size and self.forks(rng.random(), change, streak):
                        prefix = rollout.spans[: _after_result(rollout, turn)]
                        draws.append(Draw(index, SEARCH, 1, prefix=prefix, entropy_over=_CANDIDATES))
                        born.append((turn + 1, turn + 1))
            if not live:
                draws, born = [Draw(index, SEARCH, 1, entropy_over=_CANDIDATES)], [(0, 0)]
            members, streak = [(turn + 1, first) for turn, first in members] + born, streak + 1 if born else 0
            if len(sampled) < len(members):
                return draws
        return []


def _has_result(rollout: Trajectory, turn: int) -> bool:
    return turn + 1 < len(rollout.turns) and rollout.turns[turn].search is not None


def _after_result(rollout: Trajectory, turn: int) -> int:
    replies = (n for n, span in enumerate(rollout.spans, start=1) if any(span is t.reply for t in rollout.turns))
    return next(itertools.islice(replies, turn, None))


@dataclass(frozen=True, kw_only=True)
class Arpo(Forking):
    initial_share: Share = 0.5

    def forks(self, uniform: float, change: float, streak: int) -> bool:
        return uniform - self.entropy_weight * change <= 0.5

    def initial_size(self, index: int, groups: Sequence[Group]) -> int:
        return max(1, round(self.initial_share * self.group_size))


@dataclass(frozen=True, kw_only=True)
class AepoForks(Forking):
    """Two throwaway rollouts say whether the question or its results are more uncertain, and so how much to fork."""

    sensitivity: float = 0.5
    streak_penalty: float = 0.05

    def forks(self, uniform: float, change: float, streak: int) -> bool:
        return (uniform + self.entropy_weight * change) * max(0, 1 - self.streak_penalty * streak) >= 0.5

    def initial_size(self, index: int, groups: Sequence[Group]) -> int:
        root, whole = next(g.trajectories for g in groups if (g.index, g.variant) == (index, _PROBE))
        gap = self.sensitivity * (entropy(root.turns[0]) - fmean(map(entropy, whole.turns)))
        return min(self.group_size, math.floor(self.group_size / (1 + math.exp(-gap))) + 1)

    def prompts(self) -> Mapping[str, str]:
        return {_PROBE: SEARCH}

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        probes = [Draw(index, _PROBE, 2, entropy_over=_CANDIDATES) for index in range(len(questions))]
        return super().request(questions, groups, state) if groups else probes

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        return [Signal(self.scores(group), reinforce=group.variant != _PROBE) for group in groups]
