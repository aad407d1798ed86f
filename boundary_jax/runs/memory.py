"""These functions estimate the bytes that the trainer and the JAX engine need on each device, from shapes alone.

benchmarks/gpu_compile.sh checks them against XLA's GPU compiler.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from boundary_jax.model import sharding
from boundary_jax.model.attention import QUERY_BLOCK
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.experts import block_layout
from boundary_jax.model.matmul import EVERYTHING_SAVED, SAVED, SAVED_GATE, SAVED_UP
from boundary_jax.model.sharding import AnyMesh
from boundary_jax.model.weights import LAYERS, is_adapter, weight_shapes
from boundary_jax.runs.settings import Settings
from boundary_jax.training.update import UpdateSettings

Shapes = Mapping[str, jax.ShapeDtypeStruct]

_ROOM = 0.9  # Saved values may fill a device up to this share of its limit.


def update_settings(settings: Settings) -> UpdateSettings:
    batching, rollout = settings.batching, settings.rollout
    row_tokens = batching.row_tokens or rollout.context_tokens
    return UpdateSettings(row_tokens, batching.rows_per_device, batching.head_chunk, rollout.temperature)


def process_memory(settings: Settings, spec: ModelSpec, devices: int, with_engine: bool) -> dict[str, float]:
    """Returns the parts of the training process, which holds the JAX engine too unless there are servers."""
    return trainer_memory(settings, spec, devices) | (_engine_memory(settings, spec, devices) if with_engine else {})


def choose_remat(settings: Settings, spec: ModelSpec, devices: int, with_engine: bool, limit: float) -> ModelSpec:
    """Unless `model.remat` is set, the layers save as many projections as `limit` bytes leave room for."""
    if settings.model.remat is not None:
        return replace(spec, remat=settings.model.remat)
    subsets = (saved for size in (3, 2, 1) for saved in itertools.combinations(EVERYTHING_SAVED, size))
    options = [replace(spec, remat=False, saved=saved) for saved in subsets]
    needs = {option: sum(process_memory(settings, option, devices, with_engine).values()) for option in options}
    fitting = [option for option in options if needs[option] <= _ROOM * limit]
    return max(fitting, key=needs.__getitem__, default=replace(spec, remat=True))


def trainer_memory(settings: Settings, spec: ModelSpec, devices: int) -> dict[str, float]:
    mesh, shapes = sharding.abstract_mesh(devices, **vars(settings.mesh)), weight_shapes(spec)
    half = jnp.dtype(spec.dtype).itemsize
    adapters = {name: like for name, like in shapes.items() if is_adapter(name)}
    everything, trained = (_per_device(part, mesh, sharding.weight_sharding) for part in (shapes, adapters or shapes))
    needs_reference = (settings.loss.kl or settings.loss.dpo_beta) and not adapters
    return {
        "weights": 4 * trained + half * (everything - trained),
        "gradients": 2 * 4 * trained,  # These are the sum so far, and one micro-batch's.
        "optimiser": 2 * 4 * trained,
        "reference": half * everything if needs_reference else 0,
        "activations": _activations(spec, shapes, mesh, update_settings(settings)),
    }


def _per_device(shapes: Shapes, mesh: AnyMesh, rule: Callable[[AnyMesh, str, tuple[int, ...]], NamedSharding]) -> int:
    """Returns how many of these parameters one device holds."""
    return sum(math.prod(rule(mesh, name, like.shape).shard_shape(like.shape)) for name, like in shapes.items())


def _activations(spec: ModelSpec, shapes: Shapes, mesh: AnyMesh, settings: UpdateSettings) -> float:
    """Counts the values that are live at once. Those in the compute dtype count by their share of a float32."""
    arch, length, tensor = spec.architecture, settings.padded_row_tokens, mesh.shape["tensor"]
    tokens, heads = length * settings.rows_per_device, arch.heads * arch.head_size
    half, mlp, mlp_outputs, blocks = jnp.dtype(spec.dtype).itemsize / 4, float(arch.mlp_width), 0.0, 0
    if arch.experts:
        block, blocks = block_layout(tokens * arch.active_experts // tensor, arch.experts)
        mlp, mlp_outputs = (block * blocks * tensor / tokens * width for width in (arch.mlp_width, arch.width))
    narrow = heads + 2 * arch.kv_heads * arch.head_size + arch.width * tensor + mlp_outputs
    projections = sum({SAVED: narrow, SAVED_GATE: mlp, SAVED_UP: mlp}[group] for group in spec.saved) * (not spec.remat)
    saved = arch.layers * tokens * (arch.width + half * projections) / tensor
    one_layer = half * tokens * ((6 * mlp + 3 * mlp_outputs) / tensor + 12 * max(arch.width, heads))
    scores = tokens * (6 * QUERY_BLOCK * arch.heads if spec.attention == "plain" else length)  # Or else the mask.
    layer = sum(like.size for name, like in shapes.items() if name.startswith(LAYERS)) / arch.layers
    gathered = half * (3 * layer / (1 if arch.experts else tensor) + 4 * blocks * arch.width * arch.mlp_width)
    gathered *= 1.5 if arch.experts else 1  # Their gradient is summed whole, before it is split again.
    logits = 4 * settings.head_chunk * settings.rows_per_device * arch.vocab_size / tensor
    head = (1 if spec.lora_rank else 3) * arch.vocab_size * arch.width / tensor / mesh.shape["fsdp"]
    embedded = 2 * tokens * arch.width * mesh.shape["fsdp"] * (tensor > 1)  # XLA gathers it to split it anew.
    return 4 * (saved + one_layer + scores + gathered + logits + head + embedded)


def _engine_memory(settings: Settings, spec: ModelSpec, devices: int) -> dict[str, float]:
    arch, mesh = spec.architecture, sharding.abstract_engine_mesh(devices, spec.architecture.kv_heads)
    pool = (settings.rollout.concurrency * settings.rollout.context_tokens, arch.kv_heads, arch.head_size)
    entries = 2 * arch.layers * math.prod(sharding.pool_sharding(mesh, pool).shard_shape(pool))
    weights = _per_device(weight_shapes(ModelSpec(arch)), mesh, sharding.engine_sharding)
    return {
        "engine's weights": jnp.dtype(spec.dtype).itemsize * weights,
        "engine's cache": jnp.dtype(settings.rollout.cache_dtype).itemsize * entries,
    }
