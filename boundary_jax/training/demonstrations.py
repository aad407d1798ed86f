"""The warm start's demonstrations are scripted rollouts, built from training questions and real retrieval.

They show how to draft an answer before every action, and how to read. Whether to search, answer or abstain is left to
chance, so they say nothing of the model's boundary.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from boundary_jax.errors import InputError
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rewards.answers import holds_answer
from boundary_jax.rollout.environment import Environment
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Author, Question, Span, Tokens

_NO_SEARCH_PROMPT = 0.08
_SEARCHES = (0.2, 0.72, 0.08)  # These are the chances of 0, 1 and 2. Reading is the hard skill, so most search.
_ABSTAINS = 0.12
# A model that is often shown to keep its draft stops reading. So most first drafts are a similar question's answer,
# and most demonstrations take a question whose search finds the right one.
_RIGHT_DRAFT = 0.25
_MUST_FIND = 0.7
_NEIGHBOURS = 8


@dataclass(frozen=True)
class Demonstration:
    question: Question
    prompt: Tokens
    spans: tuple[Span, ...]


class _Script(NamedTuple):
    """A script says what a demonstration will do. It is drawn before its question is."""

    variant: str
    searches: int
    abstains: bool
    right_draft: bool
    must_find: bool


def demonstrations(
    questions: Sequence[Question], envs: Sequence[Environment], retriever: Retriever, count: int, seed: int
) -> list[Demonstration]:
    """Returns demonstrations that take the environments in turn. A question recurs only when all have been tried."""
    rng, is_plain = random.Random(seed), envs[0].tokenizer.is_plain
    usable = sorted((q for q in questions if q.golds and all(map(is_plain, (q.text, *q.golds)))), key=lambda q: q.text)
    if count and not usable:
        raise InputError("the warm start has nothing to demonstrate: no training question has a gold in plain text")
    supply, written = itertools.cycle(rng.sample(range(len(usable)), len(usable))), []
    for env in itertools.islice(itertools.cycle(envs), count):
        script = _draw_script(rng, env.max_searches)
        tries = (
            _write(script, usable[n], rng.choice(usable[max(0, n - _NEIGHBOURS) : n + _NEIGHBOURS]), env, retriever)
            for n in itertools.islice(supply, len(usable))
        )
        if (demonstration := next(filter(None, tries), None)) is None:
            raise InputError(
                "the warm start cannot demonstrate reading: for no training question does "
                "retrieval.corpus return a gold answer in a rollout within the token limits"
            )
        written.append(demonstration)
    return written


def _draw_script(rng: random.Random, max_searches: int) -> _Script:
    enabled = rng.random() >= _NO_SEARCH_PROMPT
    searches = min(rng.choices(range(len(_SEARCHES)), _SEARCHES)[0], max_searches) * enabled
    abstains, right_draft, must_find = (rng.random() < chance for chance in (_ABSTAINS, _RIGHT_DRAFT, _MUST_FIND))
    return _Script(
        SEARCH if enabled else NO_SEARCH, searches, abstains and enabled, right_draft, must_find and searches > 0
    )


def _write(
    script: _Script, question: Question, similar: Question, env: Environment, retriever: Retriever
) -> Demonstration | None:
    """Returns None if the question does not suit the script, or the policy could not validly write the rollout."""
    draft, words = (question if script.right_draft else similar).golds[0], question.text.split()
    spans: list[Span] = []
    turn_lengths = []

    def write_turn(action: str, ending: Tokens = ()) -> None:
        # A wrong guess is only context: the model learns to recall right answers alone, and then to keep its draft.
        pieces = {"<think>": False, f" {draft}": not spans and draft not in question.golds}
        turn = [Span(Author.POLICY, text, env.tokenizer.encode(text), forced=wrong) for text, wrong in pieces.items()]
        turn.append(Span(Author.POLICY, f"</think>{action}", env.tokenizer.encode(f"</think>{action}") + ending))
        turn_lengths.append(sum(len(span.tokens) for span in turn))
        spans.extend(turn)

    for query in (question.text, " ".join(words[len(words) // 3 :]))[: script.searches]:
        write_turn(env.protocol.write_search(query))
        spans.append(env.result(retriever.search([query], env.top_k)[0], query))
        draft = _gold_in(spans[-1], question) or draft
    write_turn(
        env.protocol.write_answer(env.protocol.abstention if script.abstains else draft), (env.tokenizer.end_of_turn,)
    )

    fits = max(turn_lengths) <= env.max_turn_tokens and sum(len(s.tokens) for s in spans) <= env.max_response_tokens
    missed = script.must_find and not any(_gold_in(span, question) for span in spans)
    if missed or not (fits and env.protocol.parse(spans).valid):
        return None
    return Demonstration(question, env.prompt(question, script.variant), tuple(spans))


def _gold_in(result: Span, question: Question) -> str | None:
    """Returns the first gold answer that the result's passages hold as whole words."""
    text = " ".join(f"{passage.title} {passage.text}" for passage in result.search.passages) if result.search else ""
    return next((gold for gold in question.golds if holds_answer(text, gold)), None)
