"""This module estimates the memory that a config needs on each device, from shapes alone."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from boundary_jax.config import with_overrides
from boundary_jax.engines.layouts import JAX_ENGINE_SHARE, MEMORY_SHARES
from boundary_jax.errors import InputError
from boundary_jax.model import sharding
from boundary_jax.model.architecture import read_architecture
from boundary_jax.model.attention import QUERY_BLOCK
from boundary_jax.model.backbones import KNOWN_CONFIGS
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import declared_architecture, find_model
from boundary_jax.model.sharding import AnyMesh
from boundary_jax.model.weights import LAYERS, is_adapter, weight_shapes
from boundary_jax.runs.assembly import update_settings
from boundary_jax.runs.settings import Settings, resolve
from boundary_jax.training.update import UpdateSettings

Shapes = Mapping[str, jax.ShapeDtypeStruct]

_WIKI18_INDEX = 21_015_324 * 768 * 2  # This counts bytes, in half precision.
_FEWEST_ROLLOUTS = 4  # A server's KV cache should hold this many rollouts of full length.


@dataclass(frozen=True)
class Hardware:
    devices: int
    memory: float  # Each device has this many bytes.
    layout: str  # It is a key of `layouts.MEMORY_SHARES`, or "jax" for the JAX engine and no servers.
    server_tp: int
    trainer_share: float | None = None
    server_share: float | None = None


@dataclass(frozen=True)
class Budget:
    """A budget holds the bytes that one process needs on each device that it uses, and the most that it may have."""

    process: str
    parts: Mapping[str, float]
    limit: float

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def planned_spec(settings: Settings) -> ModelSpec:
    """Returns the model's spec on an accelerator, where `auto` is bfloat16."""
    settings.require("model.name")
    name, model = settings["model.name"], settings.model
    known = KNOWN_CONFIGS.get(name)
    architecture = read_architecture(known) if known else declared_architecture(find_model(name, weights=False))
    return ModelSpec(architecture, model.dtype.replace("auto", "bfloat16"), model.remat, model.lora_rank)


def plan(settings: Settings, hardware: Hardware) -> list[Budget]:
    spec, devices = planned_spec(settings), hardware.devices
    if hardware.layout == "jax":
        parts = trainer_memory(settings, spec, devices) | _engine_memory(settings, spec, devices)
        return [Budget("trainer", parts, (hardware.trainer_share or JAX_ENGINE_SHARE) * hardware.memory)]
    training = devices // 2 if hardware.layout == "split" else devices
    serving = devices - training or devices
    if not training or serving % hardware.server_tp:
        raise InputError(f"{devices} device(s) cannot hold the {hardware.layout} layout with servers of that size")
    trainer_share, server_share = MEMORY_SHARES[hardware.layout]
    trainer_limit = (hardware.trainer_share or trainer_share) * hardware.memory
    server_limit = (hardware.server_share or server_share) * hardware.memory
    return [
        Budget("trainer", trainer_memory(settings, spec, training), trainer_limit),
        Budget("server", _server_memory(settings, spec, hardware.server_tp, serving), server_limit),
    ]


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
    """Estimates bytes by counting float32 arrays that are live at once. tests/test_plan.py checks it against XLA."""
    shape, length, tensor = spec.architecture, settings.padded_row_tokens, mesh.shape["tensor"]
    tokens, heads = length * settings.rows_per_device, shape.heads * shape.head_size
    projections = heads + 2 * shape.kv_heads * shape.head_size + 2 * shape.width + 2 * shape.mlp_width
    kept = shape.layers * tokens * (shape.width + (0 if spec.remat else projections)) / tensor
    one_layer = tokens * (6 * shape.mlp_width / tensor + 12 * max(shape.width, heads))
    scores = 6 * tokens * QUERY_BLOCK * shape.heads
    gathered = 3 * sum(like.size for name, like in shapes.items() if name.startswith(LAYERS)) / shape.layers / tensor
    logits = 4 * settings.head_chunk * settings.rows_per_device * shape.vocab_size / tensor
    head = (1 if spec.lora_rank else 3) * shape.vocab_size * shape.width / tensor / mesh.shape["fsdp"]
    return 4 * (kept + one_layer + scores + gathered + logits + head)


def _engine_memory(settings: Settings, spec: ModelSpec, devices: int) -> dict[str, float]:
    shape, mesh = spec.architecture, sharding.abstract_engine_mesh(devices, spec.architecture.kv_heads)
    pool = (settings.rollout.concurrency * settings.rollout.context_tokens, shape.kv_heads, shape.head_size)
    entries = 2 * shape.layers * math.prod(sharding.pool_sharding(mesh, pool).shard_shape(pool))
    weights = _per_device(weight_shapes(ModelSpec(shape)), mesh, sharding.engine_sharding)
    return {
        "engine's weights": jnp.dtype(spec.dtype).itemsize * weights,
        "engine's cache": jnp.dtype(settings.rollout.cache_dtype).itemsize * entries,
    }


def _server_memory(settings: Settings, spec: ModelSpec, tp: int, gpus: int) -> dict[str, float]:
    """Returns the least memory that is of use to a server. SGLang gives its KV cache whatever else it is allowed."""
    shape, half = spec.architecture, jnp.dtype(spec.dtype).itemsize
    per_token = 2 * shape.layers * math.ceil(shape.kv_heads / tp) * shape.head_size * half
    return {
        "weights": half * sum(like.size for like in weight_shapes(ModelSpec(shape)).values()) / tp,
        f"cache for {_FEWEST_ROLLOUTS} full rollouts": _FEWEST_ROLLOUTS * settings.rollout.context_tokens * per_token,
        "index": _index_bytes(settings) / gpus,
    }


def _index_bytes(settings: Settings) -> float:
    """Returns the index's GPU memory, at most half of its FAISS file. With nothing to search, node.sh takes wiki-18."""
    retrieval = settings.retrieval
    if retrieval.url or not retrieval.index:
        return 0 if retrieval.is_set else _WIKI18_INDEX
    index = Path(retrieval.index).expanduser()
    return sum(file.stat().st_size for file in ([index] if index.is_file() else index.glob("index.faiss"))) / 2


def remedies(settings: Settings, hardware: Hardware) -> Iterator[tuple[str, bool]]:
    """Yields each flag that lessens the shortfall, and whether it is enough. The first do not alter the experiment."""
    mesh, limits = settings.mesh, settings.rollout
    on_hardware = {
        "--layout=split": {"layout": "split"} if hardware.layout == "shared" else {},
        "--layout=shared": {"layout": "shared"} if hardware.layout == "split" else {},
        f"--server_tp={2 * hardware.server_tp}": {"server_tp": 2 * hardware.server_tp},
        f"--devices={2 * hardware.devices}": {"devices": 2 * hardware.devices},
    }
    in_config = {
        "model.remat": True,
        "batching.rows_per_device": 1,
        "mesh.tensor": 2 * mesh.tensor,
        "rollout.concurrency": max(1, limits.concurrency // 4),
        "model.lora_rank": settings.model.lora_rank or 16,
        "rollout.max_response_tokens": limits.max_response_tokens // 2,
    }
    trials = [(flag, settings, replace(hardware, **change)) for flag, change in on_hardware.items()]  # type: ignore[arg-type]
    for field, value in in_config.items():
        trials.append((f"--config.{field}={value}", resolve(with_overrides(settings.config, {field: value})), hardware))
    before = shortfall(plan(settings, hardware))
    for flag, changed, on in trials:
        try:
            after = shortfall(plan(changed, on))
        except InputError:  # The devices do not divide that way.
            continue
        if after < before:
            yield flag, after == 0


def shortfall(budgets: list[Budget]) -> float:
    """Returns how many bytes are lacking on a device, which is 0 if the config fits."""
    return sum(max(0, budget.total - budget.limit) for budget in budgets)
