"""Seconds for each feature by command, from Python and over HTTP, on a small input and on one ten times as large.

python benchmarks/commands.py --questions=nq.jsonl --corpus=corpus.jsonl.gz
"""

import asyncio
import collections
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from absl import app, flags, logging
from tabulate import tabulate

import boundary_jax
from boundary_jax.data.corpus import read_passages
from boundary_jax.data.jsonl import read_records, write_records
from boundary_jax.runs.folder import RunFolder

from clients import ask
from instant_chat import instant_chat

QUESTIONS = flags.DEFINE_string("questions", None, "A JSON Lines file of questions.", required=True)
CORPUS = flags.DEFINE_string("corpus", None, "A corpus.", required=True)
_PROGRAM = (sys.executable, "-m", "boundary_jax")
_BARE_JAX = (sys.executable, "-c", "import jax; jax.numpy.ones(1).block_until_ready()")
_STEPS, _WORLD_QUESTIONS, _DRAFTS = 4, 200, 300
_EVAL = "eval --input=test{n}.jsonl "
_COMMANDS = {
    "--help": "--help",
    "data": "data --input=questions{n}.jsonl --output=read{n}.jsonl",
    "index": "index --corpus=corpus{n}.jsonl --output=index{n}",
    "draft": "draft --corpus={corpus} --output=draft{n} --writer_url={chat} --writer_model=rule --questions={drafts}",
    "score": "score --config=counterfactual --input=rollouts{n}.jsonl --output=scored{n}.jsonl",
    "eval": _EVAL + "--workdir=run{n} --output=result{n}.json",
    "eval with a judge": _EVAL + "--workdir=run{n} --output=judged{n}.json --judge_url={chat} --judge_model=rule",
    **{
        f"eval of {system}": _EVAL + f"--config={system}:world --output={system}{{n}}.json"
        for system in ("naive_rag", "search_o1", "dragin")
    },
    "table": "table result{n}.json",
    "report": "report run{n} --output=report{n}.html",
    "export": "export --workdir=run{n} --output=export{n}",
    "calibrate": "calibrate --workdir=run{n} --input=test{n}.jsonl",
    "train --from": "train --from=run{n} --workdir=fork{n} --config.steps={next_step}",
    **{
        f"train {system}": f"train --config={system}:world --workdir={system}{{n}} --config.steps={{steps}}"
        for system in ("grpo", "stepsearch", "hiprag", "arpo", "adaptive_rag")
    },
    "plan": "plan --config=bapo --devices={devices}",
}


def seconds(call: Callable, *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def execute(*command: str) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def watch_training(run: RunFolder, steps: int) -> str:
    command = [*_PROGRAM, "train", "--config=counterfactual:world", f"--workdir={run.path}", f"--config.steps={steps}"]
    log, started = run.path.with_suffix(".log"), time.time()
    with log.open("w") as output:
        environment = os.environ | {"JAX_LOG_COMPILES": "1"}
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment) as process:
            compiled = [(run.last_step() + 1, line) for line in process.stderr if "Compiling jit(" in line]
    late = [f"{line.split('Compiling ')[1].split()[0]} at {step}" for step, line in compiled if step > 1]
    first = run.rollouts("train", 1).stat().st_mtime - started
    return f"{steps} steps: the first was sampled after {first:.1f} s. Compiled later: {', '.join(late) or 'nothing'}."


def write_inputs(run: RunFolder, size: int, questions: str, corpus: str) -> list[str]:
    """Returns the world's questions, numbered so that no cache and no check takes two for the same."""
    world = itertools.cycle(row for _, row in read_records(run.world / "test.jsonl"))
    numbered = zip(range(size * _WORLD_QUESTIONS), world, strict=False)
    inputs = {
        "questions": size * [row for _, row in read_records(questions)],
        "corpus": size * list(map(vars, read_passages(corpus))),
        "test": [row | {"question": f"{n} {row['question']}"} for n, row in numbered],
        "rollouts": size * [row for _, row in read_records(run.rollouts("train", 1))],
    }
    for name, rows in inputs.items():
        write_records(Path(f"{name}{size}.jsonl"), (row | {"id": n} for n, row in enumerate(rows)))
    return [row["question"] for row in inputs["test"]]


def timings(run: RunFolder, size: int, texts: list[str], corpus: str, chat: str) -> Iterator[tuple[str, float]]:
    values = {"n": size, "steps": size * _STEPS, "next_step": size * _STEPS + 1, "drafts": size * _DRAFTS}
    values |= {"devices": 8 if size == 1 else 64, "corpus": corpus, "chat": chat}
    for name, command in _COMMANDS.items():
        yield name, seconds(execute, *_PROGRAM, *(word.format(**values) for word in command.split()))
    asking = (*_PROGRAM, "ask", f"--workdir={run.path}", *texts[:size])
    execute(*asking)  # This compiles its shapes.
    pairs = [(seconds(execute, *asking), seconds(execute, *_BARE_JAX)) for _ in range(3)]
    yield from zip(("ask", "a bare JAX start"), map(statistics.median, zip(*pairs, strict=True)), strict=True)

    (agent := boundary_jax.load(run.path)).ask_all(texts[:_WORLD_QUESTIONS])
    yield "Python: load", seconds(boundary_jax.load, run.path)
    yield "Python: ask_all", seconds(agent.ask_all, texts)
    yield "Python: calibrate", seconds(boundary_jax.calibrate, run.path, f"test{size}.jsonl")

    serving = (*_PROGRAM, "serve", f"--workdir={run.path}", "--port=0", "--name=agent")
    with subprocess.Popen(serving, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            asyncio.run(ask(url, texts[:_WORLD_QUESTIONS], 64))
            yield "HTTP: 64 clients", seconds(asyncio.run, ask(url, [f"? {text}" for text in texts], 64))
        finally:
            server.terminate()


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    files, table = list(map(os.path.abspath, (QUESTIONS.value, CORPUS.value))), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), instant_chat() as chat:
        for size in (1, 10):
            print(watch_training(run := RunFolder(f"run{size}"), size * _STEPS), flush=True)
            for name, taken in timings(run, size, write_inputs(run, size, *files), files[1], chat):
                print(f"{name}, at {size}: {taken:.1f} s", file=sys.stderr)
                table[name].append(taken)
    print(tabulate([(name, *row) for name, row in table.items()], ("", "small", "ten times"), "github", ".1f"))


if __name__ == "__main__":
    app.run(main)
