"""This module names the runs or results that are shown side by side."""

from collections.abc import Sequence
from pathlib import Path

from boundary_jax.errors import InputError


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """Names are the parts in which paths differ, as `bapo` and `grpo` for runs/bapo/a.json and runs/grpo/a.json."""
    parts = [list(Path(str(path).removesuffix(".json")).expanduser().resolve().parts) for path in paths]
    if len(set(map(tuple, parts))) < len(parts):
        raise InputError("the same path is given twice")
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({own[end] for own in parts}) == 1:
            for own in parts:
                del own[end]
    return ["/".join(own) for own in parts]
