"""This module runs tree attention through cuDNN's fused kernel, and checks whether that can be used."""

import logging
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from boundary_jax.model.architecture import Architecture
from boundary_jax.model.attention import KeysOrValues, Queries, tree_attention
from boundary_jax.model.sharding import ROW_AXES, row_devices, row_sharding

_TOLERANCE = 0.03  # This relative error is above the rounding of bfloat16, and below what an ignored mask gives.

log = logging.getLogger(__name__)


def fused_attention(
    queries: Queries, keys: KeysOrValues, values: KeysOrValues, ends: Int[Array, "B T"], implementation: str = "cudnn"
) -> Queries:
    """Computes `tree_attention` with a dense mask, since cuDNN's packed form cannot share a prefix."""

    def attend(queries: Array, keys: Array, values: Array, ends: Array) -> Array:
        rows, length, _, _, head_size = queries.shape
        mask = (jnp.arange(length)[:, None] < ends[:, None, :])[:, None]
        flat = queries.reshape(rows, length, -1, head_size)
        options: dict[str, Any] = {"mask": mask, "scale": 1.0, "is_causal": True, "implementation": implementation}
        return jax.nn.dot_product_attention(flat, keys, values, **options).reshape(queries.shape)

    mesh = jax.typeof(queries).sharding.mesh
    if mesh.size > 1:  # The kernel sees one device's rows and heads.
        heads = PartitionSpec(ROW_AXES, None, None if keys.shape[2] % mesh.shape["tensor"] else "tensor")
        inputs = (heads, heads, heads, PartitionSpec(ROW_AXES))
        attend = jax.shard_map(attend, mesh=mesh, in_specs=inputs, out_specs=heads, check_vma=False)
    return attend(queries, keys, values, ends)


def choose_attention(arch: Architecture, dtype: str, length: int, mesh: Mesh, candidate: str = "cudnn") -> str:
    """Returns `candidate` if it matches plain attention's values and gradients at the real size, and else "plain"."""
    if candidate == "cudnn" and (jax.default_backend() != "gpu" or dtype != "bfloat16"):
        return "plain"
    try:
        error = float(jax.jit(partial(_worst_error, arch, dtype, length, mesh, candidate))())
    except (RuntimeError, ValueError, NotImplementedError) as refusal:
        log.warning("Using plain attention, since %s refuses these shapes: %.200s", candidate, refusal)
        return "plain"
    if not error < _TOLERANCE:
        log.warning("Using plain attention, since %s differs from it by %.3f.", candidate, error)
        return "plain"
    return candidate


def _worst_error(arch: Architecture, dtype: str, length: int, mesh: Mesh, implementation: str) -> Float[Array, ""]:
    key_shape = (row_devices(mesh), length, arch.kv_heads, arch.head_size)
    query_shape = (*key_shape[:3], arch.heads // arch.kv_heads, arch.head_size)
    queries, keys, values, cotangent = (
        jax.lax.with_sharding_constraint(jax.random.normal(jax.random.key(seed), size, dtype), row_sharding(mesh))
        for seed, size in enumerate((query_shape, key_shape, key_shape, query_shape))
    )
    # The test trees have a shared prefix, branches that cross the kernel's blocks, and padding.
    indices, branch, used = jnp.arange(length), length // 5 + 1, length - 3
    ends = jnp.where(indices < 5, used, jnp.minimum((indices // branch + 1) * branch, used))
    ends = jnp.broadcast_to(jnp.maximum(ends, indices + 1), key_shape[:2])
    results = []
    for attend in (tree_attention, partial(fused_attention, implementation=implementation)):
        out, vjp = jax.vjp(partial(attend, ends=ends), queries * arch.head_size**-0.5, keys, values)
        results.append([x.astype(jnp.float32).ravel() for x in (out, *vjp(cotangent.astype(out.dtype)))])
    return jnp.max(jnp.stack([jnp.linalg.norm(x - y) / jnp.linalg.norm(x) for x, y in zip(*results, strict=True)]))
