"""Scripted rollouts for the warm start, built from training questions and real retrieval.

They show how to draft an answer before every action, and how to read. Whether to search, answer or abstain is left to
chance, so they say nothing of the model's boundary.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.errors import InputError
from boundary_jax.protocol import ABSTENTION, SEARCH_END
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rewards.answers import holds_answer
from boundary_jax.rollout.environment import Environment
from boundary_jax.trajectory import Author, Question, Span, Tokens

_NO_SEARCH_PROMPT = 0.08
_SEARCHES = (0.2, 0.72, 0.08)  # The chance of none, one and two. Reading is the hard skill, so most practise it.
_ABSTAINS = 0.12
# The first draft is otherwise a similar question's answer. Were it always right, copying it would replace reading.
_RIGHT_DRAFT = 0.5
_NEIGHBOURS = 8


@dataclass(frozen=True)
class Demonstration:
    question: Question
    prompt: Tokens
    spans: tuple[Span, ...]


def demonstrations(
    questions: Sequence[Question], envs: Sequence[Environment], retriever: Retriever, count: int, seed: int
) -> list[Demonstration]:
    """They take the environments in turn. A question recurs only when all have been tried."""
    rng, is_plain = random.Random(seed), envs[0].tokenizer.is_plain
    usable = sorted((q for q in questions if q.golds and all(map(is_plain, (q.text, *q.golds)))), key=lambda q: q.text)
    supply, written = itertools.cycle(rng.sample(range(len(usable)), len(usable))), []
    for env in itertools.islice(itertools.cycle(envs), count):
        tries = (
            _write(usable[n], usable[max(0, n - _NEIGHBOURS) : n + _NEIGHBOURS], env, retriever, rng)
            for n in itertools.islice(supply, len(usable))
        )
        if (demonstration := next(filter(None, tries), None)) is None:
            raise InputError(
                "the warm start has nothing to demonstrate: no training question has a gold answer "
                "in plain text that fits the rollout's token limits"
            )
        written.append(demonstration)
    results = [(span, shown.question) for shown in written for span in shown.spans if span.search]
    if results and not any(_gold_in(*result) for result in results):
        raise InputError(
            f"the warm start cannot demonstrate reading: none of {len(results)} searches of retrieval.corpus "
            "for a training question returned its gold answer"
        )
    return written


def _write(
    question: Question, similar: Sequence[Question], env: Environment, retriever: Retriever, rng: random.Random
) -> Demonstration | None:
    """Returns None if the policy could not validly write the rollout."""
    search_enabled, words = rng.random() >= _NO_SEARCH_PROMPT, question.text.split()
    searches = min(rng.choices(range(len(_SEARCHES)), _SEARCHES)[0], env.max_searches) * search_enabled
    abstains = search_enabled and rng.random() < _ABSTAINS
    draft = (question if rng.random() < _RIGHT_DRAFT else rng.choice(similar)).golds[0]
    spans: list[Span] = []
    turn_lengths = []

    def write_turn(action: str, ending: Tokens = ()) -> None:
        # A wrong guess is only context: the model learns to recall right answers alone, and then to keep its draft.
        pieces = {"<think>": False, f" {draft}": not spans and draft not in question.golds}
        turn = [Span(Author.POLICY, text, env.tokenizer.encode(text), forced=wrong) for text, wrong in pieces.items()]
        turn.append(Span(Author.POLICY, f"</think>{action}", env.tokenizer.encode(f"</think>{action}") + ending))
        turn_lengths.append(sum(len(span.tokens) for span in turn))
        spans.extend(turn)

    for query in (question.text, " ".join(words[len(words) // 3 :]))[:searches]:
        write_turn(f"<search>{query}{SEARCH_END}")
        spans.append(env.result(retriever.search([query], env.top_k)[0], query))
        draft = _gold_in(spans[-1], question) or draft
    write_turn(env.protocol.write_answer(ABSTENTION if abstains else draft), (env.tokenizer.end_of_turn,))

    fits = max(turn_lengths) <= env.max_turn_tokens and sum(len(s.tokens) for s in spans) <= env.max_response_tokens
    if not (fits and env.protocol.parse(spans).valid):
        return None
    return Demonstration(question, env.prompt(question, search_enabled), tuple(spans))


def _gold_in(result: Span, question: Question) -> str | None:
    """Returns the first gold answer that the result's passages hold as whole words."""
    text = " ".join(f"{passage.title} {passage.text}" for passage in result.search.passages) if result.search else ""
    return next((gold for gold in question.golds if holds_answer(text, gold)), None)
