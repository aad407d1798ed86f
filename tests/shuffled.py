"""A config of `counterfactual` whose branches get each other's values."""

import random
from dataclasses import dataclass, replace

from boundary_jax.configs import counterfactual
from boundary_jax.rewards.counterfactual import Counterfactual, is_right


def shuffled(groups):
    """Deals the batch's right and wrong drafts out again at random."""
    right = [is_right(b.outcome, g.question.golds) for g in groups for t in g.trajectories for b in t.branches]
    random.Random(0).shuffle(right)

    def regraded(decision, gold):
        outcome = replace(decision.draft.outcome, answer=gold if right.pop() else "wrong", abstained=False)
        return replace(decision, draft=replace(decision.draft, outcome=outcome))

    def dealt(rollout, gold):
        return replace(rollout, decisions=tuple(regraded(decision, gold) for decision in rollout.decisions))

    return [replace(g, trajectories=tuple(dealt(t, g.question.golds[0]) for t in g.trajectories)) for g in groups]


@dataclass(frozen=True, kw_only=True)
class Shuffled(Counterfactual):
    def signal(self, groups, state, rng):
        return super().signal(shuffled(groups), state, rng)

    def remember(self, state, groups):
        return super().remember(state, shuffled(groups))


def get_config(variant=None):
    return counterfactual.get_config(variant, Shuffled)
