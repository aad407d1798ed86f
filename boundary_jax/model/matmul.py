"""These matmuls run in the compute dtype, in the forms that XLA is fast at."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

# A layer can save these groups of values for its backward pass: attention's, and the MLP's two wide projections.
SAVED, SAVED_GATE, SAVED_UP = EVERYTHING_SAVED = ("saved", "gate", "up")
_FEW_ROWS = 64


def bitcast(old: str, new: str, x: Array) -> Array:
    """Reinterprets `x` as `new` if its dtype is `old`. A CPU widens bfloat16 to float32 even to slice or store it."""
    return jax.lax.bitcast_convert_type(x, new) if x.dtype == old else x


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def saved_as(dtype: str, group: str, x: Array) -> Array:
    """Rounds `x` to `dtype`, and marks it to be saved in that dtype for the backward pass."""
    bits = checkpoint_name(bitcast("bfloat16", "uint16", x.astype(dtype)), group)
    return bitcast("uint16", "bfloat16", bits).astype(x.dtype)


@saved_as.defjvp
def _saved_tangent(dtype: str, group: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return saved_as.fun(dtype, group, *primals), tangents[0]


def matmul(equation: str, dtype: str, left: Array, right: Array, result: str = "float32") -> Array:
    """Returns the einsum of two arrays that are first rounded to `dtype`. A CPU gives float32, which is much faster."""
    result = "float32" if jax.default_backend() == "cpu" else result
    return jnp.einsum(equation, left.astype(dtype), right.astype(dtype), preferred_element_type=result)


def times_weight(
    dtype: str, x: Float[Array, "T inputs"], weight: Float[Array, "outputs inputs"], result: str = "float32"
) -> Float[Array, "T outputs"]:
    """Returns x weight^T. A CPU's kernel repacks its right side at every call, so few rows go on that side."""
    if len(x) <= _FEW_ROWS and dtype == "float32" and _is_one_cpu(x):
        return _materialize(matmul("oi,ti->ot", dtype, weight, x)).T
    return matmul("ti,oi->to", dtype, x, weight, result)


def transposed_matmul(
    dtype: str, left: Float[Array, "... T a"], right: Float[Array, "... T b"], result: str = "float32"
) -> Float[Array, "... a b"]:
    """Returns left^T right. A CPU's bfloat16 kernel sums only over its left side's last axis, so that is transposed."""
    if dtype != "bfloat16" or not _is_one_cpu(left):
        return matmul("...ta,...tb->...ab", dtype, left, right, result)
    (rows, wide), narrow = left.shape[-2:], right.shape[-1]
    if rows * wide > (rows + 2 * wide) * narrow:  # Transposing the right side and the result moves less data.
        return _materialize(transposed_matmul(dtype, right, left)).mT
    return matmul("...at,...tb->...ab", dtype, _materialize(left.astype(dtype).mT), right)


def _is_one_cpu(x: Array) -> bool:
    return jax.default_backend() == "cpu" and jax.typeof(x).sharding.mesh.size <= 1


def _materialize(x: Array) -> Array:
    """Forces `x` into memory in row-major order, so that XLA folds no transpose across it."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def project(
    dtype: str, x: Float[Array, "T inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "T outputs"]:
    """Returns x weight^T. JAX's own backward pass would multiply a float32 cotangent at float32's speed."""
    return times_weight(dtype, x, weight, dtype)


def _backward(dtype: str, inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weight = inputs
    dweight = transposed_matmul(dtype, cotangent, x, dtype)
    return matmul("to,oi->ti", dtype, cotangent, weight, dtype).astype(x.dtype), dweight.astype(weight.dtype)


project.defvjp(lambda dtype, x, weight: (project.fun(dtype, x, weight), (x, weight)), _backward)
