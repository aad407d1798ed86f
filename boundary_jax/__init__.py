"""boundary_jax trains search agents that know their limits. It implements BAPO, SAAS and AKBE in JAX.

Array annotations use one alphabet:
    B rows      T tokens in a row   S context slots    N slots in the KV cache
    D width     V vocabulary        K key-value heads  G query heads per key-value head
    H head size E loss terms        R rollouts
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boundary_jax.api import Answer, SearchAgent, calibrate, load, train

__all__ = ["Answer", "SearchAgent", "calibrate", "load", "train"]


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that the rewards and the analysis load without JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("boundary_jax.api"), name)
