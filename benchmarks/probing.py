"""How often adaptive probing gives the label of a full probe, and for how many rollouts.

    python benchmarks/probing.py runs/sweep/joint/joint-method.doubt=0/seed*

Those runs probed in full. Their rollouts are handed, in the order drawn, to the method as it is by default.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from boundary_jax.analysis.intervals import over_seeds
from boundary_jax.config import make_method
from boundary_jax.data.jsonl import read_records
from boundary_jax.rewards.joint import Joint
from boundary_jax.rollout.collector import sample_groups
from boundary_jax.runs.folder import RunFolder
from boundary_jax.trajectory import Outcome, Question, Trajectory, variant_name


def replay(run: RunFolder, memory: float) -> Iterator[dict[str, float]]:
    method = replace(make_method(run.config()), doubt=Joint.doubt, memory=memory, redraws=0)
    state = method.initial_state()
    for step in run.rollout_steps("train"):
        saved, labels = defaultdict(list), {}
        for _, row in read_records(run.rollouts("train", step)):
            question = Question(row["question_id"], row["question"], tuple(row["golden_answers"]))
            outcome = Outcome(row["prediction"], row["valid"], row["abstained"], row["tool_calls"])
            saved[question, variant_name(row["search_enabled"])].append(Trajectory(outcome))
            labels[question] = row["label"]
        groups = sample_groups(
            lambda prompts, saved=saved: [saved[q, draw.variant].pop(0) for q, draw in prompts],
            method,
            [*labels],
            state,
        )
        for group, signal in zip(groups, method.signal(groups, state, random.Random(0)), strict=True):
            if not group.search_enabled:
                yield {"agree, %": 100 * (signal.label == labels[group.question]), "rollouts": len(group.trajectories)}
        state = method.remember(state, groups)


if __name__ == "__main__":
    for memory in (Joint.memory, 0.0):
        seeds = pd.DataFrame(pd.DataFrame(replay(RunFolder(path), memory)).mean() for path in sys.argv[1:])
        print(f"memory={memory}:", *("{} {:.2f} ± {:.2f};".format(name, *over_seeds(seeds[name])) for name in seeds))
