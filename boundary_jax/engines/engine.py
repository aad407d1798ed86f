"""This is the interface between the search episode and whatever samples its tokens."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from boundary_jax.rules import Positive, PositiveShare
from boundary_jax.trajectory import Tokens

if TYPE_CHECKING:  # The episode runs on any engine, with or without JAX.
    from boundary_jax.model.weights import Weights


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy.
    top_p: PositiveShare = 1.0
    top_k: int = 0  # 0 keeps every token.
    repetition_penalty: Positive = 1.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


GREEDY = Sampling(temperature=0.0)


@dataclass(frozen=True)
class Request:
    """A request is for a turn or a part of one. `tokens` is the whole context, of which an engine may cache some."""

    rollout: int
    tokens: Tokens
    max_new_tokens: int
    stop: tuple[str, ...]
    seed: tuple[int, ...]
    sampling: Sampling = GREEDY
    prompt_length: int | None = None  # Requests with one prompt share a prefix. By default all of `tokens` is it.
    watch: Tokens = ()  # The log-probs of these ids are wanted at the first new position, even if none is drawn.
    top_logprobs: int = 0  # The log-probs of this many of the likeliest tokens are wanted at each position.


class Finish(enum.Enum):
    STOP = enum.auto()  # The last token completed a stop string, and may hold more characters.
    END_OF_TURN = enum.auto()  # The last token is an end-of-sequence token.
    LENGTH = enum.auto()


@dataclass(frozen=True)
class Completion:
    rollout: int
    tokens: Tokens
    logprobs: tuple[float, ...]  # They are taken after the temperature, and before top-k and top-p.
    finish: Finish
    weight_version: int
    watched: tuple[float, ...] = ()  # These are the log-probs of the request's `watch`, taken in the same way.
    top_logprobs: tuple[Sequence[float], ...] = ()


@dataclass(frozen=True)
class Inspect:
    """This asks for an `Inspection` of these tokens, which only the JAX engine gives."""

    tokens: Tokens
    last: int = 0  # The entropies of this many of the last tokens are wanted.


class Inspection(NamedTuple):
    """It holds NumPy arrays from one forward pass. Attention is the last layer's."""

    entropies: Any  # [last] Each is that of the distribution which the token came from.
    attention: Any  # [T, T] A row has what one position pays to each, as a mean over the heads.
    received: Any  # [T] This is the most that a token gets from any position, as a mean over the heads.


@dataclass(frozen=True)
class Failure:
    rollout: int
    error: Exception


class WeightReceiver(Protocol):
    """The trainer publishes its weights to one of these. It knows nothing of sampling."""

    def load(self, weights: Weights, version: int) -> object:
        """Takes the weights that are to be sampled from now on."""


class Engine(Protocol):
    """An agent needs only this, so an engine whose weights are fixed need not be a `WeightReceiver`."""

    concurrency: int  # At most this many requests may be in flight.

    def reset(self) -> None:
        """Drops every request, and all that could make the next ones depend on what was sampled before."""

    def submit(self, requests: Sequence[Request]) -> None:
        """Starts the requests. A rollout has at most one in flight."""

    def cancel(self, rollout: int) -> None:
        """Drops the rollout's request, which is then never collected."""

    def collect(self) -> list[Completion | Failure]:
        """Works or waits for a moment, and returns the requests that have ended, if any."""
