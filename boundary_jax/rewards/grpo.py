"""Plain GRPO has an outcome reward and no boundary signal."""

from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.rewards.answers import credit, exact_match, f1, unhedged_credit
from boundary_jax.rewards.method import Method
from boundary_jax.trajectory import Outcome


def formatted_f1(outcome: Outcome, golds: Sequence[str]) -> float:
    """Returns F1, or -1 if the response is malformed."""
    return unhedged_credit(f1, outcome, golds) if outcome.valid else -1.0


def formatted_em(outcome: Outcome, golds: Sequence[str]) -> float:
    """Returns EM, or -1 if the response is malformed."""
    return credit(exact_match, outcome, golds) if outcome.valid else -1.0


@dataclass(frozen=True, kw_only=True)
class Grpo(Method):
    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return formatted_f1(outcome, golds)
