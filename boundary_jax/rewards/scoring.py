"""A batch's rollouts are scored once, and the results are stored on them for the method's pure functions to read."""

from collections.abc import Sequence
from dataclasses import replace

from boundary_jax.errors import InputError
from boundary_jax.rewards.method import Method
from boundary_jax.trajectory import Group


def score_groups(method: Method, groups: Sequence[Group]) -> list[Group]:
    """Calls the method's scorer once, on those rollouts that have no score yet."""
    new = [(group.question, rollout) for group in groups for rollout in group.trajectories if rollout.score is None]
    scores = method.scorer()(new) if new else []
    if len(scores) != len(new):
        raise InputError(f"the method's scorer gave {len(scores)} scores for {len(new)} rollouts")
    owned = (replace(score, method=method) for score in scores)
    return [
        replace(group, trajectories=tuple(t if t.score else replace(t, score=next(owned)) for t in group.trajectories))
        for group in groups
    ]
