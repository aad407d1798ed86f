"""Matrix products in the compute dtype, in the forms that XLA is fast at."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

KEPT = "kept"  # Names the values that a layer keeps for its backward pass when `remat` is off.


def recast(old: str, new: str, x: Array) -> Array:
    """The same bits under another type. A CPU widens bfloat16 to float32 even to slice or store it."""
    return jax.lax.bitcast_convert_type(x, new) if x.dtype == old else x


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def kept(dtype: str, x: Array) -> Array:
    """`x` rounded to `dtype`, in which it is kept for the backward pass."""
    bits = checkpoint_name(recast("bfloat16", "uint16", x.astype(dtype)), KEPT)
    return recast("uint16", "bfloat16", bits).astype(x.dtype)


@kept.defjvp
def _kept_tangent(dtype: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return kept.fun(dtype, *primals), tangents[0]


def matmul(equation: str, dtype: str, left: Array, right: Array, result: str = "float32") -> Array:
    """An einsum of two arrays, rounded to `dtype`. A CPU always gives float32, at which it is much faster."""
    result = "float32" if jax.default_backend() == "cpu" else result
    return jnp.einsum(equation, left.astype(dtype), right.astype(dtype), preferred_element_type=result)


def matmul_over_rows(
    dtype: str, left: Float[Array, "... T a"], right: Float[Array, "... T b"], result: str = "float32"
) -> Float[Array, "... a b"]:
    """A CPU's bfloat16 kernel sums only over the last axis of its left side, so there that side is turned."""
    if jax.default_backend() != "cpu" or dtype != "bfloat16" or jax.typeof(left).sharding.mesh.size > 1:
        return matmul("...ta,...tb->...ab", dtype, left, right, result)
    (rows, wide), narrow = left.shape[-2:], right.shape[-1]
    if rows * wide > (rows + 2 * wide) * narrow:  # Turning the right side and the result moves less.
        return _in_memory(matmul_over_rows(dtype, right, left)).mT
    return matmul("...at,...tb->...ab", dtype, _in_memory(left.astype(dtype).mT), right)


def _in_memory(x: Array) -> Array:
    """Laid out as its shape says, so that XLA folds no transpose across it."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def project(
    dtype: str, x: Float[Array, "T inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "T outputs"]:
    """JAX's own backward pass would multiply a float32 cotangent as it is, at float32's speed."""
    return matmul("ti,oi->to", dtype, x, weight, dtype)


def _forward(dtype: str, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul("ti,oi->to", dtype, x, weight, dtype), (x, weight)


def _backward(dtype: str, inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weight = inputs
    for_weight = matmul_over_rows(dtype, cotangent, x, dtype)
    return matmul("to,oi->ti", dtype, cotangent, weight, dtype).astype(x.dtype), for_weight.astype(weight.dtype)


project.defvjp(_forward, _backward)
