"""This module gives the notebooks their runs: the user's, or else small ones on the generated world."""

import os
from collections.abc import Sequence

from boundary_jax.analysis.runs import Run, open_runs
from boundary_jax.cache import cache_folder
from boundary_jax.config import load_config, with_overrides

_STEPS = 60  # These pass the stage switch, and meet some questions twice.


def runs_or_examples(folders: Sequence[str], *configs: str) -> list[Run]:
    """The runs are `folders`, or else those in $BOUNDARY_JAX_RUNS, or else a cached world run of each config."""
    if given := list(folders) or list(filter(None, os.environ.get("BOUNDARY_JAX_RUNS", "").split(os.pathsep))):
        return open_runs(given)
    from boundary_jax.runs.train import train

    shortened = {name: with_overrides(load_config(f"{name}:world"), {"steps": _STEPS}) for name in configs}
    return open_runs([train(config, cache_folder() / "example_runs" / name).path for name, config in shortened.items()])
