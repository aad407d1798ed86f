"""The report of a long run: its size, and how long it takes to write and to open in Chromium with no network.

    python benchmarks/report_scale.py --workdir=runs/bapo --steps=1000

The long run is made of copies of a real one's steps, with 512 rollouts each and every result block 4,000 characters.
"""

import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path

from absl import app, flags
from playwright.sync_api import sync_playwright

from boundary_jax.analysis.report import write_report
from boundary_jax.data.jsonl import read_records, write_records
from boundary_jax.runs.folder import RunFolder

WORKDIR = flags.DEFINE_string("workdir", None, "A finished run.", required=True)
STEPS = flags.DEFINE_integer("steps", 1000, "Of the long run.")
_ROLLOUTS, _RESULT_CHARACTERS = 512, 4000


def lengthened(row: dict, index: int) -> dict:
    text, spans = iter(row["response"]), []
    for author, length in row["spans"]:
        span = "".join(itertools.islice(text, length))
        spans.append((author, span * (_RESULT_CHARACTERS // length) if author == "search" else span))
    changes = {"response": "".join(span for _, span in spans), "spans": [[a, len(span)] for a, span in spans]}
    return row | changes | {"question_index": index}


def main(_: list[str]) -> None:
    source = RunFolder(WORKDIR.value)
    first, *metrics = source.metrics()
    with tempfile.TemporaryDirectory() as scratch:
        long = RunFolder(scratch)
        shutil.copy(source.path / "config.json", scratch)
        repeated = (row | {"step": n} for n, row in zip(range(1, STEPS.value + 1), itertools.cycle(metrics)))
        write_records(Path(scratch) / "metrics.jsonl", [first, *repeated])
        rows = [
            lengthened(row, 1000 * step + row["question_index"])
            for step in source.rollout_steps("train")[:8]
            for _, row in read_records(source.rollouts("train", step))
        ]
        long.save_rollouts("train", 1, rows[:_ROLLOUTS])
        for step in range(2, STEPS.value + 1):
            long.rollouts("train", step).hardlink_to(long.rollouts("train", 1))

        start = time.perf_counter()
        write_report([scratch], long.report)
        found = {"write_seconds": time.perf_counter() - start, "page_mb": long.report.stat().st_size / 1e6}
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
            start = time.perf_counter()
            page.goto(long.report.as_uri())
            page.screenshot()
            found["open_seconds"] = time.perf_counter() - start
        found["rollouts_gb"] = STEPS.value * long.rollouts("train", 1).stat().st_size / 1e9
    print(json.dumps({name: round(value, 2) for name, value in found.items()}))


if __name__ == "__main__":
    app.run(main)
