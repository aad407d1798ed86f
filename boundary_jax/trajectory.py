"""The vocabulary that rollouts, rewards and training share."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

Tokens = tuple[int, ...]
# A prompt variant is named. Every config has these two, and a method may add others, under which the policy may search.
SEARCH, NO_SEARCH = "search", "no_search"


def variant_name(variant: str | bool) -> str:
    """A user's method may also write True for `search`, and False for `no_search`."""
    return variant if isinstance(variant, str) else SEARCH if variant else NO_SEARCH


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    golds: tuple[str, ...]  # None at all marks it unanswerable: only abstaining is right.
    source: str = ""  # Its benchmark.
    supporting_titles: tuple[str, ...] = ()


@dataclass(frozen=True)
class Passage:
    title: str
    text: str


@dataclass(frozen=True)
class Search:
    query: str
    passages: tuple[Passage, ...]  # As the policy saw them, so perhaps shortened.


class Author(enum.StrEnum):
    POLICY = "policy"
    SEARCH = "search"  # A result block.
    NOTICE = "notice"  # The hint after a turn with no action.
    TEMPLATE = "template"  # Think tags with which the chat template began the reply. Its tokens are the prompt's.


class Ending(enum.StrEnum):
    ANSWER = "answer"
    LENGTH = "length"  # Out of tokens.
    BUDGET = "budget"  # Out of turns.
    NO_ACTION = "no_action"  # Stopped without a search or an answer.


@dataclass(frozen=True)
class Span:
    """A stretch of a response with one author. Training reads `tokens`; scoring reads `text`."""

    author: Author
    text: str
    tokens: Tokens = ()
    logprobs: tuple[float, ...] = ()  # The sampler's, one per token that it drew.
    search: Search | None = field(default=None, compare=False)  # What a result block shows.
    truncated: bool = False  # A result block was cut to fit.
    forced: bool = False  # The policy was made to write it, so it counts as the policy's text but carries no loss.
    origin: tuple[int, ...] = ()  # The seed of the request that sampled it. Branches that share it have the same.

    @property
    def sampled(self) -> bool:
        return self.author is Author.POLICY and not self.forced


@dataclass(frozen=True)
class Outcome:
    """What a response amounts to under its protocol."""

    answer: str | None  # Given even when the response is malformed, if one can be extracted.
    valid: bool
    abstained: bool
    searches: int  # Executed and non-empty.


@dataclass(frozen=True)
class Score:
    """A scorer gives one of these for each rollout."""

    correctness: float  # This is the reward before any boundary term.
    turns: tuple[float, ...] = ()  # It may also have a value for each of the policy's turns.
    method: object = field(default=None, compare=False, repr=False)  # Its scorer gave this, and no other reads it.


@dataclass(frozen=True)
class Trajectory:
    """One rollout. One that was read from text has no tokens and can be scored but not trained on."""

    outcome: Outcome
    spans: tuple[Span, ...] = ()
    prompt: Tokens = ()
    ending: Ending | None = None
    weight_version: int = 0
    truncated_results: int = 0
    unknown_tokens: int = 0  # Sampled ids that the tokenizer does not have.
    query_confidence: float | None = None  # The lowest probability of a token in a query; 1 with no search.
    greedy: bool = False  # Its tokens were not drawn from the policy's distribution, so the RL loss leaves it out.
    score: Score | None = None
    decisions: "tuple[Decision, ...]" = ()  # Under a decider. In training they go on past the one that ended it.

    @property
    def branches(self) -> "list[Trajectory]":
        """The rollouts that were sampled to make this one: each decision's draft, or else just itself."""
        return [decision.draft for decision in self.decisions] or [self]

    @property
    def confidence(self) -> float | None:
        """The agent's estimate that its last draft is right, whether it gave that answer or abstained."""
        return next((d.confidence for d in self.decisions if d.action is not Action.SEARCH), None)

    @property
    def response(self) -> Tokens:
        return tuple(token for span in self.spans for token in span.tokens)

    @property
    def searches(self) -> list[Search]:
        return [span.search for span in self.spans if span.search and span.search.query]

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


class Action(enum.IntEnum):
    ANSWER = 0
    SEARCH = 1
    ABSTAIN = 2


@dataclass(frozen=True)
class Fork:
    """After a thought, one token tells whether the policy goes on to answer or to search."""

    lead: Tokens  # What both write before it, such as `<`.
    answer: int
    search: int
    log_odds: float  # The policy's own, of answering.
    temperature: float  # At which those, and the log-probs of the thought and the draft, were taken.


@dataclass(frozen=True)
class Decision:
    """A point where the agent could answer, search or abstain."""

    spans: tuple[Span, ...]  # The rollout so far, which ends in a thought.
    draft: Trajectory  # The branch that answers here.
    fork: Fork | None = None  # None where the rollout broke off, and there was nothing to decide.
    may_search: bool = False
    repeated_query: Span | None = None  # It was drafted here, and is why the agent may not search.
    # A decider fills in the rest.
    action: Action = Action.ANSWER
    confidence: float | None = None  # Its estimate that the draft is right.
    values: Mapping[Action, float] = field(default_factory=dict, hash=False)  # What it expects each action to earn.
    features: tuple[float, ...] = ()  # What it read those from.
    search_chance: float = 0.0  # With which the search is played out: 1 if it is chosen, and in training often more.


class Decider(Protocol):
    @property
    def temperature(self) -> float | None:
        """The temperature at which it needs its log-probs, if it needs any."""

    def decide(self, question: Question, earlier: Sequence[Decision], decision: Decision) -> Decision:
        """Returns the decision with its action and estimates. `earlier` are those on the way to it."""


@dataclass(frozen=True)
class Group:
    """The rollouts of one question under one prompt."""

    index: int  # The question's place in its batch, which tells apart two visits to one question.
    question: Question
    variant: str
    trajectories: tuple[Trajectory, ...]
    redraws: int = 0
    frozen: bool = False  # Sampled once before training, by another policy than the one being trained.

    def __post_init__(self) -> None:
        object.__setattr__(self, "variant", variant_name(self.variant))

    @property
    def search_enabled(self) -> bool:
        return self.variant != NO_SEARCH

    @property
    def outcomes(self) -> list[Outcome]:
        return [trajectory.outcome for trajectory in self.trajectories]
