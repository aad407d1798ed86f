"""This project's second method rolls out every alternative at each decision, and learns from their returns."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated

from boundary_jax.errors import InputError
from boundary_jax.rewards.advantages import center
from boundary_jax.rewards.answers import exact_match
from boundary_jax.rewards.critic import SIGNALS, Critic, features_of, read_paths
from boundary_jax.rewards.method import DECISIONS, Choice, Draw, Method, Signal, State
from boundary_jax.rules import Count, PositiveShare, Rule, Share
from boundary_jax.trajectory import Action, Decider, Decision, Group, Outcome, Question, Span, Trajectory

_SURE = math.log(0.95)  # A drafted answer this likely has next to no gradient, and is not worth computing.


def is_right(outcome: Outcome, golds: Sequence[str]) -> bool:
    return outcome.valid and not outcome.abstained and bool(exact_match(outcome.answer, golds))


@dataclass(frozen=True)
class CriticDecider:
    """This decider takes the action that the critic values most. With `explore`, other searches are rolled out too."""

    critic: Critic
    temperature: float | None
    explore: float | None = None

    def decide(self, question: Question, earlier: Sequence[Decision], decision: Decision) -> Decision:
        features, outcome = decision.features or features_of(question, earlier, decision), decision.draft.outcome
        confidence, values = self.critic.estimate(features, len(earlier))
        if outcome.abstained or not outcome.valid:
            confidence, values[Action.ANSWER] = 0.0, -self.critic.wrong_cost
        allowed = [action for action in Action if decision.may_search or action is not Action.SEARCH]
        action = max(allowed, key=values.__getitem__)
        chance = float(action is Action.SEARCH)
        if self.explore is not None and decision.may_search and not chance:
            # After a right draft a search can only lose, and a sample of those tells how much.
            chance = self.explore if earlier and is_right(outcome, question.golds) else 1.0
        estimates = {action: values[action] for action in allowed}
        return replace(
            decision, action=action, confidence=confidence, values=estimates, features=features, search_chance=chance
        )


@dataclass(frozen=True, kw_only=True)
class Counterfactual(Method):
    """The branches teach a critic what each action earns, and the policy which is best and how to do each well."""

    group_size: int = 2  # Each question gets this many paths.
    # This fraction of questions gets one greedy path instead, since a sampled reading understates what a search gains.
    greedy_share: Share = 0.3
    wrong_cost: Annotated[float, Rule.EXPORTED] = 0.25
    search_cost: Annotated[float, Rule.EXPORTED] = 0.18
    explore: PositiveShare = 0.2  # This is the probability of rolling out a further search after a right draft.
    decision_weight: float = 0.02
    span_weight: float = 1.0
    signals: Annotated[Sequence[str], Rule.EXPORTED] = tuple(SIGNALS)  # The critic reads only these kinds of feature.
    window: Count = 1024  # The critic is fitted to this many of the latest paths.

    def __post_init__(self) -> None:
        if self.group_size < 1:
            raise InputError(f"method.group_size must be at least 1, got {self.group_size}")
        if unknown := sorted(set(self.signals) - set(SIGNALS)):
            raise InputError(f"method.signals has {unknown[0]!r}; choose from {', '.join(SIGNALS)}")

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        """Returns 1 if right, 0 for abstaining and otherwise -wrong_cost, less search_cost for each search."""
        score = 0.0 if outcome.valid and outcome.abstained else self._answer_value(outcome, golds)
        return score - self.search_cost * outcome.searches

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        greedy = round(self.greedy_share * len(questions))
        draws = super().request(questions, groups, state)
        return [replace(draw, size=1, greedy=True) if draw.index < greedy else draw for draw in draws]

    def initial_state(self) -> State:
        return {**super().initial_state(), DECISIONS: {}}

    def decider(self, state: State, training: bool = False) -> Decider | None:
        if not ((saved := state[DECISIONS]) or training):
            return None
        critic = Critic(read_paths(saved) if saved else [], self.wrong_cost, self.search_cost, self.signals)
        return CriticDecider(critic, saved.get("temperature"), self.explore if training else None)

    def remember(self, state: State, groups: Sequence[Group]) -> State:
        paths = [
            [[list(d.features), is_right(d.draft.outcome, group.question.golds), d.search_chance] for d in t.decisions]
            for group in groups
            for t in group.trajectories
        ]
        forks = (d.fork for group in groups for t in group.trajectories for d in t.decisions)
        if (fork := next(filter(None, forks), None)) is None:
            return state
        paths = [*state[DECISIONS].get("paths", ()), *paths][-self.window :]
        return {**state, DECISIONS: {"temperature": fork.temperature, "paths": paths}}

    def earnings(self, trajectory: Trajectory, golds: Sequence[str]) -> list[dict[Action, float]]:
        """Returns the reward-to-go of each branch of each decision. After a search, the best branch counts."""
        earned: list[dict[Action, float]] = []
        for decision in reversed(trajectory.decisions):
            values = {Action.ANSWER: self._answer_value(decision.draft.outcome, golds)}
            if decision.fork:
                values[Action.ABSTAIN] = 0.0
            if earned:
                values[Action.SEARCH] = max(earned[0].values()) - self.search_cost
            earned.insert(0, values)
        return earned

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        earned = [[self.earnings(rollout, group.question.golds) for rollout in group.trajectories] for group in groups]
        signals = []
        for group, paths, advantages in zip(groups, earned, self._span_advantages(groups, earned), strict=True):
            choices = [
                Choice(rollout, depth, _best(values), self.decision_weight, values)
                for rollout, path in enumerate(paths)
                for depth, values in enumerate(path)
                if Action.ABSTAIN in values
            ]
            label = choices[0].action.name.lower() if choices else None
            reason = f"At the first decision, the best branch was to {label}." if label else ""
            signal = Signal(self.scores(group), label, reason=reason, estimator=center)
            signals.append(replace(signal, choices=choices, span_advantages=advantages))
        return signals

    def _answer_value(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return 1.0 if is_right(outcome, golds) else -self.wrong_cost

    def _span_advantages(
        self, groups: Sequence[Group], earned: Sequence[Sequence[Sequence[dict[Action, float]]]]
    ) -> list[dict[Span, float]]:
        """Compares a span's return with those at the same depth on the question's other paths, or else the batch's."""
        peers: dict[tuple[int, bool], dict[int, list[tuple[Sequence[Span], float]]]] = defaultdict(dict)
        for number, (group, paths) in enumerate(zip(groups, earned, strict=True)):
            for rollout, path in zip(group.trajectories, paths, strict=True):
                if rollout.greedy:
                    continue
                done = 0
                for depth, (decision, values) in enumerate(zip(rollout.decisions, path, strict=True)):
                    leading, done = decision.spans[done:], len(decision.spans)
                    drafted = [span for span in decision.draft.spans[done:] if sum(span.logprobs) < _SURE]
                    peers[depth, False].setdefault(number, []).append((leading, max(values.values())))
                    peers[depth, True].setdefault(number, []).append((drafted, values[Action.ANSWER]))

        advantages: list[dict[Span, float]] = [{} for _ in groups]
        for by_group in peers.values():
            batch = fmean(value for members in by_group.values() for _, value in members)
            for number, members in by_group.items():
                returns = [value for _, value in members]
                centered = center(returns) if self.group_size > 1 else [returns[0] - batch]
                for (spans, _), advantage in zip(members, centered, strict=True):
                    advantages[number] |= {span: self.span_weight * advantage for span in spans if span.sampled}
        return advantages


def _best(values: dict[Action, float]) -> Action:
    """Returns the best action. It is never a wrong answer, even a free one, so preferring to answer means "right"."""
    if values[Action.ANSWER] > 0:
        return Action.ANSWER
    return Action.SEARCH if values.get(Action.SEARCH, 0) > 0 else Action.ABSTAIN
