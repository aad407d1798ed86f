"""The real programs of a preset, from abstract shapes. As a program, it reports on the presets that it is given."""

import json
import re
import sys

import jax
import numpy as np

from boundary_jax.config import load_config
from boundary_jax.model.sharding import make_mesh, row_devices, row_sharding
from boundary_jax.model.weights import is_adapter, sharded_shapes, trainable_shapes
from boundary_jax.runs.assembly import make_schedule, update_settings
from boundary_jax.runs.plan import planned_spec
from boundary_jax.runs.settings import resolve
from boundary_jax.training.optimizer import adamw
from boundary_jax.training.packing import empty_rows
from boundary_jax.training.update import TrainState, update_programs


def traced_update(config, mesh):
    """Adding a micro-batch to the gradient, and applying it."""
    config = resolve(config)
    spec, settings = planned_spec(config), update_settings(config)
    optimizer = adamw(config.optimizer, make_schedule(config))
    begin, _, accumulate, apply = update_programs(spec, mesh, config.loss, settings, optimizer)
    trainable, shapes = trainable_shapes(spec, mesh), sharded_shapes(spec, mesh)
    frozen = {n: like.update(dtype=spec.dtype) for n, like in shapes.items() if spec.lora_rank and not is_adapter(n)}
    rows = empty_rows(settings.rows_per_device * row_devices(mesh), settings.padded_row_tokens)
    rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=row_sharding(mesh)), rows)
    state = TrainState(trainable, begin.eval_shape(trainable))
    per_term = rows.terms.advantage
    return accumulate.trace(trainable, trainable, frozen, rows, per_term, True, per_term), apply.trace(state, trainable)


def report(preset):
    config = load_config(preset)
    mesh = make_mesh(**config.mesh)
    programs = [traced.lower().compile() for traced in traced_update(config, mesh)]
    texts = "".join(program.as_text() for program in programs)
    shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"(?:f32|bf16)\[([\d,]+)\]", texts)}
    weights = sharded_shapes(planned_spec(resolve(config)), mesh)
    whole = {name: like.shape for name, like in weights.items()}
    # In Qwen2.5-3B an eighth of the query projection has the shape of the whole key projection.
    shards = {tuple(sorted(like.sharding.shard_shape(like.shape))) for like in weights.values()}
    assert not shards & {tuple(sorted(shape)) for name, shape in whole.items() if "mlp" in name or "embed" in name}
    sizes = {tuple(sorted(shape)) for shape in shapes} - shards
    return {
        "scratch": max(program.memory_analysis().temp_size_in_bytes for program in programs),
        "state": programs[1].memory_analysis().argument_size_in_bytes,
        "unsharded": [name for name, shape in whole.items() if np.prod(shape) > 1e6 and tuple(sorted(shape)) in sizes],
    }


if __name__ == "__main__":
    print(json.dumps({preset: report(preset) for preset in sys.argv[1:]}))
