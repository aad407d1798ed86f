"""AKBE (arXiv 2605.26952) adds to RL a supervised loss on each question's cheapest correct rollout."""

import enum
import random
from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.errors import InputError
from boundary_jax.rewards.grpo import formatted_em
from boundary_jax.rewards.method import Draw, Method, Signal, State, Target, draw_both, pair_up
from boundary_jax.rules import Count
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Group, Outcome, Question


class Category(enum.StrEnum):
    TOOL_DEPENDENT = "tool_dependent"
    EFFICIENCY = "efficiency"
    HALLUCINATION = "hallucination"
    BOTH_WRONG = "both_wrong"


_WITH_TARGETS = ("tool_dependent", "efficiency", "hallucination")
_REASONS = {
    Category.TOOL_DEPENDENT: "Right only with search. The target is a right rollout with the fewest searches.",
    Category.EFFICIENCY: "Right with search and without. The target is a right rollout without.",
    Category.HALLUCINATION: "Right only without search. The target is a right rollout without.",
    Category.BOTH_WRONG: "Never right, so there is no target.",
}


def categorize(right_with_tool: bool, right_without: bool) -> Category:
    if right_without:
        return Category.EFFICIENCY if right_with_tool else Category.HALLUCINATION
    return Category.TOOL_DEPENDENT if right_with_tool else Category.BOTH_WRONG


def choose_target(group: Group, rewards: Sequence[float], shortest: bool, rng: random.Random) -> int:
    """Returns a correct rollout with the fewest tool calls (ties at random), or the first with the fewest tokens."""
    correct = {i: trajectory for i, trajectory in enumerate(group.trajectories) if rewards[i] == 1}
    if shortest:
        # Rollouts read from text have no tokens, so their characters decide.
        return min(correct, key=lambda i: len(correct[i].response or correct[i].text))
    fewest = min(trajectory.outcome.searches for trajectory in correct.values())
    return rng.choice([i for i, trajectory in correct.items() if trajectory.outcome.searches == fewest])


def choose_rejected(with_tool: Group, rewards: Sequence[float], target_searches: int) -> int | None:
    """Returns DPO's rejected rollout: the first with most calls, of those wrong or searching more than the target."""
    searches = [outcome.searches for outcome in with_tool.outcomes]
    worse = [i for i, reward in enumerate(rewards) if reward < 1 or searches[i] > target_searches]
    return max(worse, key=searches.__getitem__, default=None)


@dataclass(frozen=True, kw_only=True)
class Akbe(Method):
    """Only the with-tool group enters the RL loss. Each question has at most one target."""

    group_size: int = 16
    no_search_size: Count = 8
    aux_weight: float = 0.05
    categories: Sequence[str] = _WITH_TARGETS  # Only questions in these categories get a target.
    shortest_target: bool = False  # The authors' code does this; their paper does not.
    swap_prompt: bool = False  # If true, no-tool targets are trained under the with-tool prompt.
    offline: bool = False  # If true, categories and targets come from `frozen.model`, not from the current policy.

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := sorted(set(self.categories) - set(_WITH_TARGETS)):
            raise InputError(f"method.categories has {unknown[0]!r}; choose from {', '.join(_WITH_TARGETS)}")

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return formatted_em(outcome, golds)

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        if self.offline:
            return super().request(questions, groups, state)
        return [] if groups else draw_both(questions, self.group_size, self.no_search_size)

    def frozen_sizes(self) -> dict[str, int]:
        return {SEARCH: self.group_size, NO_SEARCH: self.no_search_size} if self.offline else {}

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        pairs, signals = pair_up(groups, self.offline), []
        for group in groups:
            with_tool, no_tool = pairs[group.index]
            tool_rewards, rewards, targets = self.scores(with_tool), self.scores(group), []
            category = categorize(1 in tool_rewards, 1 in self.scores(no_tool))
            if category in self.categories and group is (with_tool if category is Category.TOOL_DEPENDENT else no_tool):
                rollout = choose_target(group, rewards, self.shortest_target, rng)
                rejected = choose_rejected(with_tool, tool_rewards, group.outcomes[rollout].searches)
                targets.append(
                    Target(rollout, self.aux_weight, SEARCH if self.swap_prompt else group.variant, rejected)
                )
            reinforce = group.search_enabled and not group.frozen
            signals.append(Signal(rewards, category, reinforce, targets, _REASONS[category]))
        return signals
