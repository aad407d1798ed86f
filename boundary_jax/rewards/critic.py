"""The critic is a value function for the actions at a decision, fitted to the branches that training has rolled out.

It is an optimal-stopping problem, solved backwards by regression (Longstaff and Schwartz, 2001). The records hold no
costs, so other costs need only another fit, and no more training.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from boundary_jax.rewards.answers import holds_answer, normalize
from boundary_jax.trajectory import Action, Decision, Question, Trajectory

# Each kind of signal has this many features, in this order.
SIGNALS = {"preference": 1, "probability": 4, "evidence": 4, "decoding": 1}

_RIDGE = 0.3
_GAIN_RIDGE = 3.0
_NEWTON_STEPS, _ROUNDING = 12, 1e-6
_MAX_LOG_ODDS = 8


class Record(NamedTuple):
    """A record describes one decision. A path lists its records by the number of searches made before."""

    features: Sequence[float]  # They are empty where the rollout broke off, which counts as a wrong answer.
    right: bool  # It says whether the draft was right.
    search_chance: float  # The search from here was rolled out with this probability.


Path = Sequence[Record]


def read_paths(saved: Mapping[str, Any]) -> list[Path]:
    """Returns the paths that were saved as JSON, or raises a ValueError, KeyError or TypeError if they are not such."""
    paths = [[Record(*record) for record in path] for path in saved["paths"]]
    if not saved["temperature"] > 0:
        raise ValueError("the decisions' temperature is not above 0")
    for path in paths:
        for record in path:
            if len(record.features) not in (0, sum(SIGNALS.values())) or not all(map(math.isfinite, record.features)):
                raise ValueError("a decision has other features than the critic reads")
        if not all(0 < record.search_chance <= 1 for record in path[:-1]):
            raise ValueError("a search was played out that had no chance")
    return list(paths)


def features_of(question: Question, earlier: Sequence[Decision], decision: Decision) -> tuple[float, ...]:
    """Returns what the agent can know of its draft without the gold answer."""
    assert decision.fork
    preference = (np.clip(decision.fork.log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS) / 2,)

    draft = decision.draft.outcome.answer or ""
    before = earlier[-1] if earlier else None
    repeated = before is not None and normalize(before.draft.outcome.answer or "") == normalize(draft)
    logprob, written = _logprob(decision), sum(decision.draft.spans[-1].logprobs)
    # A draft that is only copied from the last one is as good as that was, however sure the copying is.
    inherited = math.exp(_logprob(before)) if before and repeated else 0.0
    probability = (math.exp(logprob), math.log1p(max(0.0, -logprob)), math.exp(written), inherited)

    evidence = (*evidence_for(question, decision.draft), repeated)
    return tuple(round(float(value), 4) for value in (*preference, *probability, *evidence, decision.draft.greedy))


def evidence_for(question: Question, draft: Trajectory) -> tuple[bool, float, bool]:
    """Returns whether a passage holds the answer, how much of the question it covers, and whether it has its names."""
    passages = [f"{p.title} {p.text}" for search in draft.searches for p in search.passages]
    support = [_words(passage) for passage in passages if holds_answer(passage, draft.outcome.answer)]
    asked, names = _words(question.text), _words(" ".join(w for w in question.text.split()[1:] if not w.islower()))
    covered = max((_letters(asked & words) for words in support), default=0) / max(1, _letters(asked))
    return bool(support), covered, any(names <= words for words in support)


def _logprob(decision: Decision) -> float:
    """Returns the log-prob of the thought and the draft together, since either may be where the answer is chosen."""
    return sum(decision.spans[-1].logprobs) + sum(decision.draft.spans[-1].logprobs)


def _words(text: str) -> set[str]:
    return set(normalize(text).split())


def _letters(words: set[str]) -> int:
    return sum(map(len, words))


class Critic:
    """A logistic regression gives the chance that a draft is right, and a linear one what a search gains."""

    def __init__(self, paths: Sequence[Path], wrong_cost: float, search_cost: float, signals: Collection[str]) -> None:
        self.wrong_cost, self.search_cost, self._paths, self._signals = wrong_cost, search_cost, paths, signals
        self._used = np.repeat([name in signals for name in SIGNALS], list(SIGNALS.values()))
        depths = range(max(map(len, paths), default=0))
        # These importance weights let a search that was rolled out by chance stand for those like it that were not.
        weights = [np.cumprod([1.0, *(1 / record.search_chance for record in path[:-1])]) for path in paths]
        reached = [
            [n for n, path in enumerate(paths) if depth < len(path) and path[depth].features] for depth in depths
        ]

        self._right = []
        for group in (depths[:1], depths[1:]):  # One model is for before any search, and one for after.
            rows = [(paths[n][depth], weights[n][depth]) for depth in group for n in reached[depth]]
            inputs = self._inputs([record.features for record, _ in rows])
            self._right.append(
                fit_logistic(inputs, [record.right for record, _ in rows], [weight for _, weight in rows])
            )

        self._gain: dict[int, np.ndarray] = {}
        earned = np.full(len(paths), -wrong_cost, float)  # This is each path's return from the current depth on.
        for depth in reversed(depths):
            here = reached[depth]
            inputs = self._inputs([paths[n][depth].features for n in here])
            played = np.array([depth + 1 < len(paths[n]) for n in here], bool)
            answered = np.array([1.0 if paths[n][depth].right else -wrong_cost for n in here])
            confidence, expected = self._values(inputs, depth)
            stopped = np.where(expected[:, Action.ANSWER] >= 0, answered, 0.0)
            if played.any():
                onward = [weights[n][depth + 1] for n in here if depth + 1 < len(paths[n])]
                terms = self._gain_terms(inputs, confidence)[played]
                self._gain[depth] = _fit_linear(terms, (earned[here] - stopped)[played], onward)
            expected = self._values(inputs, depth)[1]
            chances = np.array([paths[n][depth].search_chance for n in here])
            searches = (expected.argmax(1) == Action.SEARCH) & (chances > 0)
            searched = np.where(played, earned[here] - search_cost, expected[:, Action.SEARCH])
            earned[here] = np.where(searches, searched, stopped)

    def priced(self, wrong_cost: float, search_cost: float) -> Self:
        """Returns the critic that the same records give under other costs."""
        return type(self)(self._paths, wrong_cost, search_cost, self._signals)

    def estimate(self, features: Sequence[float], depth: int) -> tuple[float, list[float]]:
        """Returns the probability that the draft is right, and the expected return of each `Action`."""
        confidence, values = self._values(self._inputs([features]), depth)
        return float(confidence[0]), values[0].tolist()

    def _values(
        self, inputs: Float[np.ndarray, "R features"], depth: int
    ) -> tuple[Float[np.ndarray, " R"], Float[np.ndarray, "R 3"]]:
        """Returns the confidence and action values. A search at a depth where none was rolled out gains nothing."""
        confidence = sigmoid(inputs @ self._right[depth > 0])
        answer = confidence - self.wrong_cost * (1 - confidence)
        gain = self._gain_terms(inputs, confidence) @ self._gain[depth] if depth in self._gain else 0.0
        search = np.minimum(np.maximum(answer, 0) + gain, 1) - self.search_cost
        return confidence, np.stack([answer, search, np.zeros(len(inputs))], axis=1)

    def _gain_terms(
        self, inputs: Float[np.ndarray, "R features"], confidence: Float[np.ndarray, " R"]
    ) -> Float[np.ndarray, "R terms"]:
        """A search can gain only as much as stopping falls short of a right answer, so the features scale that."""
        stopping = np.maximum(confidence - self.wrong_cost * (1 - confidence), 0)
        return np.column_stack([inputs * (1 - stopping)[:, None], confidence])

    def _inputs(self, features: Sequence[Sequence[float]]) -> Float[np.ndarray, "R features"]:
        table = np.reshape(np.array(features, float), (len(features), len(self._used)))
        return np.column_stack([np.ones(len(table)), table[:, self._used]])


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def fit_logistic(
    inputs: Float[np.ndarray, "R features"],
    targets: Sequence[float],
    weights: Sequence[float],
    penalty: float = _RIDGE,
    offsets: Float[np.ndarray, " R"] | float = 0.0,
) -> Float[np.ndarray, " features"]:
    """Minimises the weighted cross-entropy, with a ridge penalty, by Newton's method."""
    coefficients, ridge = np.zeros(inputs.shape[1]), penalty * np.eye(inputs.shape[1])
    right, shares = np.array(targets, float), np.array(weights, float)
    weighted = inputs.T * shares

    def loss(candidate: np.ndarray) -> float:
        logits = inputs @ candidate + offsets
        return shares @ (np.logaddexp(0, logits) - right * logits) + penalty * candidate @ candidate / 2

    for _ in range(_NEWTON_STEPS):
        fitted = sigmoid(inputs @ coefficients + offsets)
        gradient = weighted @ (fitted - right) + ridge @ coefficients
        step = np.linalg.solve((weighted * fitted * (1 - fitted)) @ inputs + ridge, gradient)
        # From confident mistakes a whole step overshoots, and the fit would then diverge.
        while loss(coefficients - step) > loss(coefficients) + _ROUNDING:
            step /= 2
        coefficients -= step
    return coefficients


def _fit_linear(
    inputs: Float[np.ndarray, "R terms"], targets: Float[np.ndarray, " R"], weights: Sequence[float]
) -> Float[np.ndarray, " terms"]:
    """Fits weighted least squares. The ridge shrinks towards no gain, so that a search must be seen to pay."""
    weighted = inputs.T * np.array(weights, float)
    return np.linalg.solve(weighted @ inputs + _GAIN_RIDGE * np.eye(inputs.shape[1]), weighted @ targets)
