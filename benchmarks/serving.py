"""Times `serve` with many clients beside `ask_all`, compares their answers, and watches the server's memory.

    python benchmarks/serving.py --workdir=RUN --input=QUESTIONS --questions=256 --alone=64 --requests=20000

Each side first answers other questions, so that neither is timed while it compiles.
"""

import asyncio
import itertools
import subprocess
import sys
import time

import numpy as np
import psutil
from absl import app, flags, logging

import boundary_jax
from boundary_jax.data.questions import read_questions

from clients import ask

WORKDIR = flags.DEFINE_string("workdir", None, "A run's folder.", required=True)
INPUT = flags.DEFINE_string("input", None, "A source of questions.", required=True)
QUESTIONS = flags.DEFINE_integer("questions", 256, "How many are timed.")
CLIENTS = flags.DEFINE_integer("clients", 64, "How many ask at once.")
ALONE = flags.DEFINE_integer("alone", 64, "How many are then asked one at a time.")
REQUESTS = flags.DEFINE_integer("requests", 0, "How many more requests, all different, to watch the memory over.")


def latency(seconds: list[float]) -> str:
    return "median {:.3f} s, 99th percentile {:.3f} s".format(*np.percentile(seconds, [50, 99]))


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    texts = [question.text for question in read_questions(INPUT.value)]
    timed, warm = texts[: QUESTIONS.value], texts[-CLIENTS.value :]
    agent = boundary_jax.load(WORKDIR.value)
    agent.ask_all(warm)
    start = time.perf_counter()
    agent.ask_all(timed)
    direct = len(timed) / (time.perf_counter() - start)
    print(f"ask_all: {direct:.2f} questions/s", flush=True)

    command = [sys.executable, "-m", "boundary_jax", "serve", f"--workdir={WORKDIR.value}", "--port=0", "--name=agent"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            asyncio.run(ask(url, warm, CLIENTS.value))
            start = time.perf_counter()
            together, seconds = asyncio.run(ask(url, timed, CLIENTS.value))
            rate = len(timed) / (time.perf_counter() - start)
            print(
                f"{CLIENTS.value} clients: {rate:.2f} questions/s, {rate / direct:.0%} of ask_all; {latency(seconds)}"
            )
            asyncio.run(ask(url, warm[:2], 1))
            alone, seconds = asyncio.run(ask(url, timed[: ALONE.value], 1))
            same = sum(a == b for a, b in zip(alone, together, strict=False))
            print(f"alone: {same} of {len(alone)} answers are the same; {latency(seconds)}", flush=True)
            distinct = (f"{text} {number}" for number, text in enumerate(itertools.cycle(texts)))
            for done in range(0, REQUESTS.value, lot := max(1, REQUESTS.value // 5)):
                asyncio.run(ask(url, list(itertools.islice(distinct, lot)), CLIENTS.value))
                print(
                    f"after {done + lot:,} more: {psutil.Process(server.pid).memory_info().rss / 1e6:.0f} MB",
                    flush=True,
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    app.run(main)
