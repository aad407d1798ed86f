"""What `node.sh --check` does once the environments exist: a tiny run on the real path, and then the kernels."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import node

from boundary_jax.errors import InputError
from boundary_jax.runs.folder import RunFolder

from commands import Commands
from processes import Command, Process, Supervisor

_LAUNCH = Path(__file__).resolve().parent
_BENCHMARKS = _LAUNCH.parent / "benchmarks"
_FIELDS = {
    "model.dtype": "bfloat16",
    "model.remat": True,
    "mesh.fsdp": -1,
    "data.questions_per_step": 2,
    "batching.rows_per_device": 1,
    "rollout.max_turn_tokens": 8,
    "rollout.max_searches": 1,
    "rollout.max_response_tokens": 104,
    "rollout.concurrency": 16,
    "rollout.server_wait": 60,
    # Random weights earn no reward, so the gradient is the entropy's.
    "loss.entropy": 0.01,
}
_VECTORS = """
import sys, faiss, numpy
from boundary_jax.retrieval.vectors import nearest, shard_over_gpus
if sys.argv[1] == "gpu" and not faiss.get_num_gpus():
    sys.exit("FAISS sees no GPU.")
vectors, index = numpy.random.default_rng(0).standard_normal((4096, 768), "float32"), faiss.IndexFlatIP(768)
index.add(vectors)
if nearest(shard_over_gpus(index), vectors[::64], 1)[1][:, 0].tolist() != list(range(0, 4096, 64)):
    sys.exit("The vectors do not retrieve themselves.")
"""
_REMEDIES = {
    "write a tiny model and prepare its run": "make room in TMPDIR and BOUNDARY_JAX_CACHE, or delete the trainer's "
    "environment so that it is installed again",
    "start the retriever and any servers": "stop other programs on the GPUs; if memory ran out, lower --server_share; "
    "if a kernel did not build, set CUDA_HOME to a whole CUDA 13 toolkit; if a port is taken, pass --port",
    "train two steps and save": "if JAX finds no device or library, unset LD_LIBRARY_PATH; if memory ran out, lower "
    "--trainer_share or pass --layout=split; if NCCL failed, run again with NCCL_DEBUG=INFO, and enlarge /dev/shm",
    "resume and train a third": "put TMPDIR, and later --workdir, on a disk that has room and supports file locks",
    "search vectors with FAISS": "install only faiss-gpu for GPUs, and only faiss-cpu otherwise; or give the run a "
    "retrieval.url",
    "compare the kernels with plain float32": "if only the attention is refused, train with "
    "--config.model.fused_attention=False; otherwise do not train with this driver and JAX",
    "time the kernels": "if memory ran out, stop other programs on the device",
}
_PREPARE, _START, _TRAIN, _RESUME, _SEARCH, _PARITY, _SPEED = _REMEDIES


class Report:
    def __init__(self) -> None:
        self.passed: list[str] = []

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Prints whether the block passed. Its failure ends only the block."""
        start = time.monotonic()
        try:
            yield
        except (InputError, OSError) as error:
            print(f"FAILED   {name}: {error}\n  Remedy: {_REMEDIES[name]}.", flush=True)
        else:
            self.passed.append(name)
            print(f"passed   {name} ({time.monotonic() - start:.0f} s)", flush=True)


def check(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    """The user's config is left out, so that --check can be added to the command of a real run."""
    folder, report = Path(tempfile.mkdtemp(prefix="boundary-jax-check-")), Report()
    fields = _FIELDS | {"model.name": folder / "model", "retrieval.index": folder / "index"}
    own = ["--config=grpo:world", *(f"--config.{field}={value}" for field, value in fields.items())]
    kept = [flag for flag in arguments if not flag.startswith("--config") or "rollout.weights_folder=" in flag]
    options.workdir = str(folder / "run")
    try:
        commands = Commands(options, [*own, *kept])
        _check_run(report, commands, options, folder)
        _check_kernels(report, commands, options, folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if len(report.passed) < len(_REMEDIES):
        print(f"This node is not ready. The logs are in {folder}.")
        return 1
    shutil.rmtree(folder, ignore_errors=True)
    print("Every stage passed.")
    return 0


def _check_run(report: Report, commands: Commands, options: argparse.Namespace, folder: Path) -> None:
    run = commands.run
    with node.Node(commands, options) as launched:

        def prepare() -> None:
            writer = [f"{options.venv}/bin/python", str(_LAUNCH / "tiny_model.py"), str(folder)]
            _run(launched.supervisor, "the writer", Command(writer, {"JAX_PLATFORMS": "cpu"}), folder / "model.log")
            if status := launched.prepare():
                raise OSError(f"prepare ended with status {status}")

        def train(steps: int) -> None:
            earlier, trainer = run.metrics() if run.exists() else [], commands.trainer()
            command = Command([*trainer.arguments, f"--config.steps={steps}"], trainer.environment)
            _run(launched.supervisor, "the trainer", command, folder / f"train-{steps}.log")
            _check_steps(run, steps, earlier)

        stages = {_PREPARE: prepare, _START: launched.start_services}
        stages |= {_TRAIN: partial(train, 2), _RESUME: partial(train, 3)}
        for number, (name, work) in enumerate(stages.items()):
            if len(report.passed) < number:
                print(f"skipped  {name}", flush=True)
                continue
            with report.stage(name):
                work()


def _check_steps(run: RunFolder, steps: int, earlier: Sequence[dict]) -> None:
    rows = run.metrics()
    if run.latest_checkpoint() != steps:
        raise OSError(f"step {steps} has no checkpoint")
    if rows[: len(earlier)] != earlier:
        raise OSError("the run began again, and did not resume")
    if not all(row["grad_norm"] for row in rows[1:]):
        raise OSError("a step's gradient is zero or not finite")
    if not any(row["tool_calls"] for row in rows[1:]):
        raise OSError("no rollout searched")


def _check_kernels(report: Report, commands: Commands, options: argparse.Namespace, folder: Path) -> None:
    """These need no server, and come after the run, so that they have the device to themselves."""
    parity = [] if options.device == "gpu" else ["--candidate=xla", "--length=256"]
    sizes = ["--shape=qwen3-0.6b", "--row=4096", "--batch=16", "--remat"]
    if options.device == "cpu":
        sizes = ["--row=64", "--batch=8", "--context=128", "--lora_rank=16", "--repeats=1"]
    stages = {
        _SEARCH: ("faiss", ["-c", _VECTORS, options.device]),
        _PARITY: ("parity", [str(_BENCHMARKS / "parity.py"), *parity]),
        _SPEED: ("parts", [str(_BENCHMARKS / "parts.py"), "--side=boundary_jax", *sizes]),
    }
    environment = commands.trainer().environment | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
    with Supervisor({}) as supervisor:
        for stage, (name, arguments) in stages.items():
            with report.stage(stage):
                log = folder / f"{name}.log"
                _run(supervisor, name, Command([f"{options.venv}/bin/python", *arguments], environment), log)
                _show_figures(log)


def _show_figures(log: Path) -> None:
    for line in log.read_text(errors="replace").splitlines():
        if line.startswith('["'):
            part, rate, *_ = json.loads(line)
            print(f"         {part}{'' if 'GFLOP' in part else ' tokens'}/s: {rate:,.0f}")
        elif line.startswith("Attention:"):
            print(f"         {line}")


def _run(supervisor: Supervisor, name: str, command: Command, log: Path) -> None:
    process = Process(name, lambda: command, log)
    if status := supervisor.run(process):
        raise OSError(f"{name} ended with status {status}.{process.last_words()}")


if __name__ == "__main__":
    sys.exit(node.main(check))
