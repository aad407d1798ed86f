"""A fork begins as a copy of its parent at one step, and then resumes under its own config."""

import json
import shutil
from typing import Any

from ml_collections import ConfigDict

from boundary_jax.config import shareable
from boundary_jax.data.jsonl import write_atomically, write_records
from boundary_jax.errors import InputError
from boundary_jax.model.huggingface import new_folder
from boundary_jax.rules import Rule
from boundary_jax.runs.folder import FORMAT_VERSION, RunFolder, read_json
from boundary_jax.runs.parent import Parent
from boundary_jax.runs.policy import chosen_step
from boundary_jax.runs.progress import best_step, validation_scores
from boundary_jax.runs.settings import resolve
from boundary_jax.schema import fields_with

UNPINNED = None  # This is a fork's fingerprint until it first opens, so that a corrected command can still use it.


def fork(parent: Parent, run: RunFolder, config: ConfigDict) -> None:
    """Copies the parent into a new folder, whole or not at all. One that is already this fork is left to resume."""
    if run.parent.exists():
        recorded = read_json(run.parent)
        if recorded["run"] == str(parent.run.path) and parent.step in (recorded["step"], recorded["asked"]):
            return
    if run.path.exists() and any(run.path.iterdir()):
        raise InputError(f"{run.path} is not empty, and is no fork of that step of {parent.run.path}; use a new folder")
    source, saved, config = parent.run, parent.run.config(), resolve(config, parent.run).config
    made_start = [*fields_with(Rule.WEIGHTS), "world.seed"]
    if changed := [path for path in made_start if config[path] != saved[path]]:
        raise InputError(f"a fork has its parent's weights and world, so {changed[0]} must stay {saved[changed[0]]!r}")
    step = chosen_step(source, parent.step)
    rows = [row for row in source.metrics() if row["step"] <= step]
    budget, used = config.token_budget, sum(row.get("tokens/sampled", 0) for row in rows)
    if config.steps <= step or (budget and budget <= used):
        raise InputError(f"the fork begins at step {step} and {used:,} tokens, so raise steps or token_budget")
    visited = step * _questions_per_step(saved) + question_shift(source, saved)
    record = {"run": str(source.path), "step": step, "asked": parent.step, "questions_visited": visited}
    overlap = {"test_in_training": 1} if source.has_format_1() else source.recorded()["overlap"]
    with new_folder(run.path) as folder:
        copy = RunFolder(folder)
        kept = [source.checkpoints / str(number) for number in {step, best_step(validation_scores(rows))}]
        rollouts = [
            source.rollouts(kind, n) for kind in ("train", "eval") for n in source.rollout_steps(kind) if n <= step
        ]
        for path in filter(lambda path: path.exists(), [source.start, source.world, source.frozen, *kept, *rollouts]):
            (target := folder / path.relative_to(source.path)).parent.mkdir(exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, target)
        shaping = ("data", "frozen", "method", "validation")
        if any(config[section].to_dict() != saved[section].to_dict() for section in shaping):
            copy.frozen.unlink(missing_ok=True)  # Its rows go by the order of the questions and the sizes of groups.
        write_records(folder / "metrics.jsonl", rows)
        write_atomically(copy.parent, json.dumps(record, indent=2))
        write_atomically(copy.identity, json.dumps({"fingerprint": UNPINNED, "overlap": overlap}))
        write_atomically(
            folder / "config.json", json.dumps({"format_version": FORMAT_VERSION, **shareable(config).to_dict()})
        )


def question_shift(run: RunFolder, config: ConfigDict) -> int:
    """Returns how many questions further a fork is than its step and batch size alone would put it."""
    if not run.parent.exists():
        return 0
    recorded: dict[str, Any] = read_json(run.parent)
    return recorded["questions_visited"] - recorded["step"] * _questions_per_step(config)


def _questions_per_step(config: ConfigDict) -> int:
    return config.data.questions_per_step * config.dapo.rounds
