"""These score saved answers, with 95% bootstrap intervals. All share their resamples, so differences are paired."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from tabulate import tabulate

from boundary_jax.data.jsonl import read_records
from boundary_jax.evaluation.metrics import reliability

RESAMPLES = 2000


def read_answers(output: Path, split: str) -> dict[str, dict[int, pd.DataFrame]]:
    """Reads each file NAME.SEED.SPLIT.jsonl, whose rows have `right`, `abstained` and `searches`."""
    found: dict[str, dict[int, pd.DataFrame]] = {}
    for path in sorted(output.glob(f"*.{split}.jsonl")):
        name, seed, *_ = path.name.split(".")
        found.setdefault(name, {})[int(seed)] = pd.DataFrame(row for _, row in read_records(path))
    return found


def metrics(seeds: Sequence[pd.DataFrame], resamples: int = 0) -> dict[str, np.ndarray]:
    """Returns each metric's mean over the seeds: on the questions as they are, and then on each resample."""
    size = len(seeds[0])
    drawn = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), resamples)
    weights = np.vstack([np.ones(size), drawn]) / size
    right, abstained, searches = (
        weights @ np.transpose([rows[name].to_numpy(float) for rows in seeds])
        for name in ("right", "abstained", "searches")
    )
    percent = {"accuracy": right, "abstains": abstained, **reliability(right, right, abstained)}
    return {name: 100 * values.mean(1) for name, values in percent.items()} | {"searches": searches.mean(1)}


def cell(values: np.ndarray, digits: int = 1, sign: str = "") -> str:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:{sign}.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def table(rows: list[dict]) -> None:
    print(tabulate(rows, "keys", "github", disable_numparse=True), end="\n\n")


def print_scores(tests: dict[str, dict[int, pd.DataFrame]]) -> None:
    rows = []
    for name, seeds in tests.items():
        found = metrics(list(seeds.values()), RESAMPLES)
        each = ", ".join(
            f"{m['reliability'][0]:.1f} at {m['searches'][0]:.2f}" for m in map(metrics, zip(seeds.values()))
        )
        cells = {metric: cell(values, 1 + (metric == "searches")) for metric, values in found.items()}
        rows.append({"config": name, **cells, "reliability by seed": each})
    table(rows)
