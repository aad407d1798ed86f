"""Whole training steps beside the peers. benchmarks/run.sh makes their environments and calls this.

Each framework is one process for each workload. They take turns, a step each, while the others wait.
The first steps are warm-up, shown apart: they hold the compilation, for which the cache starts empty.
The peer has none, since TRL compiles nothing.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from absl import app, flags, logging
from tabulate import tabulate

import boundary_jax
from boundary_jax.model.huggingface import find_model
from boundary_jax.model.weights import resolve_dtype
from boundary_jax.runs.folder import RunFolder

from workload import WORKLOADS, config_of

QUESTIONS = flags.DEFINE_string("questions", None, "A source of questions.", required=True)
CORPUS = flags.DEFINE_string("corpus", None, "A corpus that holds their answers.", required=True)
OUTPUT = flags.DEFINE_string("output", None, "The JSON file to write.", required=True)
START = flags.DEFINE_string("start", None, "A `grpo:small` run on those files. By default one of no steps is made.")
PEERS = flags.DEFINE_multi_string("peer", [], "NAME=PYTHON: trl, and its environment's interpreter.")
ALSO = flags.DEFINE_multi_string("also", [], 'NAME=JSON: a framework with other settings, as in trl={"micro_batch":8}.')
CHOSEN = flags.DEFINE_list("workloads", list(WORKLOADS), "Which to run.")
STEPS = flags.DEFINE_integer("steps", 3, "Timed steps.", lower_bound=1)
WARM_UP = flags.DEFINE_integer("warm_up", 1, "Steps before those.", lower_bound=0)
OURS = "boundary_jax"


def measure(pythons: dict[str, str], arguments: list[str]) -> dict[str, list[dict]]:
    with ExitStack() as stack:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
        workers, steps = {}, {name: [] for name in [*pythons, *ALSO.value]}
        for name in steps:
            framework, *settings = name.split("=", 1)
            command = [pythons[framework], str(Path(__file__).with_name(f"with_{framework}.py")), *arguments, *settings]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers[name] = stack.enter_context(subprocess.Popen(command, **pipes, text=True, env=environment))
            _hear(name, workers[name])
        for step in range(1, WARM_UP.value + STEPS.value + 1):
            for name, worker in workers.items():
                if step <= WARM_UP.value and not name.startswith(OURS):
                    continue
                print(step, file=worker.stdin, flush=True)
                steps[name].append(json.loads(_hear(name, worker)))
                print(arguments[0], name, steps[name][-1], file=sys.stderr)
                _hear(name, worker)
    return steps


def _hear(name: str, worker: subprocess.Popen) -> str:
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"{name} ended with status {worker.wait()}")
    return line


def summarize(steps: list[dict]) -> dict:
    timed, seconds = steps[-STEPS.value :], [step["seconds"] for step in steps]
    return {
        **{key: statistics.median(step[key] for step in timed) for key in timed[0]},
        "fastest": min(seconds[-STEPS.value :]),
        "slowest": max(seconds[-STEPS.value :]),
        "first_step": seconds[0],
        "peak_gb": steps[-1]["peak_gb"],
    }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    pythons = {OURS: sys.executable, **dict(peer.split("=", 1) for peer in PEERS.value)}
    dtype, measured = resolve_dtype("auto"), {}
    with tempfile.TemporaryDirectory() as scratch:
        files = {"data.train": QUESTIONS.value, "retrieval.corpus": CORPUS.value}
        run = RunFolder(START.value) if START.value else boundary_jax.train("grpo:small", scratch, files | {"steps": 0})
        for workload in CHOSEN.value:
            base = str(find_model(config_of(workload, run).model.name))
            measured[workload] = measure(pythons, [workload, str(run.path), base, dtype])
    medians = {workload: {name: summarize(steps) for name, steps in own.items()} for workload, own in measured.items()}
    speedup = {
        workload: min(found["seconds"] for name, found in own.items() if not name.startswith(OURS))
        / own[OURS]["seconds"]
        for workload, own in medians.items()
        if PEERS.value
    }
    machine = {"cores": len(os.sched_getaffinity(0)), "platform": platform.platform(), "dtype": dtype}
    result = {"speedup": speedup, "machine": machine, "medians": medians, "steps": measured}
    Path(OUTPUT.value).write_text(json.dumps(result, indent=2))
    rows = [{"workload": w, "framework": name, **found} for w, own in medians.items() for name, found in own.items()]
    print(tabulate(rows, "keys", floatfmt=".2f"), f"Speed-up over the fastest peer: {speedup}", sep="\n\n")


if __name__ == "__main__":
    app.run(main)
