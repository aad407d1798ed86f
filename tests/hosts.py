"""One update of the test batch. As a program, it takes a job in JSON and has devices of its own."""

import json
import sys
from pathlib import Path

import numpy as np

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


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if job.get("join"):
        join(*job["join"])
    for number, mesh in enumerate(job["meshes"]):
        arrays, metrics = update(Path(job["model"]), mesh)
        np.savez(f"{job['output']}-{number}.npz", loss=metrics["loss"], **arrays)
