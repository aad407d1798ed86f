"""A model's weights are a flat dictionary, such as {"layers.mlp.up_proj.weight": [layers, out, in]}.

Checkpoints, sharding rules and the optimiser all use this form, which no Flax release can change.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import Mesh

from boundary_jax.model.decoder import Decoder, ModelSpec
from boundary_jax.model.sharding import weight_sharding

Weights = dict[str, jax.Array]

LAYERS = "layers."


def resolve_dtype(name: str) -> str:
    """`auto` is bfloat16, except on a CPU that would emulate it, more slowly than float32."""
    if name != "auto":
        return name
    cpu_info = Path("/proc/cpuinfo")
    native = jax.default_backend() != "cpu" or (cpu_info.exists() and "bf16" in cpu_info.read_text())
    return "bfloat16" if native else "float32"


def weights_of(module: nnx.Module) -> dict[str, Any]:
    return traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(module)), sep=".")


def bind[Module: nnx.Module](
    kind: Callable[[ModelSpec, nnx.Rngs], Module], spec: ModelSpec, weights: Mapping[str, jax.Array]
) -> Module:
    """Returns a `Decoder` or a `Layer` that holds `weights`."""
    graph, state = nnx.split(_abstract(kind, spec))
    nnx.replace_by_pure_dict(state, traverse_util.unflatten_dict(dict(weights), sep="."))
    return nnx.merge(graph, state)


def _abstract[Module: nnx.Module](kind: Callable[[ModelSpec, nnx.Rngs], Module], spec: ModelSpec) -> Module:
    return nnx.eval_shape(lambda: kind(spec, nnx.Rngs(0)))


def weight_shapes(spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    return weights_of(_abstract(Decoder, spec))


def sharded_shapes(spec: ModelSpec, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    shapes = weight_shapes(spec)
    return {name: like.update(sharding=weight_sharding(mesh, name, like.shape)) for name, like in shapes.items()}


def trainable_shapes(spec: ModelSpec, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: like for name, like in sharded_shapes(spec, mesh).items() if is_adapter(name) or not spec.lora_rank}


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def compute_dtype(name: str, spec: ModelSpec) -> str:
    """Returns the dtype in which to hold a frozen weight. Norms apply in float32, so they must not be rounded."""
    return "float32" if name.endswith("norm.weight") else spec.dtype


def weights_digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(np.asarray(weights[name]).tobytes())
    return digest.hexdigest()


def without_lora(spec: ModelSpec) -> ModelSpec:
    return replace(spec, lora_rank=0)


def new_adapters(spec: ModelSpec, seed: int, mesh: Mesh) -> Weights:
    """Returns initial LoRA weights, which leave the model unchanged."""

    def initialize() -> Weights:
        weights = weights_of(Decoder(spec, nnx.Rngs(seed)))
        return {name: weight for name, weight in weights.items() if is_adapter(name)}

    shardings = {name: like.sharding for name, like in trainable_shapes(spec, mesh).items()}
    return jax.jit(initialize, out_shardings=shardings)()


def _merged_weight(weights: Weights, name: str, lora_scale: float) -> jax.Array:
    """Returns one base weight, with its adapter added if it has one."""
    stem = name.removesuffix(".weight")
    if f"{stem}.lora_a" not in weights:
        return weights[name]
    change = jnp.matmul(weights[f"{stem}.lora_b"], weights[f"{stem}.lora_a"], precision="highest")
    return weights[name] + lora_scale * change


def merged_weights(weights: Weights, lora_scale: float, layer: int | None = None) -> Weights:
    """Returns base weights with their adapters added: one layer of stacked ones, or with no `layer` all of them."""
    own = weights if layer is None else {name: weight[layer] for name, weight in weights.items()}
    return {name: _merged_weight(own, name, lora_scale) for name in own if not is_adapter(name)}
