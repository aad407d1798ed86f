"""Adaptive-RAG (arXiv 2403.14403) routes a question to no search, one search, or IRCoT. Only its router learns."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from boundary_jax.baselines.naive_rag import search_once
from boundary_jax.protocol import last_block
from boundary_jax.rewards.answers import normalize
from boundary_jax.rewards.baselines import EmGrpo
from boundary_jax.rewards.method import Draw, Signal, State
from boundary_jax.rollout.episode import Coroutine, Episode, Player
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Group, Question, Trajectory

ROUTES = (NO_SEARCH, "single", "multi")  # These go from the cheapest to the dearest.
_PRIOR = ""  # This key of a route's counts holds its number of questions.


def ircot(episode: Episode) -> Coroutine[Trajectory]:
    """It searches with the question, and then with each thought, until the policy goes on from one to its answer."""
    state, query = (yield from episode.think(episode.start())), episode.task.question.text
    while True:
        state = yield from episode.think((yield from episode.search_for(state, query)))
        if (yield from episode.write_turn(state)).query is None:
            return (yield from episode.answer(state))
        query = last_block(state.turn_text, "think") or ""


def label(question: Question, right: Mapping[str, bool]) -> str:
    """Returns the cheapest route that was right, or else the one that the question's number of hops suggests."""
    hops = max(len(question.supporting_titles), len(question.evidence))
    return next((route for route in ROUTES if right[route]), "multi" if hops > 1 else "single")


def route(counts: Mapping[str, Mapping[str, int]], question: str) -> str:
    """Returns the likeliest route under multinomial naive Bayes on the question's words, with add-one smoothing."""
    words = [word for word in normalize(question).split() if any(word in seen for seen in counts.values())]
    vocabulary = len(set().union(*counts.values())) - 1

    def log_likelihood(name: str) -> float:
        seen = counts[name]
        total = sum(seen.values()) - seen[_PRIOR] + vocabulary
        return math.log(seen[_PRIOR]) + sum(math.log((seen.get(word, 0) + 1) / total) for word in words)

    return max(sorted(counts), key=log_likelihood, default="single")


@dataclass(frozen=True, kw_only=True)
class AdaptiveRag(EmGrpo):
    def prompts(self) -> Mapping[str, str]:
        return {"single": SEARCH, "multi": SEARCH}

    def initial_state(self) -> State:
        return {**super().initial_state(), "counts": {}}

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        return [] if groups else [Draw(n, name, 1, greedy=True) for n in range(len(questions)) for name in ROUTES]

    def player(self, state: State, training: bool = False) -> Player:
        def play(episode: Episode) -> Coroutine[Trajectory]:
            task = episode.task
            name = route(state["counts"], task.question.text) if task.variant == SEARCH else task.variant
            return {"single": search_once, "multi": ircot}.get(name, lambda _: episode.aside(NO_SEARCH).play())(episode)

        return play

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        labels = self._labels(groups)
        return [Signal(self.scores(group), labels.get(group.index), reinforce=False) for group in groups]

    def remember(self, state: State, groups: Sequence[Group]) -> State:
        counts, questions = (
            {name: Counter(seen) for name, seen in state["counts"].items()},
            {g.index: g for g in groups},
        )
        for index, name in self._labels(groups).items():
            counts.setdefault(name, Counter()).update([_PRIOR, *normalize(questions[index].question.text).split()])
        return {**state, "counts": counts}

    def _labels(self, groups: Sequence[Group]) -> dict[int, str]:
        right = {(group.index, group.variant): self.scores(group)[0] == 1 for group in groups}
        whole = [group for group in groups if all((group.index, name) in right for name in ROUTES)]
        return {g.index: label(g.question, {name: right[g.index, name] for name in ROUTES}) for g in whole}
