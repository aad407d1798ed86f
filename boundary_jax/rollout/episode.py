"""This module holds a rollout's immutable state, and the steps that lead from one state to the next.

A state is little more than its spans, so any saved rollout can be cut after a span and continued from there.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from boundary_jax.engines.engine import Completion, Finish, Inspect, Request, Sampling
from boundary_jax.errors import InputError
from boundary_jax.protocol import ANSWER_END, Call
from boundary_jax.rewards.answers import against_golds
from boundary_jax.rollout.environment import Environment
from boundary_jax.trajectory import NO_SEARCH, Author, Ending, Passage, Question, Span, Tokens, Trajectory

THINK, THINK_END = "<think>", "</think>"
THOUGHT, FORK, DRAFT, QUERY = range(1, 5)  # These are the parts of a turn, and each has its own seed.
_BLANK = "BLANK"

# A coroutine yields what it needs, and is sent the answer: a Completion for a Request, passages for a query, a tool's
# text for a Call, and an Inspection for an Inspect.
type Coroutine[T] = Generator[Request | str | Call | Inspect, Any, T]
type Player = Callable[[Episode], Coroutine[Trajectory]]  # A player leads an episode from its start to its end.


@dataclass(frozen=True)
class Task:
    question: Question
    variant: str  # This names its prompt.
    seed: tuple[int, ...]
    prefix: tuple[Span, ...] = ()  # It branches from these first spans of an earlier rollout of the question.
    opening: str = ""  # The policy is made to write this text first.
    greedy: bool = False  # It is decoded greedily, with log-probs at the sampling's temperature.
    entropy_over: int = 0  # Above 0, its spans get entropies over this many of the likeliest tokens.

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
    call: Call | None = None  # This must be answered before the next turn.
    ending: Ending | None = None

    @property
    def query(self) -> str | None:
        return self.call.query if self.call else None

    @property
    def turn_text(self) -> str:
        return "".join(span.text for span in self.spans[self.turn_start :])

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

    @property
    def answer_opening(self) -> str:
        return self.env.protocol.write_answer(_BLANK).partition(_BLANK)[0].rstrip()

    @property
    def search_opening(self) -> str:
        return self.env.protocol.write_search(_BLANK).partition(_BLANK)[0]

    def aside(self, variant: str, text: str | None = None, number: int = 0) -> Episode:
        """Returns an episode in a fresh context, under another prompt and perhaps with `text` as its question.

        A long `text` takes its room from the response, and one that leaves none is cut.
        """
        env, question = self.env, self.task.question
        if text is not None:
            room = env.max_prompt_tokens + env.max_response_tokens
            spare = max(
                0, room - min(env.max_turn_tokens, room // 4) - len(env.prompt(Question("", "", ()), variant)) - 8
            )
            if len(ends := env.tokenizer.token_ends(text)) > spare:
                text = text[: ends[spare - 1]] if spare else ""
            question, env = Question(question.id, text, ()), replace(env, max_prompt_tokens=room)
            env = replace(
                env, max_response_tokens=min(env.max_response_tokens, room - len(env.prompt(question, variant)))
            )
        return replace(self, env=env, task=Task(question, variant, (*self.task.seed, 1 << 30, number)))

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
        if state.turn_text.endswith(self.env.protocol.stops):  # The whole turn was forced.
            return self._end_turn(state)
        request = self.request(state, *part)
        return self.step(state, request, (yield request))

    def think(self, state: State) -> Coroutine[State]:
        """Returns the state after a thought. The rollout has ended there if the policy never closed the thought."""
        if (state := self.open_thought(state)).ending:
            return state
        request = self.request(state, THOUGHT, stop=(THINK_END, *self.env.protocol.stops))
        completion: Completion = yield request
        after = self.write(state, request, completion)
        if after.spans[-1].text.endswith(THINK_END):
            return after
        return replace(after, ending=self.step(state, request, completion).ending or Ending.NO_ACTION)

    def open_thought(self, state: State) -> State:
        is_open = state.spans and state.spans[-1].text.rstrip().endswith(THINK)  # A chat template may have opened it.
        return state if is_open else self.force(state, THINK)

    def answer(self, state: State) -> Coroutine[Trajectory]:
        """The policy is made to answer now."""
        if not (state := self.force(state, self.answer_opening)).ending:
            request = self.request(state, DRAFT)
            completion: Completion = yield request
            ending = self.step(state, request, completion).ending or Ending.NO_ACTION
            state = replace(self.write(state, request, completion), ending=ending)
        return self.trajectory(state)

    def search_for(self, state: State, query: str) -> Coroutine[State]:
        """The policy is made to search for `query` now, after an empty thought if it has had none."""
        if THINK_END not in state.turn_text:
            state = self.force(self.open_thought(state), THINK_END)
        # The query may be a user's text, in which no tag or control token may act as one.
        state = self.force(state, self.env.protocol.write_search(" ".join(query.replace("<", " ").split())))
        return (yield from self.search((yield from self.write_turn(state))))

    def search(self, state: State) -> Coroutine[State]:
        """Makes the search or other call that the state asks for, if any."""
        if state.call is None:
            return state
        if state.query is not None:
            passages: Sequence[Passage] = (yield state.query) if state.query else []
            return self.reply(state, self.env.result(passages, state.query))
        known = state.call.tool in self.env.tools
        text = (yield state.call) if known else "Error: that is not a valid call of one of the tools."
        return self.reply(state, self.env.tool_result(text))

    def reply(self, state: State, result: Span) -> State:
        """Answers the state's call with this result block, and starts the next turn."""
        return self._next_turn(replace(state, call=None), result)

    def start(self) -> State:
        opening = self.env.tokenizer.reply_opening
        spans = self.task.prefix or ((Span(Author.TEMPLATE, opening),) if opening else ())
        if any(span.text and not span.tokens and span.author is not Author.TEMPLATE for span in spans):
            raise InputError("a rollout cannot branch from spans that were read from text, since they have no tokens")
        inserted = [n for n, span in enumerate(spans, start=1) if span.author is not Author.POLICY]
        turns = sum(span.author not in (Author.POLICY, Author.TEMPLATE) for span in spans)
        prompt = self.env.prompt(self.task.question, self.task.variant)
        state = State(prompt, spans, turns, max(inserted, default=0))
        if any(span.text.endswith(self.env.protocol.stops) for span in spans[state.turn_start :]):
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

    def request(self, state: State, *part: int, stop: tuple[str, ...] | None = None) -> Request:
        """Returns the request that continues `state`. `part` tells apart the seeds of several requests in one turn."""
        seed, limit = (*self.task.seed, state.turn, *part), self._tokens_left(state)
        stop, top = self.env.protocol.stops if stop is None else stop, self.task.entropy_over
        return Request(self.rollout, state.context, limit, stop, seed, self.sampling, len(state.prompt), (), top)

    def write(self, state: State, request: Request, completion: Completion) -> State:
        """Appends the completion as a span. Its text ends at the stop string, but its ids keep the last token."""
        ended = completion.finish is Finish.END_OF_TURN
        text = self.env.tokenizer.decode(completion.tokens[:-1] if ended else completion.tokens)
        text = text[: min((text.index(stop) + len(stop) for stop in request.stop if stop in text), default=None)]
        entropies = tuple(
            -sum(math.exp(logprob) * logprob for logprob in top) / math.log(self.env.tokenizer.size)
            for top in completion.top_logprobs
        )
        span = Span(
            Author.POLICY, text, completion.tokens, completion.logprobs, origin=request.seed, entropies=entropies
        )
        return replace(state.extended(span), weight_version=completion.weight_version)

    def step(self, state: State, request: Request, completion: Completion) -> State:
        """Ends a turn with the completion. The new state has ended, makes a call, or starts the next turn."""
        state = self.write(state, request, completion)
        return replace(state, ending=Ending.LENGTH) if completion.finish is Finish.LENGTH else self._end_turn(state)

    def _end_turn(self, state: State) -> State:
        text, hint = state.turn_text, self.env.protocol.hint
        if text.endswith(ANSWER_END):
            return replace(state, ending=Ending.ANSWER)
        call = self.env.protocol.call_in(text) if self.task.may_search else None
        if call is None and not hint:
            return replace(state, ending=Ending.NO_ACTION)
        if state.turn >= self.env.max_searches:
            return replace(state, ending=Ending.BUDGET)
        if call is not None:
            return replace(state, call=call)
        if self.task.may_search and hint:
            return self._next_turn(state, Span(Author.NOTICE, hint, self.env.tokenizer.encode_reply(hint, "", "")))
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
        """Returns the log-probs of the tokens that lie wholly inside the turn's query."""
        text, logprobs, characters = self.offsets(turn)
        before, _, after = self.env.protocol.write_search(_BLANK).partition(_BLANK)
        end, counts = text.rfind(after), range(len(logprobs) + 1)
        first = bisect.bisect_left(counts, text.rfind(before, 0, end) + len(before), key=characters)
        return logprobs[first : bisect.bisect_right(counts, end, first, key=characters) - 1]

    def offsets(self, spans: Sequence[Span]) -> tuple[str, list[float], Callable[[int], int]]:
        """Returns the spans' text, each token's log-prob, and a function from a count of tokens to their characters."""
        tokens = [token for span in spans for token in span.tokens]
        logprobs = [value for span in spans for value in span.logprobs or [0.0] * len(span.tokens)]
        decode = self.env.tokenizer.decode
        return decode(tokens), logprobs, lambda count: len(decode(tokens[:count]))
