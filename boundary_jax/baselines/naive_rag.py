"""Naive RAG searches once, with the question as its query, and then answers."""

from dataclasses import dataclass

from boundary_jax.rewards.baselines import EmGrpo
from boundary_jax.rewards.method import State
from boundary_jax.rollout.episode import Coroutine, Episode, Player
from boundary_jax.trajectory import Trajectory


def search_once(episode: Episode) -> Coroutine[Trajectory]:
    state = yield from episode.search_for(episode.start(), episode.task.question.text)
    return (yield from episode.answer((yield from episode.think(state))))


@dataclass(frozen=True, kw_only=True)
class NaiveRag(EmGrpo):
    def player(self, state: State, training: bool = False) -> Player:
        return lambda episode: search_once(episode) if episode.task.may_search else episode.play()
