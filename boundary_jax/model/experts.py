"""These functions send each token to its experts. No token is dropped, however unevenly the router chooses."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from boundary_jax.model.matmul import matmul

Project = Callable[[str, Array, Array], Array]  # It takes the compute dtype, the inputs and a weight.

_LARGEST_BLOCK = 256


def dispatch(
    x: Float[Array, "tokens D"],
    chosen: Int[Array, "tokens active"],
    experts: int,
    compute: Callable[[Array, Project], Array],
) -> Float[Array, "tokens active D"]:
    """Sorts the tokens into blocks of one expert each, and returns what `compute` makes of each token's copies."""
    flat, (block, blocks) = chosen.ravel(), block_layout(chosen.size, experts)
    sizes = jnp.bincount(flat, length=experts)
    padding, order = -sizes % block, jnp.argsort(flat)
    slots = jnp.zeros_like(flat).at[order].set(jnp.arange(len(flat)) + (jnp.cumsum(padding) - padding)[flat[order]])
    slots = slots.reshape(chosen.shape)
    rows = jnp.zeros((blocks * block, x.shape[1]), x.dtype).at[slots].set(x[:, None], unique_indices=True)
    return compute(rows, partial(_grouped_matmul, sizes + padding, block))[slots]


def block_layout(copies: int, experts: int) -> tuple[int, int]:
    """Returns the size of a block and how many hold any routing. Padding then adds at most half to the work."""
    block = min(_LARGEST_BLOCK, 1 << max(0, (copies // (2 * experts)).bit_length() - 1))
    return block, (copies + experts * (block - 1)) // block


def _grouped_matmul(
    sizes: Int[Array, " experts"],
    block: int,
    dtype: str,
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "experts outputs inputs"],
) -> Float[Array, "rows outputs"]:
    """Only a TPU has a kernel for `ragged_dot`. Elsewhere XLA would multiply every row by every expert."""
    if jax.default_backend() == "tpu":
        return jax.lax.ragged_dot(x.astype(dtype), weight.astype(dtype).mT, sizes)
    owners = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(0, len(x), block), side="right", method="compare_all")
    blocks, weights = x.reshape(-1, block, x.shape[1]), weight.astype(dtype).at[owners].get(mode="clip")
    return matmul("bti,boi->bto", dtype, blocks, weights, dtype).reshape(len(x), -1)
