"""This script measures the report of a long run: its size, and its times in Chromium with no network.

    python benchmarks/report_scale.py --workdir=runs/bapo --steps=1000

The long run repeats a real run's groups under new questions, with 512 rollouts a step and an epoch of 80 steps. Every
20th step is validated. Each result block is random words, so that no two rollouts in an epoch share one.
"""

import itertools
import json
import random
import shutil
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from absl import app, flags
from playwright.sync_api import sync_playwright

from boundary_jax.analysis.report import write_report
from boundary_jax.data.jsonl import read_records, write_records
from boundary_jax.runs.folder import RunFolder

WORKDIR = flags.DEFINE_string("workdir", None, "A finished run.", required=True)
STEPS = flags.DEFINE_integer("steps", 1000, "The length of the long run.")
CHARACTERS = flags.DEFINE_integer("result_characters", 4000, "The length of a result block. 0 keeps the run's own.")
_ROLLOUTS, _EPOCH, _VALIDATE_EVERY = 512, 80, 20


def with_results(row: dict, result: Callable[[], str]) -> dict:
    text, spans = iter(row["response"]), []
    for author, length in row["spans"]:
        span = "".join(itertools.islice(text, length))
        spans.append((author, result() if author == "search" and CHARACTERS.value else span))
    return row | {"response": "".join(span for _, span in spans), "spans": [[a, len(span)] for a, span in spans]}


def saved_groups(source: RunFolder) -> Iterator[list[dict]]:
    for step in source.rollout_steps("train"):
        groups: dict[int, list[dict]] = {}
        for _, row in read_records(source.rollouts("train", step)):
            groups.setdefault(row["question_index"], []).append(row)
        yield from groups.values()


def lengthen(source: RunFolder, long: RunFolder) -> None:
    """Later epochs and validations are hard links to the first, which saves the disk."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]
    text = " ".join(rng.choices(words, k=2_000_000))

    def result() -> str:
        start = rng.randrange(len(text) - CHARACTERS.value)
        return text[start : start + CHARACTERS.value]

    shutil.copy(source.path / "config.json", long.path)
    first, *metrics = source.metrics()
    scores = {name: value for name, value in first.items() if name.startswith("eval/")}
    rows = [
        {name: value for name, value in row.items() if name not in scores}
        | {"step": step}
        | (scores if step % _VALIDATE_EVERY == 0 else {})
        for step, row in zip(range(1, STEPS.value + 1), itertools.cycle(metrics))
    ]
    write_records(long.path / "metrics.jsonl", [first, *rows])

    long.save_rollouts("eval", 0, (with_results(row, result) for _, row in read_records(source.rollouts("eval", 0))))
    groups = itertools.cycle(saved_groups(source))
    for step in range(1, STEPS.value + 1):
        if step % _VALIDATE_EVERY == 0:
            long.rollouts("eval", step).hardlink_to(long.rollouts("eval", 0))
        if step > _EPOCH:
            long.rollouts("train", step).hardlink_to(long.rollouts("train", step - _EPOCH))
            continue
        rows = []
        while len(rows) < _ROLLOUTS:
            group, index = next(groups), len(rows)
            renamed = {"question": f"{group[0]['question']} ({step}.{index})", "question_index": index}
            rows += [with_results(row, result) | renamed for row in group]
        long.save_rollouts("train", step, rows[:_ROLLOUTS])


def browser_cpu_seconds() -> float:
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


def browse(report: Path) -> dict[str, float]:
    """Each time ends when the view is painted. CPU time is over all of the browser's processes."""
    seconds = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for view, drawn in {"overview": "canvas", "rollouts": ".card"}.items():
            page = browser.new_page(offline=True)
            page.screenshot()  # The browser's own start is not the page's time.
            cpu, start = browser_cpu_seconds(), time.perf_counter()
            page.goto(f"{report.as_uri()}#view={view}")
            page.wait_for_selector(drawn)
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            seconds[f"open_{view}_seconds"] = time.perf_counter() - start
            seconds[f"open_{view}_cpu_seconds"] = browser_cpu_seconds() - cpu
            sampling = page.text_content("#sampling")
            page.close()
    print(*sampling.split())
    return seconds


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        lengthen(RunFolder(WORKDIR.value), long := RunFolder(scratch))
        found = {"rollouts_gb": sum(path.stat().st_size for path in long.path.glob("rollouts/*")) / 1e9}
        cpu, start = time.process_time(), time.perf_counter()
        write_report([scratch], long.report)
        found |= {"write_seconds": time.perf_counter() - start, "write_cpu_seconds": time.process_time() - cpu}
        found |= {"page_mb": long.report.stat().st_size / 1e6, **browse(long.report)}
    print(json.dumps({name: round(value, 2) for name, value in found.items()}))


if __name__ == "__main__":
    app.run(main)
