"""SAAS (arXiv 2605.29796) penalises the searches that the policy's own rollouts show to be unneeded."""

import enum
import random
from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.rewards.answers import credit, exact_match, f1
from boundary_jax.rewards.method import Draw, Signal, StagedMethod, State, draw_both, pair_up
from boundary_jax.rules import Count
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Group, Outcome, Question


class Label(enum.StrEnum):
    NO_SEARCH = "no_search"
    NEED_SEARCH = "need_search"
    UNDETERMINED = "undetermined"


def search_boundary(enabled: Group, disabled: Group, delta: int) -> tuple[Label, int | None]:
    """Returns a question's label, and how many searches it is known to need. Correct means EM, in any format."""
    golds = enabled.question.golds
    known = sum(credit(exact_match, outcome, golds) for outcome in disabled.outcomes)
    searches = [outcome.searches for outcome in enabled.outcomes if credit(exact_match, outcome, golds)]
    if known >= delta:
        return Label.NO_SEARCH, 0
    if known == 0 and searches:
        return Label.NEED_SEARCH, min(searches)
    return Label.UNDETERMINED, None


def penalize_searches(group: Group, signal: Signal, needed: int | None, alpha: float) -> Signal:
    """Subtracts 1[F1 = 1] * alpha * max(0, N_i - needed) from each reward, or nothing where the need is unknown."""
    excess = [0 if needed is None else max(0, outcome.searches - needed) for outcome in group.outcomes]
    rewards = [reward - alpha * n * (reward == 1) for reward, n in zip(signal.rewards, excess, strict=True)]
    return signal.shaped("search_penalty", rewards)


def explain_need(needed: int | None, alpha: float) -> str:
    if needed is None:
        return "How many searches it needs is not known, so none is penalised."
    return f"Searches needed: {needed}. " + ("Right answers pay for any more." if alpha else "The penalty is off.")


@dataclass(frozen=True, kw_only=True)
class Saas(StagedMethod):
    """Both groups are trained, each standardised on its own. The penalty applies in stage 2."""

    group_size: int = 4
    no_search_size: Count = 4
    alpha: float = 0.05
    delta: Count = 2
    frozen_labels: bool = False  # If true, the labels come from `frozen.model`, and not from the current policy.

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return credit(f1, outcome, golds)

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        return [] if groups else draw_both(questions, self.group_size, self.no_search_size)

    def frozen_sizes(self) -> dict[str, int]:
        return {SEARCH: self.group_size, NO_SEARCH: self.no_search_size} if self.frozen_labels else {}

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        pairs = pair_up(groups, self.frozen_labels)
        boundaries = {index: search_boundary(*pair, self.delta) for index, pair in pairs.items()}
        alpha = self.alpha if state["stage"] == 2 else 0.0
        signals = []
        for group in groups:
            label, needed = boundaries[group.index]
            signal = Signal(self.scores(group), label, not group.frozen, reason=explain_need(needed, alpha))
            signals.append(penalize_searches(group, signal, needed, alpha))
        return signals
