"""This module holds a rollout's immutable state, and the steps that lead from one state to the next.

A state is little more than its spans, so any saved rollout can be cut after a span and continued from there.
"""

import bisect
import itertools
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from boundary_jax.engines.engine import Completion, Finish, Request, Sampling
from boundary_jax.errors import InputError
from boundary_jax.protocol import ANSWER_END, SEARCH_END, query_of
from boundary_jax.rewards.answers import against_golds
from boundary_jax.rollout.environment import Environment
from boundary_jax.trajectory import NO_SEARCH, Author, Ending, Passage, Question, Span, Tokens, Trajectory

STOPS = (SEARCH_END, ANSWER_END)

# A coroutine yields what it needs. A Request is answered with its Completion, and a query with its passages.
type Coroutine[T] = Generator[Request | str, Any, T]


@dataclass(frozen=True)
class Task:
    question: Question
    variant: str  # This names its prompt.
    seed: tuple[int, ...]
    prefix: tuple[Span, ...] = ()  # It branches from these first spans of an earlier rollout of the question.
    opening: str = ""  # The policy is made to write this text first.
    greedy: bool = False  # It is decoded greedily, with log-probs at the sampling's temperature.

    @property
    def may_search(self) -> bool:
        return self.variant != NO_SEARCH


@dataclass(frozen=True)
class State:
    prompt: Tokens
    spans: tuple[Span, ...]
    turn: int  # This many turns are complete.
    turn_start: int  # This is the index of the first span of the turn that is being written.
    weight_version: int = 0
    query: str | None = None  # This search must be answered before the next turn.
    ending: Ending | None = None

    @property
    def context(self) -> Tokens:
        return self.prompt + tuple(token for span in self.spans for token in span.tokens)

    def extended(self, span: Span) -> State:
        return replace(self, spans=(*self.spans, span))


@dataclass(frozen=True)
class Episode:
    """An episode applies one rollout's rules. A request extends the last by exactly the ids sampled and inserted."""

    env: Environment
    task: Task
    sampling: Sampling
    rollout: int  # This is its id in the scheduler.

    def play(self) -> Coroutine[Trajectory]:
        """The policy writes every turn itself, after the task's opening."""
        state = self.force(self.start(), self.task.opening)
        while not state.ending:
            state = yield from self.search((yield from self.write_turn(state)))
        return self.trajectory(state)

    def write_turn(self, state: State, *part: int) -> Coroutine[State]:
        """The policy writes the rest of its turn."""
        if state.ending:
            return state
        request = self.request(state, *part)
        return self.step(state, request, (yield request))

    def search(self, state: State) -> Coroutine[State]:
        """Makes the search that the state asks for, if any."""
        if state.query is None:
            return state
        passages: Sequence[Passage] = (yield state.query) if state.query else []
        return self._next_turn(replace(state, query=None), self.env.result(passages, state.query))

    def start(self) -> State:
        opening = self.env.tokenizer.reply_opening
        spans = self.task.prefix or ((Span(Author.TEMPLATE, opening),) if opening else ())
        if any(span.text and not span.tokens and span.author is not Author.TEMPLATE for span in spans):
            raise InputError("a rollout cannot branch from spans that were read from text, since they have no tokens")
        inserted = [n for n, span in enumerate(spans, start=1) if span.author is not Author.POLICY]
        turns = sum(span.author in (Author.SEARCH, Author.NOTICE) for span in spans)
        prompt = self.env.prompt(self.task.question, self.task.variant)
        state = State(prompt, spans, turns, max(inserted, default=0))
        if any(span.text.endswith(STOPS) for span in spans[state.turn_start :]):
            raise InputError(
                "a rollout cannot branch from the end of a turn; cut it before the turn or after its result"
            )
        return self._if_it_fits(state, state)

    def force(self, state: State, text: str) -> State:
        """The policy is made to write `text`, which carries no loss."""
        if state.ending or not text:
            return state
        return self._if_it_fits(state, state.extended(Span(Author.POLICY, text, self.encode(state, text), forced=True)))

    def encode(self, state: State, text: str) -> Tokens:
        """Returns the ids that continue `state` with `text`. A token such as `><` may have begun it already."""
        begun = ""
        if last := state.spans[state.turn_start :][-1:]:
            begun = self.env.tokenizer.decode(last[0].tokens)[len(last[0].text) :].lstrip()
        return self.env.tokenizer.encode(text.removeprefix(begun))

    def request(self, state: State, *part: int, stop: tuple[str, ...] = STOPS) -> Request:
        """Returns the request that continues `state`. `part` tells apart the seeds of several requests in one turn."""
        seed, limit = (*self.task.seed, state.turn, *part), self._tokens_left(state)
        return Request(self.rollout, state.context, limit, stop, seed, self.sampling, len(state.prompt))

    def write(self, state: State, request: Request, completion: Completion) -> State:
        """Appends the completion as a span. Its text ends at the stop string, but its ids keep the last token."""
        ended = completion.finish is Finish.END_OF_TURN
        text = self.env.tokenizer.decode(completion.tokens[:-1] if ended else completion.tokens)
        text = text[: min((text.index(stop) + len(stop) for stop in request.stop if stop in text), default=None)]
        span = Span(Author.POLICY, text, completion.tokens, completion.logprobs, origin=request.seed)
        return replace(state.extended(span), weight_version=completion.weight_version)

    def step(self, state: State, request: Request, completion: Completion) -> State:
        """Ends a turn with the completion. The new state has ended, asks for a search, or starts the next turn."""
        state, protocol = self.write(state, request, completion), self.env.protocol
        text = "".join(span.text for span in state.spans[state.turn_start :])
        if completion.finish is Finish.LENGTH:
            return replace(state, ending=Ending.LENGTH)
        if text.endswith(ANSWER_END):
            return replace(state, ending=Ending.ANSWER)
        query = query_of(text) if self.task.may_search else None
        if query is None and protocol.hint is None:
            return replace(state, ending=Ending.NO_ACTION)
        if state.turn >= self.env.max_searches:
            return replace(state, ending=Ending.BUDGET)
        if query is not None:
            return replace(state, query=query)
        if self.task.may_search and protocol.hint:
            return self._next_turn(state, Span(Author.NOTICE, protocol.hint, self.env.tokenizer.encode(protocol.hint)))
        return self._next_turn(state)

    def trajectory(self, state: State) -> Trajectory:
        spans = state.spans
        runs = [tuple(run) for _, run in itertools.groupby(spans, lambda span: span.author)]
        asking = [turn for turn, after in itertools.pairwise(runs) if after[0].author is Author.SEARCH]
        return Trajectory(
            outcome=against_golds(self.env.protocol.parse(spans), self.task.question.golds),
            spans=spans,
            prompt=state.prompt,
            ending=state.ending,
            weight_version=state.weight_version,
            greedy=self.sampling.greedy,
            truncated_results=sum(span.truncated for span in spans),
            unknown_tokens=sum(self.env.tokenizer.count_unknown(span.tokens) for span in spans if span.sampled),
            query_confidence=math.exp(min([0.0, *itertools.chain(*map(self._query_logprobs, asking))])),
        )

    def _next_turn(self, state: State, *inserted: Span) -> State:
        spans = state.spans + inserted
        return self._if_it_fits(state, replace(state, spans=spans, turn=state.turn + 1, turn_start=len(spans)))

    def _tokens_left(self, state: State) -> int:
        lengths = [len(span.tokens) for span in state.spans]
        in_turn = sum(lengths[state.turn_start :])
        return min(self.env.max_turn_tokens - in_turn, self.env.max_response_tokens - sum(lengths))

    def _if_it_fits(self, before: State, after: State) -> State:
        return after if self._tokens_left(after) > 0 else replace(before, ending=Ending.LENGTH)

    def _query_logprobs(self, turn: Sequence[Span]) -> list[float]:
        """Returns the log-probs of the tokens that lie wholly between the turn's search tags."""
        tokens = [token for span in turn for token in span.tokens]
        logprobs = [value for span in turn for value in span.logprobs or [0.0] * len(span.tokens)]

        def characters(count: int) -> int:
            return len(self.env.tokenizer.decode(tokens[:count]))

        text, counts = self.env.tokenizer.decode(tokens), range(len(tokens) + 1)
        end = text.rfind(SEARCH_END)
        first = bisect.bisect_left(counts, text.rfind("<search>", 0, end) + len("<search>"), key=characters)
        return logprobs[first : bisect.bisect_right(counts, end, first, key=characters) - 1]
