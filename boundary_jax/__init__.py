"""boundary_jax trains search agents that know their limits. It implements BAPO, SAAS and AKBE in JAX.

Array annotations use one alphabet:
    B rows      T tokens in a row   S context slots    N slots in the KV cache
    D width     V vocabulary        K key-value heads  G query heads per key-value head
    H head size E loss terms        R rollouts
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boundary_jax.api import Answer, SearchAgent, calibrate, load, train

__all__ = ["Answer", "SearchAgent", "calibrate", "load", "train"]

# On a GPU, XLA would compile and time dozens of kernels for each matmul of each shape, for minutes. XLA reads its flags
# once, before the first computation, and the last mention of a flag counts, so the user's own go after these.
_XLA_FLAGS = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
os.environ["XLA_FLAGS"] = f"{_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '').removeprefix(_XLA_FLAGS).strip()}".strip()


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that the rewards and the analysis load without JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("boundary_jax.api"), name)
