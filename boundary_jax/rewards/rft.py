"""Rejection fine-tuning uses no RL. It is SFT on the good rollouts of `frozen.model`."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.rewards.baselines import EmGrpo
from boundary_jax.rewards.method import Draw, Signal, State, Target
from boundary_jax.rules import Count
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Group, Question


@dataclass(frozen=True, kw_only=True)
class _FineTuning(EmGrpo):
    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        return []

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        return [
            Signal(self.scores(group), reinforce=False, targets=[Target(i, 1.0, SEARCH) for i in self.kept(group)])
            for group in groups
        ]

    def kept(self, group: Group) -> list[int]:
        return [index for index, score in enumerate(self.scores(group)) if score == 1]


@dataclass(frozen=True, kw_only=True)
class Rft(_FineTuning):
    """SAAS's baseline imitates correct rollouts with and without search, all under the prompt that allows it."""

    group_size: int = 4
    no_search_size: Count = 4

    def frozen_sizes(self) -> dict[str, int]:
        return {SEARCH: self.group_size, NO_SEARCH: self.no_search_size}


@dataclass(frozen=True, kw_only=True)
class ReliableRft(_FineTuning):
    """BAPO's baseline imitates correct rollouts or, for a question that has none, abstentions."""

    def frozen_sizes(self) -> dict[str, int]:
        return {SEARCH: self.group_size}

    def kept(self, group: Group) -> list[int]:
        return super().kept(group) or [index for index, o in enumerate(group.outcomes) if o.valid and o.abstained]
