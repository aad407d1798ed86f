"""This module keeps what transformers has said about a model, since importing it takes seconds, and more with torch."""

import functools
import importlib.metadata
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from boundary_jax.cache import cache_folder
from boundary_jax.digests import digest, package_digest


def remembered(inputs: object, ask: Callable[[], object]) -> Any:
    """Returns the result of `ask`, as JSON would give it back. `inputs` must hold all that it follows from."""
    path = cache_folder() / "transformers" / f"{digest([_versions(), inputs])}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text = json.dumps(ask())
    with suppress(OSError):  # A cache that cannot be written costs only time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(text)
        Path(file.name).replace(path)
    return json.loads(text)


@functools.cache
def _versions() -> tuple[str, str]:
    return importlib.metadata.version("transformers"), package_digest("model")
