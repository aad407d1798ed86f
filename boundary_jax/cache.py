"""The cache folder keeps warm starts, worlds, indexes and compiled programs between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    folder = os.environ.get("BOUNDARY_JAX_CACHE") or platformdirs.user_cache_dir("boundary_jax")
    return Path(folder).expanduser().resolve()
