"""This module says whether a config fits some hardware, and if not, what would help."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp

from boundary_jax.config import with_overrides
from boundary_jax.engines.layouts import JAX_ENGINE_SHARE, MEMORY_SHARES
from boundary_jax.errors import InputError
from boundary_jax.model.architecture import read_architecture
from boundary_jax.model.backbones import KNOWN_CONFIGS
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import declared_architecture, find_model
from boundary_jax.model.weights import weight_shapes
from boundary_jax.runs.memory import choose_remat, process_memory
from boundary_jax.runs.settings import Settings, resolve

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

    @property
    def training(self) -> int:
        """The trainer has this many of the devices."""
        return self.devices // 2 if self.layout == "split" else self.devices

    @property
    def trainer_limit(self) -> float:
        usual = JAX_ENGINE_SHARE if self.layout == "jax" else MEMORY_SHARES[self.layout][0]
        return (self.trainer_share or usual) * self.memory


@dataclass(frozen=True)
class Budget:
    """A budget holds the bytes that one process needs on each device that it uses, and the most that it may have."""

    process: str
    parts: Mapping[str, float]
    limit: float

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def planned_spec(settings: Settings, hardware: Hardware) -> ModelSpec:
    """Returns the spec that the trainer would choose on that hardware, where `auto` is bfloat16."""
    settings.require("model.name")
    name, model = settings["model.name"], settings.model
    known = KNOWN_CONFIGS.get(name)
    architecture = read_architecture(known) if known else declared_architecture(find_model(name, weights=False))
    spec = ModelSpec(architecture, model.dtype.replace("auto", "bfloat16"), lora_rank=model.lora_rank)
    spec = replace(spec, attention="cudnn" if model.fused_attention and spec.dtype == "bfloat16" else "plain")
    return choose_remat(settings, spec, hardware.training, hardware.layout == "jax", hardware.trainer_limit)


def plan(settings: Settings, hardware: Hardware) -> list[Budget]:
    serving, with_engine = hardware.devices - hardware.training or hardware.devices, hardware.layout == "jax"
    if not (with_engine or (hardware.training and serving % hardware.server_tp == 0)):
        raise InputError(
            f"{hardware.devices} device(s) cannot hold the {hardware.layout} layout with servers of that size"
        )
    spec = planned_spec(settings, hardware)
    trainer = Budget("trainer", process_memory(settings, spec, hardware.training, with_engine), hardware.trainer_limit)
    if with_engine:
        return [trainer]
    server_limit = (hardware.server_share or MEMORY_SHARES[hardware.layout][1]) * hardware.memory
    return [trainer, Budget("server", _server_memory(settings, spec, hardware.server_tp, serving), server_limit)]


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
