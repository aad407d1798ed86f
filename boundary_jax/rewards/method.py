"""A method is a set of pure functions that request groups of rollouts and turn them into rewards and advantages."""

import abc
import hashlib
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from boundary_jax.errors import DivergenceError, InputError
from boundary_jax.rewards.advantages import Estimator, rewards_to_go, standardize
from boundary_jax.rules import Count
from boundary_jax.tools import Tool
from boundary_jax.trajectory import (
    NO_SEARCH,
    SEARCH,
    Action,
    Decider,
    Group,
    Outcome,
    Question,
    Score,
    Span,
    Trajectory,
)

State = Mapping[str, Any]  # A method's state is checkpointed as JSON. It has at least the key "stage".
Scorer = Callable[[Sequence[tuple[Question, Trajectory]]], Sequence[Score]]

DECISIONS = "decisions"  # A method with a decider keeps the decider's data under this key of its state.


@dataclass(frozen=True)
class Draw:
    """A draw requests rollouts of the batch's question `index`. They join its group, or replace it."""

    index: int
    variant: str  # This names the prompt.
    size: int
    replace: bool = False
    prefix: tuple[Span, ...] = ()  # The new rollouts branch from these first spans of a rollout of that group.
    opening: str = ""  # They are forced to write this text first.
    greedy: bool = False  # They are decoded as in deployment, and stay out of the RL loss.
    entropy_over: int = 0  # Above 0, their spans get entropies over this many of the likeliest tokens.


@dataclass(frozen=True)
class Target:
    """A target is a rollout to imitate (SFT). A mini-batch adds its targets' mean of weight * per-token NLL."""

    rollout: int  # This is its index in the group.
    weight: float
    variant: str  # It is trained under this prompt, which need not be the one that it was sampled under.
    rejected: int | None = None  # DPO (`loss.dpo_beta`) uses this worse rollout of the question's group with search.


@dataclass(frozen=True)
class Choice:
    """A choice is the action to teach at a decision. A mini-batch adds the mean of weight * NLL at their forks."""

    rollout: int
    decision: int  # This is its index in the rollout's decisions.
    action: Action
    weight: float
    earned: Mapping[Action, float] = field(default_factory=dict)  # These are the branches' returns, for the log.


@dataclass(frozen=True)
class Signal:
    """A signal holds a group's rewards, advantages, label and supervised targets."""

    rewards: Sequence[float]
    label: str | None = None
    reinforce: bool = True  # False keeps the group out of the RL loss.
    targets: Sequence[Target] = ()
    reason: str = ""  # It tells the report's reader why the group got this label, bonus or target.
    parts: Mapping[str, Sequence[float]] = field(default_factory=dict)  # These are the terms that `shaped` has added.
    estimator: Estimator = standardize  # It turns the rewards into the rollouts' advantages.
    span_advantages: Mapping[Span, float] | None = None  # These replace the rollouts'. A span left out has 0.
    choices: Sequence[Choice] = ()

    def shaped(self, name: str, rewards: Sequence[float]) -> Signal:
        """Returns a copy with new rewards (reward shaping). The change is logged and shown under `name`."""
        change = [new - old for new, old in zip(rewards, self.rewards, strict=True)]
        return replace(self, rewards=rewards, parts={**self.parts, name: change})

    def with_step_rewards(self, group: Group) -> Signal:
        """Adds the scorer's reward for each turn, which counts for that turn and for those before it."""
        steps = [rollout.score.turns if rollout.score else () for rollout in group.trajectories]
        if not any(steps):
            return self
        totals = [reward + sum(turns) for reward, turns in zip(self.rewards, steps, strict=True)]
        advantages = rewards_to_go(group.trajectories, totals, steps)
        return replace(self.shaped("step_rewards", totals), span_advantages=advantages)

    @property
    def advantages(self) -> list[float] | None:
        return self.estimator(self.rewards) if self.reinforce else None


@dataclass(frozen=True, kw_only=True)
class Method(abc.ABC):
    """A method's dataclass fields are the `method` section of its config."""

    group_size: int = 8

    def __post_init__(self) -> None:
        if self.group_size < 2:
            raise InputError(f"method.group_size must be at least 2, got {self.group_size}")

    @abc.abstractmethod
    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        """Returns a rollout's outcome reward, before any boundary term. Its mean is the validation score."""

    def scorer(self) -> Scorer:
        """Returns the reward function for a batch's new rollouts. Unlike the other functions, it may do I/O."""
        return lambda rollouts: [Score(self.correctness(rollout.outcome, asked.golds)) for asked, rollout in rollouts]

    def prompts(self) -> Mapping[str, str]:
        """Returns the templates, by name, of its own variants. "search" in place of one gives the config's."""
        return {}

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        """Returns the draws to make next, given the groups so far. It is called until it returns none."""
        return [] if groups else [Draw(index, SEARCH, self.group_size) for index in range(len(questions))]

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        """Returns one signal for each group of a whole batch."""
        return [Signal(self.scores(group)).with_step_rewards(group) for group in groups]

    def tools(self) -> Sequence[Tool]:
        """Returns the tools that the policy may call beside search."""
        return ()

    def player(self, state: State, training: bool = False) -> Callable[[Any], Any] | None:
        """Returns a `rollout.episode.Player` to lead each rollout. With None, the policy writes every turn itself."""
        return None

    def decider(self, state: State, training: bool = False) -> Decider | None:
        """Returns what chooses between answering, searching and abstaining. With None, the policy's own tokens do."""
        return None

    def frozen_sizes(self) -> dict[str, int]:
        """Returns how many rollouts a question takes from `frozen.model`, by prompt. `signal` gets them too."""
        return {}

    def remember(self, state: State, groups: Sequence[Group]) -> State:
        """Returns the state after a batch, for a method that keeps a history of its questions."""
        return state

    def observe(self, state: State, step: int, score: float | None) -> State:
        """Returns the state after `step`, whose validation score is `score` (None if it did not validate)."""
        return state

    def initial_state(self) -> State:
        return {"stage": 1, "best": None, "stale": 0}

    def scores(self, group: Group) -> list[float]:
        """Returns each rollout's correctness, from its stored score if it has one."""
        stored = (t.score if t.score and t.score.method is self else None for t in group.trajectories)
        pairs = zip(stored, group.outcomes, strict=True)
        return [own.correctness if own else self.correctness(outcome, group.question.golds) for own, outcome in pairs]


@dataclass(frozen=True, kw_only=True)
class StagedMethod(Method):
    """Stage 2 starts for good after `switch_step` if that is set, or else after `patience` scores with no new best."""

    patience: Count = 5
    switch_step: int | None = None

    def observe(self, state: State, step: int, score: float | None) -> State:
        if self.switch_step is not None:
            return {**state, "stage": 2} if step >= self.switch_step else state
        if score is None or state["stage"] == 2:
            return state
        if state["best"] is None or score > state["best"]:
            return {**state, "best": score, "stale": 0}
        stale = state["stale"] + 1
        return {**state, "stale": stale, "stage": 2 if stale >= self.patience else 1}


def shapes_rollouts(method: Method) -> bool:
    """Returns whether the method has tools, or a player outside training. Its policy alone is then another agent."""
    return bool(method.tools() or method.player(method.initial_state()))


def draw_both(questions: Sequence[Question], with_search: int, without: int) -> list[Draw]:
    """Requests, for each question, one group with search and one without."""
    sizes = {SEARCH: with_search, NO_SEARCH: without}
    return [Draw(index, variant, size) for index in range(len(questions)) for variant, size in sizes.items()]


def pair_up(groups: Sequence[Group], frozen: bool = False) -> dict[int, tuple[Group, Group]]:
    """Returns each question's (with search, without search) groups, by the question's index in the batch."""
    found = {(group.index, group.variant): group for group in groups if group.frozen == frozen}
    for group in groups:
        if missing := [variant for variant in (SEARCH, NO_SEARCH) if (group.index, variant) not in found]:
            raise InputError(
                f"question {group.question.id} has no {'frozen ' * frozen}rollouts with "
                f"search_enabled={str(missing[0] == SEARCH).lower()}, and this method needs them with and without"
            )
    return {index: (found[index, SEARCH], found[index, NO_SEARCH]) for index, _ in found}


def history_key(question: Question) -> str:
    """Returns a question's key in a method's state. Ids repeat between benchmarks, and `score`'s rows may lack text."""
    return hashlib.blake2b(f"{question.id}: {question.text}".encode(), digest_size=8).hexdigest()


def score_groups(method: Method, groups: Sequence[Group]) -> list[Group]:
    """Calls the method's scorer once, on the rollouts with no score yet, and stores the results on them."""
    new = [(group.question, rollout) for group in groups for rollout in group.trajectories if rollout.score is None]
    scores = method.scorer()(new) if new else []
    if len(scores) != len(new):
        raise InputError(f"the method's scorer gave {len(scores)} scores for {len(new)} rollouts")
    if any(score.turns and len(score.turns) > len(t.turns) for score, (_, t) in zip(scores, new, strict=True)):
        raise InputError("the method's scorer gave a rollout more step rewards than it has turns")
    owned = (replace(score, method=method) for score in scores)
    return [
        replace(group, trajectories=tuple(t if t.score else replace(t, score=next(owned)) for t in group.trajectories))
        for group in groups
    ]


def checked_signal(method: Method, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
    """Calls `method.signal`, and refuses rewards that are not finite, which would silently spoil the advantages."""
    signals = method.signal(groups, state, rng)
    for group, signal in zip(groups, signals, strict=True):
        for rollout, (_, reward) in enumerate(zip(group.trajectories, signal.rewards, strict=True)):
            if reward is None or not math.isfinite(reward):
                raise DivergenceError(f"rollout {rollout} of question {group.question.id} has the reward {reward}")
        if not all(map(math.isfinite, (signal.span_advantages or {}).values())):
            raise DivergenceError(f"a span of question {group.question.id} has an advantage that is not finite")
    return signals
