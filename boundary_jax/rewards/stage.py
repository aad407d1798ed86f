"""A method switches from its first stage to its second once, and never back."""

from collections.abc import Mapping
from typing import Any

State = Mapping[str, Any]  # A method's state is checkpointed as JSON. It has at least the key "stage".


def initial_state(stage: int = 1) -> State:
    return {"stage": stage, "best": None, "stale": 0}


def advance(state: State, step: int, score: float | None, patience: int, switch_step: int | None) -> State:
    """Returns the state after `step`, whose validation score is `score` (None if it did not validate).

    Stage 2 starts after `switch_step` if that is set, and otherwise after `patience` scores in a row
    with no new best.
    """
    if switch_step is not None:
        return {**state, "stage": 2} if step >= switch_step else state
    if score is None or state["stage"] == 2:
        return state
    if state["best"] is None or score > state["best"]:
        return {**state, "best": score, "stale": 0}
    stale = state["stale"] + 1
    return {**state, "stale": stale, "stage": 2 if stale >= patience else 1}
