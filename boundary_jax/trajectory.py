"""These are the data types that rollouts, rewards and training have in common."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

Tokens = tuple[int, ...]
# A prompt variant is named. Every config has these two, and a method may add others, under which the policy may search.
SEARCH, NO_SEARCH = "search", "no_search"


def variant_name(variant: str | bool) -> str:
    """Returns a prompt variant's name. A user's method may also write True for `search`, and False for `no_search`."""
    return variant if isinstance(variant, str) else SEARCH if variant else NO_SEARCH


@dataclass(frozen=True)
class Evidence:
    """One hop of a question rests on this gold paragraph, which these reference queries ask for."""

    text: str
    queries: tuple[str, ...] = ()


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    golds: tuple[str, ...]  # These are the ground-truth answers. With none, only abstaining is right.
    source: str = ""  # This names the benchmark (verl's `data_source`).
    supporting_titles: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()


@dataclass(frozen=True)
class Passage:
    title: str
    text: str
    # The source is a path or a URL. The policy sees neither it nor the page, so they do not make passages differ.
    source: str = field(default="", compare=False)
    page: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Search:
    query: str
    passages: tuple[Passage, ...]  # They are as the policy saw them, so they may be truncated.


class Author(enum.StrEnum):
    POLICY = "policy"
    SEARCH = "search"  # The span is a result block, that is, a tool response.
    TOOL = "tool"  # The span is the result block of a tool other than search.
    NOTICE = "notice"  # The span is the hint after a turn with no action.
    TEMPLATE = "template"  # The chat template began the reply with think tags. Their tokens are the prompt's.


class Ending(enum.StrEnum):
    ANSWER = "answer"
    LENGTH = "length"  # The rollout ran out of tokens.
    BUDGET = "budget"  # The rollout ran out of turns.
    NO_ACTION = "no_action"  # The policy stopped without a search or an answer.


@dataclass(frozen=True)
class Span:
    """A span is a stretch of a response with one author. Training reads `tokens`, and scoring reads `text`."""

    author: Author
    text: str
    tokens: Tokens = ()
    logprobs: tuple[float, ...] = ()  # The inference engine gives one for each token that it sampled.
    search: Search | None = field(default=None, compare=False)  # A result block keeps its query and passages here.
    truncated: bool = False  # It is true if a result block was cut to fit.
    forced: bool = False  # Forced text counts as the policy's, but is left out of the loss mask.
    origin: tuple[int, ...] = ()  # This is the seed of the request that sampled it, so branches with this span agree.
    entropies: tuple[float, ...] = ()  # If its draw asks, each token has -sum(p ln p) / ln V over the top candidates.

    @property
    def sampled(self) -> bool:
        return self.author is Author.POLICY and not self.forced


@dataclass(frozen=True)
class Turn:
    """A turn is what the policy wrote in one go, and the environment's reply to it, if there was one."""

    spans: tuple[Span, ...]
    reply: Span | None

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)

    @property
    def search(self) -> Search | None:
        return self.reply.search if self.reply else None


@dataclass(frozen=True)
class Outcome:
    """An outcome is what the protocol's parser reads from a response."""

    answer: str | None  # It is given even when the response is malformed, if one can be extracted.
    valid: bool
    abstained: bool
    searches: int  # This counts the tool calls that were executed and not empty.

    @property
    def answered(self) -> bool:
        """Returns whether there is an answer that is neither blank nor an abstention."""
        return not self.abstained and bool((self.answer or "").strip())


@dataclass(frozen=True)
class Score:
    """A score is what a method's scorer (its reward function) gives one rollout."""

    correctness: float  # This is the reward before any boundary term.
    turns: tuple[float, ...] = ()  # These step rewards go to the rollout's turns, in order.
    method: object = field(default=None, compare=False, repr=False)  # Only this method, which scored it, reads it.


@dataclass(frozen=True)
class Trajectory:
    """A trajectory is one rollout. One that was read from text has no tokens, so it cannot be trained on."""

    outcome: Outcome
    spans: tuple[Span, ...] = ()
    prompt: Tokens = ()
    ending: Ending | None = None
    weight_version: int = 0
    truncated_results: int = 0
    unknown_tokens: int = 0  # This counts the sampled ids that the tokenizer does not have.
    query_confidence: float | None = None  # This is the lowest probability of a query's token, or 1 with no search.
    greedy: bool = False  # A greedy rollout is not a sample of the policy, so the RL loss leaves it out.
    score: Score | None = None
    decisions: tuple[Decision, ...] = ()  # A decider makes these. In training they go on past the rollout's end.
    asides: tuple[Trajectory, ...] = ()  # A player sampled these on the side. They count as cost, and are not trained.

    @property
    def branches(self) -> list[Trajectory]:
        """Returns the rollouts that were sampled to make this one: each decision's draft, or else just itself."""
        return [decision.draft for decision in self.decisions] or [self]

    @property
    def confidence(self) -> float | None:
        """Returns the estimated probability that the last draft is right, whether the agent answered or abstained."""
        return next((d.confidence for d in self.decisions if d.action is not Action.SEARCH), None)

    @property
    def turns(self) -> list[Turn]:
        turns, written = [], list[Span]()
        for span in self.spans:
            if span.author is Author.POLICY:
                written.append(span)
            elif span.author is not Author.TEMPLATE:
                turns.append(Turn(tuple(written), span))
                written = []
        return [*turns, Turn(tuple(written), None)] if written else turns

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

    lead: Tokens  # Both branches write these tokens first, such as `<`.
    answer: int
    search: int
    log_odds: float  # These are the policy's log-odds of answering.
    temperature: float  # The log-odds, and the log-probs of the thought and the draft, were taken at this temperature.


@dataclass(frozen=True)
class Decision:
    """A decision is a point in a rollout where the agent could answer, search or abstain."""

    spans: tuple[Span, ...]  # This is the rollout so far, which ends in a thought.
    draft: Trajectory  # This is the branch that answers here.
    fork: Fork | None = None  # It is None where the rollout broke off, and there was nothing to decide.
    may_search: bool = False
    repeated_query: Span | None = None  # The policy drafted a query that it had already made, so it may not search.
    # A decider fills in the rest.
    action: Action = Action.ANSWER
    confidence: float | None = None  # This is the probability that the draft is right.
    values: Mapping[Action, float] = field(default_factory=dict, hash=False)  # These are each action's expected return.
    features: tuple[float, ...] = ()  # The estimates were computed from these.
    search_chance: float = 0.0  # The search is rolled out with this probability: 1 if chosen, else for exploration.


class Decider(Protocol):
    @property
    def temperature(self) -> float | None:
        """Returns the temperature at which the decider needs its log-probs, if it needs any."""

    def decide(self, question: Question, earlier: Sequence[Decision], decision: Decision) -> Decision:
        """Returns the decision with its action and estimates. `earlier` are those on the way to it."""


@dataclass(frozen=True)
class Group:
    """A group holds the rollouts of one question under one prompt, as in GRPO."""

    index: int  # This is the question's index in its batch, which tells apart two visits to one question.
    question: Question
    variant: str
    trajectories: tuple[Trajectory, ...]
    redraws: int = 0
    frozen: bool = False  # A frozen group was sampled once before training, by `frozen.model`.

    def __post_init__(self) -> None:
        object.__setattr__(self, "variant", variant_name(self.variant))

    @property
    def search_enabled(self) -> bool:
        return self.variant != NO_SEARCH

    @property
    def outcomes(self) -> list[Outcome]:
        return [trajectory.outcome for trajectory in self.trajectories]
