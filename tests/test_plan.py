"""The papers' presets at full size, with no accelerator: they compile, fit, and lower for a TPU."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from boundary_jax.cli.main import run
from boundary_jax.config import load_config, with_overrides
from boundary_jax.configs import akbe, bapo, saas
from boundary_jax.engines.cached_model import Chunks, decode_programs
from boundary_jax.engines.engine import Sampling
from boundary_jax.engines.sampling import sample
from boundary_jax.model.sharding import engine_mesh, engine_sharding, make_mesh, pool_sharding
from boundary_jax.model.weights import LAYERS, weight_shapes
from boundary_jax.runs.memory import trainer_memory
from boundary_jax.runs.plan import Hardware, plan, planned_spec, remedies, shortfall
from boundary_jax.runs.settings import resolve
from tests.compiling import H20S, traced_update

PAPERS = {"bapo": bapo, "saas": saas, "akbe": akbe}
PRESETS = [f"{name}:{backbone}" for name, paper in PAPERS.items() for backbone in paper.BACKBONES]
SHARDED = ["bapo:qwen2.5-3b", "bapo:qwen2.5-14b", "akbe:qwen3-4b"]


@pytest.fixture(scope="module")
def compiled(request):
    command = [sys.executable, "-m", "tests.compiling", *SHARDED]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=request.config.rootpath))


@pytest.mark.slow
@pytest.mark.parametrize("preset", SHARDED)
def test_the_update_compiles_on_8_devices_in_what_plan_says_and_holds_no_whole_weight(compiled, preset):
    config, found = load_config(preset), compiled[preset]
    planned = trainer_memory(resolve(config), planned_spec(resolve(config), H20S), 8)
    assert found["unsharded"] == []
    # The state is the weights, the moments and the gradient's sum. A micro-batch's gradient is scratch.
    assert found["state"] == pytest.approx(planned["weights"] + planned["optimiser"] + planned["gradients"] / 2, 0.01)


@pytest.mark.slow
def test_the_gpu_compiler_agrees_with_plan_and_needs_no_host_in_a_decode_step(request, tmp_path):
    script, output = request.config.rootpath / "benchmarks/gpu_compile.sh", tmp_path / "compiled.json"
    flags = [f"--output={output}", "--presets=bapo:qwen2.5-7b"]
    subprocess.run([script, *flags], check=True)
    found = json.loads(output.read_text())
    (update,), decode = found["presets"].values(), found["decode"]
    assert 0.9 * update["plan_gb"] < update["compiled_gb"] <= update["plan_gb"] <= 0.9 * update["limit_gb"]
    assert not update["mask_gradient"]
    assert update["update_flops"] < 0.9 * update["update_flops_without_shortcuts"]
    assert decode["loops_of_unknown_length"] == decode["collectives_inside_attention"] == 0
    assert decode["collectives_per_token"] > 0


@pytest.mark.parametrize("preset", [*PRESETS, "counterfactual:qwen2.5-7b"])
def test_every_preset_fits_a_node_of_h20s(preset):
    assert not shortfall(plan(resolve(load_config(preset)), H20S))


@pytest.mark.parametrize("paper", PAPERS)
def test_the_lora_preset_fits_one_24_gb_gpu(paper):
    assert not shortfall(plan(resolve(load_config(f"{paper}:lora")), Hardware(1, 24e9, "jax", server_tp=1)))


def test_a_plan_that_does_not_fit_says_what_would(capsys):
    command = ["plan", "--config=bapo:qwen2.5-7b", "--memory_gb=48"]
    assert run(command) == 1
    enough = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "enough by itself" in line]
    assert enough
    assert [run([*command, flag]) for flag in enough] == [0] * len(enough)


def test_layers_save_more_where_there_is_more_room_unless_remat_is_set():
    def saved(memory, **fields):
        settings = resolve(with_overrides(load_config("bapo:qwen2.5-7b"), fields))
        spec = planned_spec(settings, Hardware(8, memory, "shared", server_tp=2))
        return () if spec.remat else spec.saved

    assert [saved(memory) for memory in (60e9, 96e9, 141e9)] == [(), ("gate", "up"), ("saved", "gate", "up")]
    assert saved(141e9, **{"model.remat": True}) == ()
    assert len(saved(60e9, **{"model.remat": False})) == 3


def test_a_mixture_of_experts_is_planned_with_all_its_experts():
    settings = resolve(with_overrides(load_config("akbe"), {"model.name": "Qwen/Qwen3-30B-A3B"}))
    trainer, server = plan(settings, H20S)
    assert server.parts["weights"] == pytest.approx(30.5e9, 0.01)  # It is half of the model, in bfloat16.
    assert trainer.total > trainer.limit


def test_a_remedy_that_changes_nothing_is_not_offered():
    offered = dict(remedies(resolve(load_config("bapo:qwen2.5-14b")), Hardware(8, 40e9, "shared", server_tp=2)))
    assert "--devices=16" in offered
    assert "--config.model.remat=True" not in offered


def test_the_update_lowers_for_a_tpu():
    for traced in traced_update(load_config("akbe:qwen3-4b"), make_mesh(1, 2, 2)):
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        assert "mhlo.num_partitions = 4" in text


def test_the_decode_step_lowers_for_a_tpu():
    config = load_config("bapo:qwen2.5-3b")  # Its 2 key-value heads do not cover the 4 devices.
    spec, rows, context = planned_spec(resolve(config), H20S), 32, resolve(config).rollout.context_tokens
    shape, mesh = spec.architecture, engine_mesh(jax.devices(), spec.architecture.kv_heads)

    def like(name, size):
        return jax.ShapeDtypeStruct(size, jnp.bfloat16, sharding=engine_sharding(mesh, name, size))

    shapes = weight_shapes(spec)
    layer = {n.removeprefix(LAYERS): like(n, w.shape[1:]) for n, w in shapes.items() if n.startswith(LAYERS)}
    head, norm = (like(name, shapes[name].shape) for name in ("embed_tokens.weight", "norm.weight"))
    size = (rows * context + 1, shape.kv_heads, shape.head_size)
    pool = jax.ShapeDtypeStruct(size, jnp.uint16, sharding=pool_sharding(mesh, size))
    chunks = Chunks(*(np.zeros((rows, width), np.int32) for width in (1, 1, 1, context)))
    programs, hidden = decode_programs(spec, pool.sharding), np.zeros((rows, 1, shape.width), np.float32)
    steps = [
        programs.embed.trace(head, chunks),
        programs.run_layer.trace(layer, (pool, pool), hidden, chunks),
        programs.logits.trace(norm, head, hidden),
    ]
    for traced in steps:
        assert "mhlo.num_partitions = 4" in traced.lower(lowering_platforms=("tpu",)).as_text()
    logits, uniforms = jax.ShapeDtypeStruct((rows, shape.vocab_size), "float32"), np.zeros((rows, 2), np.float32)
    drawing = sample.trace(logits, np.arange(rows), uniforms, None, Sampling()).lower(lowering_platforms=("tpu",))
    assert drawing.out_info[0].shape == (rows,)
