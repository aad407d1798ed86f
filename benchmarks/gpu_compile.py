"""Compiles the presets for GPUs that are not here, and reads memory, loops and collectives off the programs.

benchmarks/gpu_compile.sh installs the compiler and runs this. Memory is per device, without cuDNN's workspace, which
only a real GPU reports. FLOPs are those of matmuls and attention on all devices, for one step on a made-up batch.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies
from jax.extend import core
from jax.sharding import Mesh
from tabulate import tabulate

from boundary_jax.config import load_config, with_overrides
from boundary_jax.configs import akbe, bapo, saas
from boundary_jax.engines.cached_model import Chunks, bucketed, decode_programs
from boundary_jax.model import sharding
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.weights import LAYERS, compute_dtype, sharded_shapes, weight_shapes, without_lora
from boundary_jax.runs import memory
from boundary_jax.runs.assembly import make_schedule
from boundary_jax.runs.plan import Hardware, plan, planned_spec
from boundary_jax.runs.settings import Settings, resolve
from boundary_jax.training import update
from boundary_jax.training.optimizer import adamw
from boundary_jax.training.packing import Example, Rows, empty_rows

_PAPERS = {"bapo": bapo, "saas": saas, "akbe": akbe}
_EVERY = [f"{name}:{backbone}" for name, paper in _PAPERS.items() for backbone in paper.BACKBONES]
_EVERY += ["counterfactual:qwen2.5-7b", *(f"{name}:lora" for name in _PAPERS)]
_EVERY += ["akbe model.name=Qwen/Qwen3-30B-A3B model.lora_rank=16"]
OUTPUT = flags.DEFINE_string("output", None, "The JSON file to write.", required=True)
PRESETS = flags.DEFINE_list("presets", _EVERY, 'Each may have overrides, as in "bapo model.lora_rank=16".')

_NODE, _CARD = Hardware(8, 96e9, "shared", server_tp=2), Hardware(1, 24e9, "jax", server_tp=1)
_H20 = """gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 78 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 clock_rate_ghz: 1.98
  memory_bandwidth: 4022784000000 l2_cache_size: 62914560 device_memory_size: 102000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 cuda_compute_capability { major: 9 minor: 0 } }
  platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA H20" """
_COLLECTIVE = r" (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
_DECODE_POSITION = 3000


def gpus(count: int) -> np.ndarray:
    return np.array(topologies.get_topology_desc("node", "cuda", target_config=_H20, topology="1x1x8").devices[:count])


def placed(arrays: Any, where: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where), arrays)


class Update:
    """It traces the trainer's own programs from abstract shapes."""

    def __init__(self, settings: Settings, spec: ModelSpec, devices: int) -> None:
        shape = sharding.abstract_mesh(devices, **vars(settings.mesh))
        self.mesh = Mesh(gpus(devices).reshape(shape.axis_sizes), shape.axis_names)
        self.settings, self.spec, self.sizes = settings, spec, memory.update_settings(settings)
        optimizer = adamw(settings.optimizer, make_schedule(settings))
        begin, _, self._accumulate, apply = update.update_programs(
            spec, self.mesh, settings.loss, self.sizes, optimizer
        )
        self.trainable = update.trainable_shapes(spec, self.mesh)
        base = sharded_shapes(without_lora(spec), self.mesh)
        self.base = {name: like.update(dtype=compute_dtype(name, spec)) for name, like in base.items()}
        self.frozen = self.base if spec.lora_rank else {}
        self.apply = apply.trace(update.TrainState(self.trainable, begin.eval_shape(self.trainable)), self.trainable)
        self.full = empty_rows(
            self.sizes.rows_per_device * sharding.row_devices(self.mesh), self.sizes.padded_row_tokens
        )
        self.passes = cache(self._passes)

    def _passes(self, length: int) -> dict[str, Any]:
        rows = placed(update.shortened(self.full, length), sharding.row_sharding(self.mesh))
        logprobs, forward = rows.terms.advantage, update.compiled_forward
        weights = (self.trainable, self.trainable, self.frozen)
        return {
            "gradient": self._accumulate.trace(*weights, rows, logprobs, True, logprobs),
            "old": forward.trace(self.spec, self.sizes, self.frozen | self.trainable, rows),
            "reference": forward.trace(without_lora(self.spec), self.sizes, self.base, rows),
        }

    def flops(self, shortcuts: bool) -> float:
        """Returns a step's, pass by pass as `Trainer.step` makes them. Without `shortcuts` no old pass is skipped."""
        total = 0.0
        for number, examples in enumerate(made_up_batch(self.settings)):
            examples = examples if shortcuts else [replace(example, advantage=1.0) for example in examples]
            for rows in update.micro_batches(examples, self.sizes, sharding.row_devices(self.mesh)):
                old, reference = number and update.needs_old_policy(rows), self.settings.loss.kl
                total += sum(self._flops(name, rows) for name in ["gradient", *["old"] * bool(old)])
                total += self._flops("reference", rows) if reference else 0
        return total

    def _flops(self, name: str, rows: Rows) -> float:
        chunks = math.ceil(rows.counts.max() / self.sizes.head_chunk)
        return count_flops(self.passes(rows.tokens.shape[1])[name].jaxpr.jaxpr, chunks)


def count_flops(jaxpr: core.Jaxpr, chunks: int) -> float:
    """Counts a traced program's matmuls and causal attention. Its only `while` loops are the head's, over `chunks`."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params, shapes = equation.primitive.name, equation.params, [v.aval.shape for v in equation.invars]
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            total += 2 * equation.outvars[0].aval.size * math.prod(shapes[0][axis] for axis in contracted)
        elif name.startswith("dot_product_attention"):  # It does 2 matmuls forward and 5 backward, on half the scores.
            total += (5 if "bwd" in name else 2) * math.prod(shapes[0]) * shapes[1][1]
        else:
            repeats = {"scan": params.get("length"), "while": chunks}.get(name, 1)
            repeats = params["mesh"].size if name == "shard_map" else repeats
            total += repeats * sum(count_flops(inner, chunks) for inner in core.jaxprs_in_params(params))
    return total


def made_up_batch(settings: Settings) -> Iterator[list[Example]]:
    """Yields a step's mini-batches. A rollout makes one to three searches, and half of the groups are flat."""
    rng, questions, limit = np.random.default_rng(0), settings.data.questions_per_step, settings.rollout.context_tokens
    instruction, per_update = rng.integers(1000, size=200), settings.batching.questions_per_update or questions
    results = min(140 * settings.retrieval.top_k, settings.retrieval.max_tokens)

    def rollout(prompt: np.ndarray, advantage: float) -> Example:
        spans = [len(prompt), *[rng.integers(40, 160), results] * rng.integers(1, 4), rng.integers(40, 160)]
        mask = np.repeat(np.arange(len(spans)) % 2 == 1, spans)[:limit]
        tokens = np.r_[prompt, rng.integers(1000, size=len(mask) - len(prompt))].astype(np.int32)
        return Example(tokens, mask, np.zeros(mask.sum()), advantage, 1.0)

    for _ in range(questions // per_update):
        prompts = [np.r_[instruction, rng.integers(1000, size=30)] for _ in range(per_update)]
        examples = [
            rollout(prompt, n % 2) for n, prompt in enumerate(prompts) for _ in range(settings.method.group_size)
        ]
        yield [example for example in examples if example.advantage or settings.loss.kl or settings.loss.entropy]


def compile_update(settings: Settings, hardware: Hardware) -> dict[str, Any]:
    budget, spec = plan(settings, hardware)[0], planned_spec(settings, hardware)
    traced = Update(settings, spec, hardware.devices)
    length = traced.sizes.padded_row_tokens
    gradient, apply = (program.lower().compile() for program in (traced.passes(length)["gradient"], traced.apply))
    base = sum(math.prod(like.sharding.shard_shape(like.shape)) * like.dtype.itemsize for like in traced.base.values())
    held = apply.memory_analysis().argument_size_in_bytes + base * bool(spec.lora_rank or settings.loss.kl)
    held += sum(size for part, size in budget.parts.items() if part.startswith("engine"))
    scratch = max(program.memory_analysis().temp_size_in_bytes for program in (gradient, apply))
    (backward,) = re.findall(r"= \((.*)\) custom-call\(.*fmha\w*Backward", gradient.as_text())
    return {
        "compiled_gb": (held + scratch) / 1e9,
        "plan_gb": budget.total / 1e9,
        "limit_gb": budget.limit / 1e9,
        "saved": [] if spec.remat else spec.saved,
        "mask_gradient": f",{length},{length}]" in backward,
        "update_flops": traced.flops(shortcuts=True),
        "update_flops_without_shortcuts": Update(settings, replace(spec, remat=True), hardware.devices).flops(False),
    }


def compile_decode(settings: Settings, hardware: Hardware) -> dict[str, int]:
    """Compiles a token's programs at the full batch. A loop's body counts once, however often it runs."""
    spec, rollout = without_lora(planned_spec(settings, hardware)), settings.rollout
    arch, shape = spec.architecture, sharding.abstract_engine_mesh(hardware.devices, spec.architecture.kv_heads)
    mesh = Mesh(gpus(hardware.devices).reshape(shape.axis_sizes), shape.axis_names)

    def weight(name: str, size: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        where = sharding.engine_sharding(mesh, name, size)
        return jax.ShapeDtypeStruct(size, compute_dtype(name, spec), sharding=where)

    shapes = weight_shapes(spec)
    layer = {n.removeprefix(LAYERS): weight(n, w.shape[1:]) for n, w in shapes.items() if n.startswith(LAYERS)}
    head, norm = (weight(name, shapes[name].shape) for name in ("embed_tokens.weight", "norm.weight"))
    size = (rollout.concurrency * rollout.context_tokens + 1, arch.kv_heads, arch.head_size)
    pool = jax.ShapeDtypeStruct(size, np.uint16, sharding=sharding.pool_sharding(mesh, size))
    widths = (1, 1, 1, rollout.context_tokens)
    chunks = bucketed(Chunks(*(np.full((rollout.concurrency, width), _DECODE_POSITION, np.int32) for width in widths)))
    hidden = np.zeros((rollout.concurrency, 1, arch.width), np.float32)
    (chunks, hidden), programs = (
        placed((chunks, hidden), sharding.replicated(mesh)),
        decode_programs(spec, pool.sharding),
    )
    steps = (
        (1, programs.embed.trace(head, chunks)),
        (arch.layers, programs.run_layer.trace(layer, (pool, pool), hidden, chunks)),
        (1, programs.logits.trace(norm, head, hidden)),
    )
    lines = [line for count, step in steps for line in launched(step.lower().compile().as_text()) * count]
    collectives = [line for line in lines if re.search(_COLLECTIVE, line)]
    return {
        "loops_of_unknown_length": sum(" while(" in line and "known_trip_count" not in line for line in lines),
        "kernels_per_token": sum(bool(re.search(r" (fusion|custom-call|copy|sort)\(", line)) for line in lines),
        "collectives_per_token": len(collectives),
        "collectives_inside_attention": sum("cached_attention" in line for line in collectives),
    }


def launched(hlo: str) -> list[str]:
    """Returns the instructions that are not inside a fusion."""
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo))
    computations = re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    return [line for name, body in computations if name not in fused for line in body.splitlines()]


def main(_: list[str]) -> None:
    # Our code and cuDNN's wrapper ask these of a device.
    jax.default_backend, cudnn.check_cudnn_version = lambda: "gpu", lambda: 91200
    cudnn.check_compute_capability = cudnn.is_cuda_compute_capability_equal = lambda _: True
    presets, decodes = {}, {}
    for preset in PRESETS.value:
        name, *changes = preset.split()
        fields = {path: int(value) if value.isdecimal() else value for path, value in (c.split("=") for c in changes)}
        settings = resolve(with_overrides(load_config(name), fields))
        hardware = _CARD if name.endswith(":lora") else _NODE
        presets[preset], decodes[preset] = compile_update(settings, hardware), compile_decode(settings, hardware)
        print(preset, presets[preset], decodes[preset], flush=True)
    worst = {key: max(decode[key] for decode in decodes.values()) for key in decodes[preset]}
    Path(OUTPUT.value).write_text(json.dumps({"presets": presets, "decode": worst | {"presets": decodes}}, indent=2))
    print(tabulate([{"preset": name} | found for name, found in presets.items()], "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    app.run(main)
