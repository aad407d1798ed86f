"""BAPO (arXiv 2601.11037) rewards "I don't know" only where no rollout of the group found the answer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.rewards.answers import normalize
from boundary_jax.rewards.grpo import formatted_f1
from boundary_jax.rewards.method import Draw, Signal, StagedMethod, State
from boundary_jax.trajectory import SEARCH, Group, Outcome, Question


def boundary_rewards(outcomes: Sequence[Outcome], correctness: Sequence[float], bonus: float) -> list[float]:
    """Returns R_i = c_i + bonus * 1[i is a valid abstention] * 1[max_j c_j <= 0]."""
    unsolved = max(correctness) <= 0
    return [
        score + bonus * (unsolved and outcome.valid and outcome.abstained)
        for outcome, score in zip(outcomes, correctness, strict=True)
    ]


def distinct_answers(outcomes: Sequence[Outcome]) -> int:
    """Counts the different answers. Abstentions are left out, and all rollouts with no answer count as one."""
    return len({normalize(outcome.answer or "") for outcome in outcomes if not outcome.abstained})


@dataclass(frozen=True, kw_only=True)
class Bapo(StagedMethod):
    """Stage 1 is the paper's exploration stage, and stage 2 its plateau."""

    idk_bonus: float = 0.5
    alpha: float = 0.05  # Stage 1 pays the bonus only while the batch abstains less often than this.
    redraws: int = 2
    stage_modulator: bool = True
    sample_modulator: bool = True

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return formatted_f1(outcome, golds)

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        if not groups:
            return super().request(questions, groups, state)
        return [
            Draw(group.index, SEARCH, self.group_size, replace=True)
            for group in groups
            if state["stage"] == 2
            and group.redraws < self.redraws
            and max(self.scores(group)) <= 0
            and not any(outcome.abstained for outcome in group.outcomes)
        ]

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        abstained = [outcome.abstained for group in groups for outcome in group.outcomes]
        idk_rate = sum(abstained) / len(abstained)
        signals = []
        for group in groups:
            scores, objection = self.scores(group), self._objection(group.outcomes, state["stage"], idk_rate)
            rewards = boundary_rewards(group.outcomes, scores, 0.0 if objection else self.idk_bonus)
            objection = "a rollout found the answer" if max(scores) > 0 else objection
            reason = f"No IDK bonus: {objection}." if objection else "No rollout found the answer, so abstaining pays."
            signals.append(Signal(scores, reason=reason).shaped("idk_bonus", rewards))
        return signals

    def _objection(self, outcomes: Sequence[Outcome], stage: int, batch_idk_rate: float) -> str | None:
        """Returns why the paper's modulator is 0, or None if it is 1."""
        if self.stage_modulator and stage == 1 and batch_idk_rate >= self.alpha:
            return f"in stage 1, and {batch_idk_rate:.0%} of the batch abstains already"
        diverse = distinct_answers(outcomes) >= len(outcomes) / 2
        if self.stage_modulator and self.sample_modulator and stage == 2 and diverse:
            return "the answers are diverse, so the policy is still exploring"
        return None
