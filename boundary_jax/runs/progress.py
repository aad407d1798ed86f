"""A run's progress says when it ends, and which of its steps was best."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


class Progress:
    def __init__(self, steps: int, token_budget: int | None, logged: Sequence[Mapping[str, Any]]) -> None:
        """`logged` holds the metrics of the steps that are done."""
        self._steps, self._token_budget = steps, token_budget or math.inf
        self.sampled_tokens: int = sum(row.get("tokens/sampled", 0) for row in logged)
        self.scores: dict[int, float] = {row["step"]: row["eval/reward"] for row in logged if "eval/reward" in row}

    def is_last(self, step: int) -> bool:
        return step == self._steps or self.sampled_tokens >= self._token_budget

    def expected_steps(self, step: int) -> int:
        return max(step, math.ceil(min(self._steps, step * self._token_budget / max(1, self.sampled_tokens))))

    def best_step(self) -> int:
        """Returns the first step with the highest validation score."""
        return max(self.scores, key=self.scores.__getitem__, default=0)
