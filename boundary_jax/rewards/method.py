"""What a method is: pure functions that ask for groups of rollouts and turn them into a signal."""

import abc
import hashlib
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from boundary_jax.errors import DivergenceError, InputError
from boundary_jax.rewards.advantages import Estimator, standardize
from boundary_jax.rewards.stage import State, advance, initial_state
from boundary_jax.rules import Count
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

Scorer = Callable[[Sequence[tuple[Question, Trajectory]]], Sequence[Score]]

DECISIONS = "decisions"  # A method with a decider keeps what that needs under this key of its state.


@dataclass(frozen=True)
class Draw:
    """A request for rollouts of the batch's question `index`. They join its group, or replace it."""

    index: int
    variant: str  # This names the prompt.
    size: int
    replace: bool = False
    prefix: tuple[Span, ...] = ()  # The first spans of a rollout of that group, from which they branch.
    opening: str = ""  # Text that they are made to write first.
    greedy: bool = False  # They are decoded as in deployment, and stay out of the RL loss.


@dataclass(frozen=True)
class Target:
    """A rollout to imitate. A mini-batch adds the mean over its targets of weight * per-token NLL."""

    rollout: int  # Its place in the group.
    weight: float
    variant: str  # It is trained under this prompt, which need not be the one that it was sampled under.
    rejected: int | None = None  # For `loss.dpo_beta`: a worse rollout, in the question's group with search.


@dataclass(frozen=True)
class Choice:
    """The action to teach at a decision. A mini-batch adds the mean over its choices of weight * NLL at the fork."""

    rollout: int
    decision: int  # Its place in the rollout's decisions.
    action: Action
    weight: float
    earned: Mapping[Action, float] = field(default_factory=dict)  # For the record: what each branch earned.


@dataclass(frozen=True)
class Signal:
    """What a method makes of one group."""

    rewards: Sequence[float]
    label: str | None = None
    reinforce: bool = True  # False keeps the group out of the RL loss.
    targets: Sequence[Target] = ()
    reason: str = ""  # For the report: why the group got this label, bonus or target.
    parts: Mapping[str, Sequence[float]] = field(default_factory=dict)  # What `shaped` has added to each reward.
    estimator: Estimator = standardize  # From the rewards to the rollouts' advantages.
    span_advantages: Mapping[Span, float] | None = None  # These replace the rollouts'. A span left out has 0.
    choices: Sequence[Choice] = ()

    def shaped(self, name: str, rewards: Sequence[float]) -> "Signal":
        """With new rewards. The change is logged and shown under `name`."""
        change = [new - old for new, old in zip(rewards, self.rewards, strict=True)]
        return replace(self, rewards=rewards, parts={**self.parts, name: change})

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
        """A rollout's reward before any boundary term. Its mean is the validation score."""

    def scorer(self) -> Scorer:
        """Returns what scores all the new rollouts of a batch at once. Unlike the other functions, it may do I/O."""
        return lambda rollouts: [Score(self.correctness(rollout.outcome, asked.golds)) for asked, rollout in rollouts]

    def prompts(self) -> Mapping[str, str]:
        """Returns the templates, by name, of any variants that it draws beside `search` and `no_search`."""
        return {}

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        """The draws to make next, given the groups so far. It is called until it returns none."""
        return [] if groups else [Draw(index, SEARCH, self.group_size) for index in range(len(questions))]

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        """One signal per group, for a whole batch."""
        return [Signal(self.scores(group)) for group in groups]

    def decider(self, state: State, training: bool = False) -> Decider | None:
        """What chooses between answering, searching and abstaining. With None, the policy's own tokens do."""
        return None

    def frozen_sizes(self) -> dict[str, int]:
        """Rollouts per question, with and without search, to take from `frozen.model`. `signal` gets them too."""
        return {}

    def remember(self, state: State, groups: Sequence[Group]) -> State:
        """The state after a batch, for a method that keeps a history of its questions."""
        return state

    def observe(self, state: State, step: int, score: float | None) -> State:
        """The state after `step`, whose validation score is `score` (None if it did not validate)."""
        return state

    def initial_state(self) -> State:
        return initial_state()

    def scores(self, group: Group) -> list[float]:
        """Returns each rollout's correctness, from its stored score if it has one."""
        stored = (t.score if t.score and t.score.method is self else None for t in group.trajectories)
        pairs = zip(stored, group.outcomes, strict=True)
        return [own.correctness if own else self.correctness(outcome, group.question.golds) for own, outcome in pairs]


@dataclass(frozen=True, kw_only=True)
class StagedMethod(Method):
    """A method whose second stage starts at a validation plateau, or after `switch_step`."""

    patience: Count = 5
    switch_step: int | None = None

    def observe(self, state: State, step: int, score: float | None) -> State:
        return advance(state, step, score, self.patience, self.switch_step)


def draw_both(questions: Sequence[Question], with_search: int, without: int) -> list[Draw]:
    """For each question, one group under each prompt."""
    sizes = {SEARCH: with_search, NO_SEARCH: without}
    return [Draw(index, variant, size) for index in range(len(questions)) for variant, size in sizes.items()]


def pair_up(groups: Sequence[Group], frozen: bool = False) -> dict[int, tuple[Group, Group]]:
    """Each question's (with search, without search) groups, by the question's place in the batch."""
    found = {(group.index, group.variant): group for group in groups if group.frozen == frozen}
    for group in groups:
        if missing := [variant for variant in (SEARCH, NO_SEARCH) if (group.index, variant) not in found]:
            raise InputError(
                f"question {group.question.id} has no {'frozen ' * frozen}rollouts with "
                f"search_enabled={str(missing[0] == SEARCH).lower()}, and this method needs them with and without"
            )
    return {index: (found[index, SEARCH], found[index, NO_SEARCH]) for index, _ in found}


def history_key(question: Question) -> str:
    """For a method's state. Ids repeat between benchmarks, and rollouts read by `score` may have no wording."""
    return hashlib.blake2b(f"{question.id}: {question.text}".encode(), digest_size=8).hexdigest()


def checked_signal(method: Method, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
    """`method.signal`, refusing rewards that would silently spoil the advantages."""
    signals = method.signal(groups, state, rng)
    for group, signal in zip(groups, signals, strict=True):
        for rollout, (_, reward) in enumerate(zip(group.trajectories, signal.rewards, strict=True)):
            if reward is None or not math.isfinite(reward):
                raise DivergenceError(f"rollout {rollout} of question {group.question.id} has the reward {reward}")
        if not all(map(math.isfinite, (signal.span_advantages or {}).values())):
            raise DivergenceError(f"a span of question {group.question.id} has an advantage that is not finite")
    return signals
