"""This module makes the (data, fsdp, tensor) mesh, and says how each weight is sharded over it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from boundary_jax.errors import InputError

AnyMesh = Mesh | AbstractMesh  # An abstract one has no devices, and is enough to find the shapes of shards.
Axes = str | tuple[str, ...] | None

ROW_AXES = ("data", "fsdp")
VOCABULARY_AXES = ("tensor", "fsdp")
ENGINE_AXES = ("kv_heads", "rows")

# A rule gives the mesh axes of a weight's last two dimensions, by the end of its name. Other weights are replicated.
_RULES = (
    (("o_proj.weight", "down_proj.weight"), ("fsdp", "tensor")),
    (("_proj.weight", "embed_tokens.weight", "lm_head.weight"), ("tensor", "fsdp")),
    (("lora_a",), (None, "fsdp")),
    (("lora_b",), ("fsdp", None)),
)


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1) -> Mesh:
    """Returns a mesh over the first devices. One size may be -1, which takes all that are left."""
    mesh = abstract_mesh(jax.device_count(), data, fsdp, tensor)
    return Mesh(np.array(jax.devices()[: mesh.size]).reshape(mesh.axis_sizes), mesh.axis_names)


def abstract_mesh(devices: int, data: int, fsdp: int, tensor: int) -> AbstractMesh:
    """Returns the mesh that `make_mesh` would make of that many devices."""
    sizes = (data, fsdp, tensor)
    fixed = abs(math.prod(sizes))
    if sizes.count(-1) > 1 or 0 in sizes or fixed > devices or (-1 in sizes and devices % fixed):
        raise InputError(f"mesh (data, fsdp, tensor) = {sizes} does not fit {devices} device(s)")
    return AbstractMesh(tuple(devices // fixed if size == -1 else size for size in sizes), (*ROW_AXES, "tensor"))


def engine_mesh(devices: Collection[Any], kv_heads: int) -> Mesh:
    sizes = abstract_engine_mesh(len(devices), kv_heads).axis_sizes
    return Mesh(np.array([device for device in jax.devices() if device in devices]).reshape(sizes), ENGINE_AXES)


def abstract_engine_mesh(devices: int, kv_heads: int) -> AbstractMesh:
    """The JAX engine splits attention by key-value head as far as those divide, and then by row."""
    by_head = math.gcd(devices, kv_heads)
    return AbstractMesh((by_head, devices // by_head), ENGINE_AXES)


def weight_sharding(mesh: AnyMesh, name: str, shape: tuple[int, ...]) -> NamedSharding:
    """Returns a weight's sharding in the trainer. A dimension that its mesh axis does not divide stays whole."""
    return _by_rule(mesh, name, shape, {"fsdp": "fsdp", "tensor": "tensor"})


def engine_sharding(mesh: AnyMesh, name: str, shape: tuple[int, ...]) -> NamedSharding:
    """The engine is tensor parallel over every device, because FSDP would gather all the weights for each token."""
    return _by_rule(mesh, name, shape, {"tensor": ENGINE_AXES})


def pool_sharding(mesh: AnyMesh, shape: tuple[int, int, int]) -> NamedSharding:
    """Returns the sharding of a layer's cached keys or values, whose shape is [N, K, H]."""
    return where_divisible(mesh, shape, (None, "kv_heads", None))


def _by_rule(mesh: AnyMesh, name: str, shape: tuple[int, ...], roles: Mapping[str | None, Axes]) -> NamedSharding:
    for endings, axes in _RULES:
        if name.endswith(endings):
            return where_divisible(mesh, shape, (*[None] * (len(shape) - 2), *map(roles.get, axes)))
    return replicated(mesh)


def where_divisible(mesh: AnyMesh, shape: tuple[int, ...], wanted: tuple[Axes, ...]) -> NamedSharding:
    def parts(axes: Axes) -> int:
        return mesh.shape[axes] if isinstance(axes, str) else math.prod(map(parts, axes or ()))

    split = [None if size % parts(axes) else axes for axes, size in zip(wanted, shape, strict=True)]
    return NamedSharding(mesh, PartitionSpec(*split))


def constrain_sharding(array: jax.Array, *axes: Axes) -> jax.Array:
    """Fixes how `array` is sharded inside a program on the trainer's mesh. On one device it does nothing."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.size <= 1:
        return array
    return jax.lax.with_sharding_constraint(array, where_divisible(mesh, array.shape, axes))


def split_rows(array: jax.Array) -> jax.Array:
    return constrain_sharding(array, ROW_AXES, *[None] * (array.ndim - 1))


def replicated(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def row_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROW_AXES))


def row_devices(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def to_devices[Tree](arrays: Tree, sharding: NamedSharding) -> Tree:
    """Every process has the whole arrays, and gives its own devices their parts."""
    if sharding.is_fully_addressable:
        return jax.device_put(arrays, sharding)
    return jax.tree.map(lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), arrays)


def to_host(arrays: Any) -> Any:
    """Returns the arrays in NumPy. If they span processes, all of those must call this."""

    def fetch(array: jax.Array) -> np.ndarray:
        return np.asarray(array) if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(fetch, arrays)
