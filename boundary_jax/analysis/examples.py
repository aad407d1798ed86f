"""The notebooks get their runs here: the user's, or else small ones on the generated world."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from boundary_jax.analysis.runs import Run, open_runs
from boundary_jax.cache import cache_folder

_STEPS = 60  # These pass the stage switch, and meet some questions twice.


def runs_or_examples(folders: Sequence[str], *configs: str) -> list[Run]:
    """The runs are `folders`, or else those in $BOUNDARY_JAX_RUNS, or else a cached world run of each config."""
    if given := list(folders) or list(filter(None, os.environ.get("BOUNDARY_JAX_RUNS", "").split(os.pathsep))):
        return open_runs(given)
    return open_runs([_train_example(name) for name in configs])


def _train_example(name: str) -> Path:
    """The command trains in a process of its own, so that the analysis never loads JAX."""
    workdir = cache_folder() / "example_runs" / name
    flags = [f"--config={name}:world", f"--workdir={workdir}", f"--config.steps={_STEPS}"]
    subprocess.run([sys.executable, "-m", "boundary_jax", "train", *flags], check=True)
    return workdir
