"""A run's progress says when it ends, and which of its steps was best."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def validation_scores(logged: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    return {row["step"]: row["eval/reward"] for row in logged if "eval/reward" in row}


def best_step(scores: Mapping[int, float]) -> int:
    """Returns the first step with the highest validation score."""
    return max(scores, key=scores.__getitem__, default=0)


class Progress:
    def __init__(self, steps: int, token_budget: int | None, logged: Sequence[Mapping[str, Any]]) -> None:
        """`logged` holds the metrics of the steps that are done."""
        self._steps, self._token_budget = steps, token_budget or math.inf
        self.sampled_tokens: int = sum(row.get("tokens/sampled", 0) for row in logged)
        self.scores = validation_scores(logged)

    def is_last(self, step: int) -> bool:
        return step == self._steps or self.sampled_tokens >= self._token_budget

    def expected_steps(self, step: int) -> int:
        return max(step, math.ceil(min(self._steps, step * self._token_budget / max(1, self.sampled_tokens))))

    def best_step(self) -> int:
        return best_step(self.scores)
