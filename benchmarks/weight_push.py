"""The rate at which a snapshot of the weights reaches shared memory, beside a plain copy of its files.

python benchmarks/weight_push.py --layers=28
"""

import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
from absl import app, flags

from boundary_jax.engines.snapshots import SHARD_BYTES
from boundary_jax.model.architecture import read_architecture
from boundary_jax.model.backbones import KNOWN_CONFIGS
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import save_model
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.weights import sharded_shapes
from boundary_jax.runs.allocator import keep_freed_memory

LAYERS = flags.DEFINE_integer("layers", 4, "The model has this many of Qwen2.5-3B's layers, with random weights.")
REPEATS = flags.DEFINE_integer("repeats", 5, "Each way is timed this often, in turn, after one call that is not.")


def main(_: list[str]) -> None:
    keep_freed_memory()
    config = KNOWN_CONFIGS["Qwen/Qwen2.5-3B-Instruct"] | {"num_hidden_layers": LAYERS.value}
    spec = ModelSpec(read_architecture(config))
    weights = {
        name: jax.device_put(jax.random.normal(jax.random.key(0), like.shape), like.sharding)
        for name, like in sharded_shapes(spec, make_mesh()).items()
    }
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        source, output = Path(scratch), Path(scratch, "output")
        (source / "config.json").write_text(json.dumps(config))
        save_model(weights, spec, source, make(output), "bfloat16", SHARD_BYTES)
        files = {path.name: path.read_bytes() for path in output.glob("*.safetensors")}
        ways: dict[str, Callable[[], object]] = {
            "snapshot": lambda: save_model(weights, spec, source, output, "bfloat16", SHARD_BYTES),
            "plain copy": lambda: [(output / name).write_bytes(content) for name, content in files.items()],
        }
        size, rates = sum(map(len, files.values())) / 1e9, {name: [] for name in ways}
        for _ in range(REPEATS.value):
            for name, write in ways.items():
                make(output)
                start = time.perf_counter()
                write()
                rates[name].append(size / (time.perf_counter() - start))
    print(f"{size:.1f} GB of bfloat16, from float32 on {jax.devices()[0].device_kind}.")
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):.2f} GB/s ({min(found):.2f}-{max(found):.2f})")


def make(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


if __name__ == "__main__":
    app.run(main)
