"""Two dials steer a trained agent: `max_error` withholds doubtful answers, and `search_cost` saves searches."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from boundary_jax.errors import InputError
from boundary_jax.evaluation.calibration import Calibration, Cost, goes_on, is_given
from boundary_jax.evaluation.drafts import ANSWER_PROBABILITY, from_memory, has_critic, own_rollout
from boundary_jax.rewards.counterfactual import CriticDecider
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.deciding import play_deciding
from boundary_jax.rollout.episode import Coroutine, Episode, Player
from boundary_jax.rollout.scheduler import play
from boundary_jax.trajectory import Action, Decision, Question, Trajectory

UNCALIBRATED = "this agent has no calibration; make one with `boundary-jax calibrate`"


def check_dials(max_error: object, search_cost: object) -> None:
    def is_number(value: Any, low: float, high: float) -> bool:
        return not isinstance(value, bool) and isinstance(value, int | float) and low <= value < high

    if max_error is not None and not is_number(max_error, math.ulp(0), 1):
        raise InputError(f"max_error must be a share above 0 and below 1, such as 0.05; got {max_error!r:.60}")
    if search_cost is not None and not is_number(search_cost, 0, 1e6):
        raise InputError(f"search_cost must be a number from 0, in right answers; got {search_cost!r:.60}")


@dataclass(frozen=True)
class _Careful:
    """This decider searches where any of its own would, or where the calibrated confidence is below the threshold."""

    deciders: Sequence[CriticDecider]
    calibration: Calibration
    threshold: float

    @property
    def temperature(self) -> float | None:
        return self.deciders[0].temperature

    def decide(self, question: Question, earlier: Sequence[Decision], decision: Decision) -> Decision:
        for decider in self.deciders:
            decision = self.calibration.corrected(decider.decide(question, earlier, decision))
            if goes_on(decision, self.threshold):
                return replace(decision, action=Action.SEARCH, search_chance=1.0)
        return decision


class Dials:
    def __init__(self, agent: Agent, calibration: Calibration | None = None, lacking: str = UNCALIBRATED) -> None:
        """`lacking` says why there is no calibration."""
        self.calibration, self._agent, self._lacking = calibration, agent, lacking
        self.critic: Any = agent.decider if has_critic(agent) else None
        self._decider = functools.lru_cache(32)(lambda cost: (calibration or Calibration()).decider(self.critic, cost))

    def cost(self, search_cost: Cost) -> Cost:
        """Returns None for the cost that the agent has anyway."""
        return None if self.critic and search_cost == self.critic.critic.search_cost else search_cost

    def player(self, max_error: float | None = None, search_cost: Cost = None) -> Player:
        """Returns what plays rollouts under these dials. Each gets a confidence, if the engine gives any signal."""
        check_dials(max_error, search_cost)
        cost = self.cost(search_cost)
        if not self.calibration and (max_error or (cost is not None and not self.critic)):
            raise InputError(f"{'max_error' if max_error else 'search_cost'} needs a calibration, and {self._lacking}")
        if not (self.calibration or self.critic):
            return functools.partial(self._if_searching, self._play_uncalibrated)
        threshold = self._threshold(max_error, cost) if max_error else 0.0
        decider = _Careful([self._decider(cost)], self.calibration or Calibration(), threshold)
        player = functools.partial(self._play, decider, recalls_first=cost is not None)
        return functools.partial(self._if_searching, player)

    def explorer(self, costs: Sequence[float]) -> Player:
        """Returns what plays every draft that any threshold could reach, at the agent's own cost or one of these."""

        def both_drafts(episode: Episode) -> Coroutine[Trajectory]:
            drafts = (yield from from_memory(episode)), (yield from own_rollout(self._agent, episode))
            return replace(drafts[-1].draft, decisions=drafts)

        if not self.critic:
            return both_drafts
        decider = _Careful([self._decider(cost) for cost in (None, *costs)], Calibration(), math.inf)
        return functools.partial(play_deciding, decider=decider)

    def _threshold(self, max_error: float, cost: Cost) -> float:
        assert self.calibration
        if cost not in (costs := dict.fromkeys(point.search_cost for point in self.calibration.points)):
            listed = ", ".join(f"{other:g}" for other in costs if other is not None) or "no value"
            raise InputError(
                f"with max_error, search_cost is certified unset or at {listed}; "
                f"for {cost:g}, calibrate again with --search_costs"
            )
        if not (point := self.calibration.best_point(max_error, cost)):
            lowest = min(point.bound for point in self.calibration.points if point.search_cost == cost)
            needed = self.calibration.questions_needed(max_error, cost)
            advice = f"about {needed:,} questions would be needed" if needed else "more questions would not help"
            raise InputError(f"max_error={max_error:g} is not certified: the lowest is {lowest:.3f}, and {advice}")
        return point.threshold

    def _if_searching(self, player: Player, episode: Episode) -> Coroutine[Trajectory]:
        """A task that may not search is a probe of memory, which no dial steers."""
        return player(episode) if episode.task.may_search else play(episode, self._agent.decider, None)

    def _play(self, decider: _Careful, episode: Episode, recalls_first: bool) -> Coroutine[Trajectory]:
        if self.critic:
            rollout = yield from play_deciding(episode, decider)
        else:
            rollout = yield from self._play_drafts(decider, episode, recalls_first)
        *earlier, last = rollout.decisions
        if not rollout.outcome.answered or is_given(last, decider.threshold):
            return rollout
        outcome = replace(rollout.outcome, answer=episode.env.protocol.abstention, abstained=True)
        return replace(rollout, outcome=outcome, decisions=(*earlier, replace(last, action=Action.ABSTAIN)))

    def _play_drafts(self, decider: _Careful, episode: Episode, recalls_first: bool) -> Coroutine[Trajectory]:
        question, decisions = episode.task.question, []
        if recalls_first:
            decisions.append(decider.decide(question, [], (yield from from_memory(episode))))
        if not decisions or decisions[0].action is Action.SEARCH:
            own = yield from own_rollout(self._agent, episode)
            decisions.append(decider.decide(question, [own], own))  # It is the second draft, with or without a first.
        return replace(decisions[-1].draft, decisions=tuple(decisions))

    def _play_uncalibrated(self, episode: Episode) -> Coroutine[Trajectory]:
        """The confidence is the probability of the answer's tokens."""
        decision = yield from own_rollout(self._agent, episode)
        rollout = decision.draft
        if rollout.decisions or not (
            rollout.outcome.answered and any(span.logprobs for span in rollout.turns[-1].spans)
        ):
            return rollout
        return replace(rollout, decisions=(replace(decision, confidence=decision.features[ANSWER_PROBABILITY]),))
