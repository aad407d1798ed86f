"""Seconds for each command, on a small input and on one ten times as large, and when a run compiles.

python benchmarks/commands.py --questions=nq.jsonl --corpus=corpus.jsonl.gz
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags
from tabulate import tabulate

from boundary_jax.data.corpus import read_passages
from boundary_jax.data.jsonl import read_records, write_records
from boundary_jax.runs.folder import RunFolder

QUESTIONS = flags.DEFINE_string("questions", None, "A JSON Lines file.", required=True)
CORPUS = flags.DEFINE_string("corpus", None, "A corpus.", required=True)
_PROGRAM = (sys.executable, "-m", "boundary_jax")


def seconds(command: str) -> float:
    start = time.perf_counter()
    subprocess.run([*_PROGRAM, *command.split()], check=True, capture_output=True)
    return time.perf_counter() - start


def watch_training(run: RunFolder, steps: int) -> str:
    command = [*_PROGRAM, "train", "--config=bapo:world", f"--workdir={run.path}", f"--config.steps={steps}"]
    log, started = run.path.with_suffix(".log"), time.time()
    with log.open("w") as output:
        environment = os.environ | {"JAX_LOG_COMPILES": "1"}
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment) as process:
            compiled = [(run.last_step() + 1, line) for line in process.stderr if "Compiling jit(" in line]
    late = [f"{line.split('Compiling ')[1].split()[0]} at {step}" for step, line in compiled if step > 1]
    first = run.rollouts("train", 1).stat().st_mtime - started
    return f"{steps} steps: the first was sampled after {first:.1f} s. Compiled later: {', '.join(late) or 'nothing'}."


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        questions, corpus = (os.path.abspath(path) for path in (QUESTIONS.value, CORPUS.value))
        os.chdir(scratch)
        table: dict[str, list[float]] = {}
        for size, steps in ((1, 10), (10, 100)):
            run = RunFolder(f"run{size}")
            print(watch_training(run, steps), flush=True)
            inputs = {
                "questions": [row for _, row in read_records(questions)],
                "corpus": list(map(vars, read_passages(corpus))),
                "test": [row for _, row in read_records(run.world / "test.jsonl")],
                "rollouts": [row for _, row in read_records(run.rollouts("train", 1))],
            }
            for name, rows in inputs.items():
                write_records(Path(f"{name}{size}.jsonl"), (r | {"id": n} for n, r in enumerate(rows * size)))
            for command in (
                "--help",
                "data --input=questions{n}.jsonl --output=read{n}.jsonl",
                "index --corpus=corpus{n}.jsonl --output=index{n}",
                "score --config=bapo --input=rollouts{n}.jsonl --output=scored{n}.jsonl",
                "eval --workdir=run{n} --input=test{n}.jsonl --output=result{n}.json",
                "table result{n}.json",
                "report run{n} --output=report{n}.html",
                "export --workdir=run{n} --output=export{n}",
                "ask --workdir=run{n}" + " What?" * size,
                f"plan --config=bapo --devices={8 if size == 1 else 64}",
            ):
                table.setdefault(command.split()[0], []).append(seconds(command.format(n=size)))
    print(tabulate([(name, *row) for name, row in table.items()], ("", "small", "ten times"), "github", ".1f"))


if __name__ == "__main__":
    app.run(main)
