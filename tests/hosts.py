"""One update of the test batch. As a program, it takes a job in JSON and has devices of its own."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np
from jax.experimental import multihost_utils

from boundary_jax.model.sharding import to_host
from boundary_jax.runs.hosts import join
from boundary_jax.training.optimizer import adam_state


def update(model, mesh):
    """The weights and the averaged gradient after two mini-batches, and the metrics."""
    from boundary_jax.training.examples import minibatches
    from tests.test_update import EVERYTHING, batch, make_trainer, prompt_of

    trainer = make_trainer(model, EVERYTHING, mesh)
    metrics = trainer.step(minibatches(*batch(), 2, EVERYTHING, prompt_of))
    moments = to_host(adam_state(trainer.state.optimizer).mu)
    return to_host(trainer.weights) | {f"moment/{name}": value for name, value in moments.items()}, metrics


def write_snapshots(model, parents, output):
    """Writes a snapshot under each parent folder, and notes the weight files that this host can see there."""
    from boundary_jax.engines.snapshots import Snapshots
    from boundary_jax.model.decoder import ModelSpec
    from boundary_jax.model.huggingface import load_weights, stored_architecture
    from boundary_jax.model.sharding import make_mesh
    from boundary_jax.model.tokenizer import Tokenizer

    spec, seen, held = ModelSpec(stored_architecture(model), "float32"), [], []
    for parent in parents:
        held.append(Snapshots(spec, Tokenizer(model), model, parent))
        held[-1].load(load_weights(model, spec.architecture, make_mesh()), 3)
        files = Path(parent).glob("*/3/*.safetensors")
        seen.append({str(path.relative_to(parent)): zlib.crc32(path.read_bytes()) for path in files})
    Path(output).write_text(json.dumps(seen))
    multihost_utils.sync_global_devices("before the folders go")


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if job.get("join"):
        join(*job["join"])
    if job.get("snapshots"):
        write_snapshots(Path(job["model"]), job["snapshots"], f"{job['output']}.json")
    for number, mesh in enumerate(job["meshes"]):
        arrays, metrics = update(Path(job["model"]), mesh)
        np.savez(f"{job['output']}-{number}.npz", loss=metrics["loss"], **arrays)
