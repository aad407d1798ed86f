"""DAPO adds two things to any method: dynamic sampling (verl's `filter_groups`), and an overlong penalty."""

from collections.abc import Sequence
from dataclasses import replace

from boundary_jax.rewards.method import Signal
from boundary_jax.trajectory import Group


def informative(groups: Sequence[Group], signals: Sequence[Signal]) -> set[int]:
    """Returns the indices of the questions that have a group in the RL loss whose rewards differ."""
    return {group.index for group, signal in zip(groups, signals, strict=True) if any(signal.advantages or ())}


def refill(groups: Sequence[Group], preferred: set[int], size: int) -> list[Group]:
    """Returns all the groups of `size` questions, which are the preferred ones and then others to fill the batch."""
    kept = sorted({group.index for group in groups}, key=lambda index: (index not in preferred, index))[:size]
    new_index = {old: new for new, old in enumerate(sorted(kept))}
    return [replace(group, index=new_index[group.index]) for group in groups if group.index in new_index]


def penalize_length(group: Group, signal: Signal, limit: int, share: float) -> Signal:
    """Adds min(0, -(length - (limit - B)) / B), where the overlong buffer B is `share` of the limit."""
    buffer = share * limit
    penalties = [max(0, len(trajectory.response) - (limit - buffer)) / buffer for trajectory in group.trajectories]
    return signal.shaped("length_penalty", [r - cut for r, cut in zip(signal.rewards, penalties, strict=True)])
