"""A calibration fits an agent's confidence on some labelled questions, and certifies thresholds on the others.

Every pair of a search cost and a threshold gets a Clopper-Pearson bound on its error. The pairs are fixed before those
other questions are looked at, and share the chance of failure between them (Bonferroni). So all the bounds hold
together, and both dials may be chosen after seeing them.
"""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import scipy

from boundary_jax.errors import InputError
from boundary_jax.rewards.answers import exact_match
from boundary_jax.rewards.counterfactual import CriticDecider
from boundary_jax.rewards.critic import SIGNALS, Critic, Record, fit_logistic
from boundary_jax.trajectory import Action, Decision, Question

FAILURE = 0.05  # This is the chance that any of a calibration's bounds is broken.
SEARCH_COSTS = (0.05, 0.1, 0.2, 0.4)
THRESHOLDS = 20
FIT_SHARE = 0.3
_LEAST_QUESTIONS, _MOST_QUESTIONS = 50, 1 << 20
_PENALTY = 3.0  # It keeps the fit near the agent's own confidence where the questions are few.
_MAX_LOG_ODDS = 8

type Path = tuple[Question, Sequence[Decision]]  # These are a question's drafts, as far as any dial would go.
type Cost = float | None  # None stands for the agent's own way of searching.


class Point(NamedTuple):
    """A point says what one setting of the dials did on the certifying questions."""

    search_cost: Cost
    threshold: float
    answered: int
    wrong: int
    searches: float  # This is the mean over all the questions.
    failure: float = FAILURE  # This is the point's share of `FAILURE`.

    @property
    def bound(self) -> float:
        return upper_bound(self.wrong, self.answered, self.failure)


def upper_bound(wrong: float, answered: float, failure: float) -> float:
    """Returns the one-sided Clopper-Pearson bound, the 1 - failure quantile of Beta(wrong + 1, answered - wrong)."""
    return float(scipy.special.betaincinv(wrong + 1, answered - wrong, 1 - failure)) if wrong < answered else 1.0


def goes_on(decision: Decision, threshold: float) -> bool:
    """The agent searches where it would anyway, and where it would have to withhold what it recalls."""
    if decision.action is not Action.ANSWER:
        return decision.action is Action.SEARCH
    is_doubtful = (decision.confidence or 0) < threshold and not decision.draft.outcome.searches
    return is_doubtful and decision.values.get(Action.SEARCH, 0) > 0


def is_given(decision: Decision, threshold: float) -> bool:
    return (
        decision.action is Action.ANSWER and decision.draft.outcome.answered and (decision.confidence or 0) >= threshold
    )


@dataclass(frozen=True)
class Calibration:
    weights: Sequence[Sequence[float]] = ()  # They correct the log-odds of a draft with no search, and of one with.
    # An agent with no critic gets one, from these records of its two drafts.
    records: Sequence[Sequence[Record]] = ()
    searches_per_rollout: float = 1.0
    points: Sequence[Point] = ()
    certified_on: int = 0
    fitted_on: int = 0

    def decider(self, own: CriticDecider | None, cost: Cost) -> CriticDecider:
        """Returns what chooses to search at this cost. `own` is the agent's critic, if it has one."""
        if own:
            return own if cost is None else replace(own, critic=own.critic.priced(own.critic.wrong_cost, cost))
        return CriticDecider(Critic(self.records, 0.0, (cost or 0) * self.searches_per_rollout, SIGNALS), None)

    def corrected(self, decision: Decision) -> Decision:
        """Returns the decision with its calibrated confidence. A draft with no usable answer keeps its 0."""
        if not (self.weights and decision.confidence):
            return decision
        inputs = _inputs(decision)
        log_odds = inputs[1] + math.sumprod(inputs, self.weights[decision.draft.outcome.searches > 0])
        return replace(decision, confidence=float(scipy.special.expit(log_odds)))

    def best_point(self, max_error: float, cost: Cost) -> Point | None:
        """Returns the certified point that answers most, and of those the one that searches least."""
        certified = [point for point in self.points if point.search_cost == cost and point.bound <= max_error]
        return max(certified, key=lambda point: (point.answered, -point.searches), default=None)

    def questions_needed(self, max_error: float, cost: Cost) -> int | None:
        """Estimates how many questions would certify this error, if they went as these did. None means too many."""
        total, points = self.fitted_on + self.certified_on, [p for p in self.points if p.search_cost == cost]
        for scale in np.geomspace(1, _MOST_QUESTIONS / total, 200):
            if any(upper_bound(p.wrong * scale, p.answered * scale, p.failure) <= max_error for p in points):
                return math.ceil(total * scale)
        return None


def least_questions(max_error: float) -> int:
    """Returns how many questions certify this error for an agent that answers them all, and rightly."""
    return math.ceil(math.log(FAILURE / 2 / THRESHOLDS) / math.log(1 - max_error) / (1 - FIT_SHARE))


def check_enough(questions: int, max_error: float | None) -> None:
    if questions < (needed := max(_LEAST_QUESTIONS, least_questions(max_error) if max_error else 0)):
        aim = (
            f"to certify an error of {max_error:g}" if max_error else f"({least_questions(0.05)} for an error of 0.05)"
        )
        raise InputError(
            f"{questions} questions are too few: even an agent that is never wrong needs {needed} {aim}, "
            "and a real one several times as many"
        )


def calibrate(paths: Sequence[Path], own: CriticDecider | None, costs: Sequence[float], seed: int = 0) -> Calibration:
    shuffled = random.Random(seed).sample(paths, len(paths))
    cut = round(FIT_SHARE * len(paths))
    fitting, certifying = shuffled[:cut], shuffled[cut:]
    calibration = _fit(fitting, own)
    stops = [next(d for d in path if not goes_on(d, 0)) for path in _decided(calibration, fitting, own, None)]
    # The thresholds are spread evenly over the answers, so that each step gives about as many more.
    confidences = [decision.confidence or 0 for decision in stops if is_given(decision, 0)] or [0]
    thresholds = sorted({0.0, *np.quantile(confidences, np.arange(1, THRESHOLDS) / THRESHOLDS).tolist()})
    # The agent's own way of searching gets half of the chance of failure, and the costs share the rest.
    shares: Mapping[Cost, float] = {None: 0.5 if costs else 1.0} | {cost: 0.5 / len(costs) for cost in costs}
    points = replay(calibration, certifying, own, list(itertools.product(shares, thresholds)))
    points = [point._replace(failure=FAILURE * shares[point.search_cost] / len(thresholds)) for point in points]
    return replace(calibration, points=points, certified_on=len(certifying), fitted_on=len(fitting))


def replay(
    calibration: Calibration, paths: Sequence[Path], own: CriticDecider | None, settings: Sequence[tuple[Cost, float]]
) -> list[Point]:
    """Returns what the agent would do on these questions at each search cost and threshold."""
    right = [[_is_right(question, decision) for decision in path] for question, path in paths]
    decided = {cost: _decided(calibration, paths, own, cost) for cost in dict(settings)}
    return [_point(decided[cost], right, cost, threshold) for cost, threshold in settings]


def _fit(paths: Sequence[Path], own: CriticDecider | None) -> Calibration:
    calibration = Calibration()
    if not own:
        records = [[Record(d.features, _is_right(question, d), 1.0) for d in path] for question, path in paths]
        calibration = Calibration((), records, fmean(path[-1].draft.outcome.searches for _, path in paths))
    decided = zip(paths, _decided(calibration, paths, own, 0.0), strict=True)
    drafts = [(d, _is_right(question, d)) for (question, _), path in decided for d in path if d.confidence]
    weights = []
    for searched in (False, True):
        rows = [(_inputs(d), right) for d, right in drafts if (d.draft.outcome.searches > 0) == searched]
        inputs = np.reshape([row for row, _ in rows], (len(rows), 2 + sum(SIGNALS.values())))
        targets = [right for _, right in rows]
        weights.append(fit_logistic(inputs, targets, [1] * len(rows), _PENALTY, inputs[:, 1]).tolist())
    return replace(calibration, weights=weights)


def _decided(
    calibration: Calibration, paths: Sequence[Path], own: CriticDecider | None, cost: Cost
) -> list[list[Decision]]:
    """Replays the drafts at this cost. Decoding is greedy, so the agent would write the same ones again."""
    decider, first = calibration.decider(own, cost), int(not own and cost is None)
    return [
        [
            calibration.corrected(decider.decide(question, path[:n], path[n])) if path[n].features else path[n]
            for n in range(first, len(path))
        ]
        for question, path in paths
    ]


def _point(
    decided: Sequence[Sequence[Decision]], right: Sequence[Sequence[bool]], cost: Cost, threshold: float
) -> Point:
    answered = wrong = searches = 0
    for path, rights in zip(decided, right, strict=True):
        index = 0
        while goes_on(path[index], threshold):
            index += 1
        given = is_given(path[index], threshold)
        answered, wrong = answered + given, wrong + (given and not rights[index - len(path)])
        searches += path[index].draft.outcome.searches
    return Point(cost, threshold, answered, wrong, searches / len(decided))


def _is_right(question: Question, decision: Decision) -> bool:
    outcome = decision.draft.outcome
    return not outcome.abstained and exact_match(outcome.answer, question.golds) == 1


def _inputs(decision: Decision) -> list[float]:
    log_odds = float(scipy.special.logit(decision.confidence or 0))
    return [1.0, max(-_MAX_LOG_ODDS, min(_MAX_LOG_ODDS, log_odds)), *decision.features]
