"""BAPO, SAAS and AKBE compare themselves with these rewards. docs/baselines.md gives the source of each."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from boundary_jax.errors import InputError
from boundary_jax.rewards.answers import credit, exact_match, f1
from boundary_jax.rewards.grpo import Grpo, formatted_em
from boundary_jax.rewards.method import Method, Signal, StagedMethod, State, history_key
from boundary_jax.rules import Count
from boundary_jax.trajectory import Group, Outcome, Question


def _shape(
    method: Method, groups: Sequence[Group], name: str, reward: Callable[[Question, Outcome, float], float]
) -> list[Signal]:
    """Returns signals in which each reward depends on its own rollout and correctness alone."""
    signals = []
    for group in groups:
        scores = method.scores(group)
        rewards = [reward(group.question, *pair) for pair in zip(group.outcomes, scores, strict=True)]
        signals.append(Signal(scores).shaped(name, rewards))
    return signals


@dataclass(frozen=True, kw_only=True)
class EmGrpo(Method):
    """This is AKBE without its targets. The reward is EM, or -1 if the response is malformed."""

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return formatted_em(outcome, golds)


@dataclass(frozen=True, kw_only=True)
class SearchR1(Method):
    """The reward is EM, whatever the format."""

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return credit(exact_match, outcome, golds)


@dataclass(frozen=True, kw_only=True)
class ReSearch(Method):
    """The reward is F1, or 0.1 where that is 0. A malformed rollout earns 0."""

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return (credit(f1, outcome, golds) or 0.1) if outcome.valid else 0.0


@dataclass(frozen=True, kw_only=True)
class R1Searcher(StagedMethod):
    """Stage 1 pays 0.5 for searching and 0.5 for the format. Stage 2 pays F1, less 2 if the response is malformed."""

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return credit(f1, outcome, golds) - 2 * (not outcome.valid)

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        if state["stage"] == 2:
            return super().signal(groups, state, rng)
        return [Signal([0.5 * (o.searches > 0) + 0.5 * o.valid for o in group.outcomes]) for group in groups]


@dataclass(frozen=True, kw_only=True)
class FixedIdkBonus(Grpo):
    """Every well-formed abstention earns the bonus, whether or not the question can be answered."""

    idk_bonus: float = 0.5

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        return _shape(self, groups, "idk_bonus", lambda _, o, score: score + self.idk_bonus * (o.valid and o.abstained))


@dataclass(frozen=True, kw_only=True)
class FixedSearchPenalty(Method):
    """The reward is F1, less `alpha` for every search, whether or not it was needed."""

    alpha: float = 0.05

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return credit(f1, outcome, golds)

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        return _shape(self, groups, "search_penalty", lambda _, outcome, score: score - self.alpha * outcome.searches)


def tool_efficiency(calls: int, fewest: int, budget: int) -> float:
    """Returns OTC-PO's r_tool, which is 1 at the fewest tool calls known to be enough."""
    if fewest == 0:
        return math.cos(math.pi * calls / (2 * calls + budget)) if calls else 1.0
    return math.sin(math.pi * calls / (calls + fewest))


@dataclass(frozen=True, kw_only=True)
class OtcPo(EmGrpo):
    """A correct rollout earns r_tool, against the fewest calls that have ever answered its question."""

    budget: Count = 6

    def initial_state(self) -> State:
        return {**super().initial_state(), "fewest": {}}

    def remember(self, state: State, groups: Sequence[Group]) -> State:
        fewest = dict(state["fewest"])
        for group in groups:
            key = history_key(group.question)
            for outcome, score in zip(group.outcomes, self.scores(group), strict=True):
                if score == 1:
                    fewest[key] = min(outcome.searches, fewest.get(key, outcome.searches))
        return {**state, "fewest": fewest}

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        fewest = self.remember(state, groups)["fewest"]

        def reward(question: Question, outcome: Outcome, score: float) -> float:
            return (
                tool_efficiency(outcome.searches, fewest[history_key(question)], self.budget) if score == 1 else score
            )

        return _shape(self, groups, "search_penalty", reward)


@dataclass(frozen=True, kw_only=True)
class BetaGrpo(EmGrpo):
    """A correct rollout earns 0 if any token of its queries had a probability below `beta`."""

    beta: float = 0.4

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        signals = []
        for group in groups:
            rewards = []
            for trajectory, score in zip(group.trajectories, self.scores(group), strict=True):
                if trajectory.query_confidence is None:
                    raise InputError("beta-GRPO needs the sampler's log-probs, which saved text does not have")
                rewards.append(score if trajectory.query_confidence >= self.beta else min(score, 0.0))
            signals.append(Signal(self.scores(group)).shaped("doubt_penalty", rewards))
        return signals
