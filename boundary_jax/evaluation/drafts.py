"""Any agent is seen here as a series of drafts, each a place where it could stop, with signals of its being right.

An agent with a critic makes them itself. Any other gets two: its answer from memory, and then its own rollout.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from boundary_jax.rewards.counterfactual import CriticDecider
from boundary_jax.rewards.critic import evidence_for
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Coroutine, Episode
from boundary_jax.rollout.scheduler import play
from boundary_jax.trajectory import NO_SEARCH, Decision, Trajectory

ANSWER_PROBABILITY = 1  # This is its index in a draft's features.


def has_critic(agent: Agent) -> bool:
    return isinstance(agent.decider, CriticDecider) and agent.player is None


def from_memory(episode: Episode) -> Coroutine[Decision]:
    rollout = yield from replace(episode, task=replace(episode.task, variant=NO_SEARCH)).play()
    return Decision((), rollout, may_search=True, features=_features(episode, rollout))


def own_rollout(agent: Agent, episode: Episode) -> Coroutine[Decision]:
    rollout = yield from play(episode, agent.decider, agent.player)
    return Decision((), rollout, features=_features(episode, rollout))


def _features(episode: Episode, rollout: Trajectory) -> tuple[float, ...]:
    """Returns as many features as a critic reads. Without log-probs, those that need them are constant."""
    text, logprobs, characters = episode.offsets(rollout.turns[-1].spans if rollout.turns else ())
    counts, inside = range(len(logprobs) + 1), set[int]()
    for start, end in _mentions(text, (rollout.outcome.answer or "").strip()):
        first = bisect.bisect_right(counts, start, key=characters) - 1
        inside.update(range(first, min(len(logprobs), bisect.bisect_left(counts, end, key=characters) + 1)))
    logprobs = logprobs or [0.0]
    answer = sum(logprobs[index] for index in inside) if inside else sum(logprobs)
    probability = (math.exp(answer), math.log1p(max(0, -answer)), math.exp(fmean(logprobs)), math.exp(min(logprobs)))
    searches = rollout.outcome.searches
    values = (searches > 0, *probability, *evidence_for(episode.task.question, rollout), math.log1p(searches), 0)
    return tuple(round(float(value), 4) for value in values)


def _mentions(text: str, answer: str) -> Iterator[tuple[int, int]]:
    """Yields where a turn first writes its answer, which is often in a thought, and where it last does."""
    for start in (text.find(answer), text.rfind(answer)):
        if answer and start >= 0:
            yield start, start + len(answer)
