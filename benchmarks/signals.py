"""Refits a `counterfactual` run's critic without each of its signals, and scores it on paths that the fit did not see.

    python benchmarks/signals.py --workdir=RUN

It reads the training paths of the last checkpoint, and samples nothing. Differences are paired by path, with 95%
intervals. The last row drops the greedy paths from the fit, and is scored on those alone.
"""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

from boundary_jax.rewards import critic
from boundary_jax.rewards.critic import SIGNALS, Critic, read_paths
from boundary_jax.rewards.method import DECISIONS
from boundary_jax.trajectory import Action

from intervals import table

WORKDIR = flags.DEFINE_string("workdir", None, "A run's folder.", required=True)
FOLDS = 8


def is_greedy(path: critic.Path) -> bool:
    return bool(path[0].features[-1])


def score(fitted: Critic, path: critic.Path) -> tuple[float, float, int]:
    """Returns the log loss of the first two confidences, and the return and searches of the critic's own choices."""
    estimates = [fitted.estimate(record.features, depth) for depth, record in enumerate(path)]
    losses = [-math.log(p if record.right else 1 - p) for record, (p, _) in zip(path[:2], estimates, strict=False)]
    depth = next((n for n, (_, values) in enumerate(estimates) if np.argmax(values) != Action.SEARCH), len(path) - 1)
    answers = estimates[depth][1][Action.ANSWER] >= 0
    earned = answers * (1 if path[depth].right else -fitted.wrong_cost)
    return sum(losses) / len(losses), earned - fitted.search_cost * depth, depth


def main(_: list[str]) -> None:
    run = Path(WORKDIR.value)
    method = json.loads((run / "config.json").read_text())["method"]
    last = max(run.glob("checkpoints/*/method/metadata"), key=lambda path: int(path.parts[-3]))
    paths = [p for p in read_paths(json.loads(last.read_text())[DECISIONS]) if all(record.features for record in p)]

    def scores(signals: Collection[str], fits_greedy: bool = True) -> np.ndarray:
        def fit(others: Sequence[critic.Path]) -> Critic:
            used = [path for path in others if fits_greedy or not is_greedy(path)]
            return Critic(used, method["wrong_cost"], method["search_cost"], signals)

        critics = [fit([path for n, path in enumerate(paths) if n % FOLDS != fold]) for fold in range(FOLDS)]
        return np.array([score(critics[n % FOLDS], path) for n, path in enumerate(paths)])

    whole = scores(SIGNALS)
    gaps = {name: scores(SIGNALS.keys() - {name}) - whole for name in SIGNALS}
    gaps["greedy paths"] = (scores(SIGNALS, fits_greedy=False) - whole)[list(map(is_greedy, paths))]
    rows = []
    for name, gap in gaps.items():
        cells = (f"{column.mean():+.3f} ± {1.96 * column.std() / len(column) ** 0.5:.3f}" for column in gap.T)
        rows.append(
            {"without": name, "paths": len(gap)} | dict(zip(("log loss", "return", "searches"), cells, strict=True))
        )
    table(rows)


if __name__ == "__main__":
    app.run(main)
