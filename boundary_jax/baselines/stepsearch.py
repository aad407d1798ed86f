"""StepSearch (arXiv 2505.15107) pays each search for what it adds of the gold paragraphs, less what it repeats."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from boundary_jax.errors import InputError
from boundary_jax.rewards.answers import credit, f1, normalize
from boundary_jax.rewards.method import Method, Scorer, Signal, State
from boundary_jax.trajectory import Evidence, Group, Outcome, Passage, Question, Score, Trajectory


def similarities(passage: str, paragraphs: Sequence[str]) -> list[float]:
    """Returns TF-IDF cosines, fitted on these texts alone, with scikit-learn's defaults."""
    counts = [Counter(word for word in normalize(text).split() if len(word) > 1) for text in (passage, *paragraphs)]
    frequencies = Counter(word for count in counts for word in count)
    idf = {word: math.log((1 + len(counts)) / (1 + frequency)) + 1 for word, frequency in frequencies.items()}
    own, *others = ({word: n * idf[word] for word, n in count.items()} for count in counts)
    return [
        sum(weight * other.get(word, 0) for word, weight in own.items())
        / (math.hypot(*own.values()) * math.hypot(*other.values()) or 1)
        for other in others
    ]


def step_rewards(searches: Sequence[Sequence[Passage]], paragraphs: Sequence[str]) -> list[float]:
    """Returns each search's information gain, less the share of its passages that were seen before."""
    best, seen, rewards = [0.0] * len(paragraphs), set[str](), []
    for passages in searches:
        reached = list(
            map(max, zip(best, *(similarities(f"{p.title} {p.text}", paragraphs) for p in passages), strict=True))
        )
        redundancy = sum(passage.text in seen for passage in passages) / max(1, len(passages))
        rewards.append(fmean(reached) - fmean(best) - redundancy)
        best, seen = reached, seen | {passage.text for passage in passages}
    return rewards


def key_reward(queries: Sequence[str], evidence: Sequence[Evidence]) -> float:
    """Gives each query to the hop that it matches best by F1, and returns the mean over hops of their best F1."""
    best = [0.0] * len(evidence)
    for query in queries:
        matches = [f1(query, hop.queries) for hop in evidence]
        best[matches.index(max(matches))] = max(*matches, best[matches.index(max(matches))])
    return fmean(best)


@dataclass(frozen=True, kw_only=True)
class StepSearch(Method):
    key_weight: float = 0.618
    step_weight: float = 1.6  # The authors' code gives this, where their paper says 0.6.

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return -1.0 if outcome.answer is None else credit(f1, outcome, golds)

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        if not any(group.question.evidence for group in groups):
            raise InputError("stepsearch needs each question's gold paragraphs, in the field `evidence`")
        return super().signal(groups, state, rng)

    def scorer(self) -> Scorer:
        return lambda pairs: [self._score(*pair) for pair in pairs]

    def _score(self, question: Question, rollout: Trajectory) -> Score:
        answer = self.correctness(rollout.outcome, question.golds)
        if rollout.outcome.answer is None or not question.evidence:
            return Score(answer)
        found = [turn.search.passages if turn.search else () for turn in rollout.turns]
        steps = [self.step_weight * reward for reward in step_rewards(found, [hop.text for hop in question.evidence])]
        steps[-1] += self.key_weight * key_reward([search.query for search in rollout.searches], question.evidence)
        return Score(answer, tuple(steps))
