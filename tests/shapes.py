"""The tests check every call against its array annotations. conftest.py installs `check` as jaxtyping's checker."""

import annotationlib
import typing
from pathlib import Path

import beartype
import jaxtyping

import boundary_jax

# The engine's loop makes several calls for each token. The logits that it passes on are checked in `sampling`.
_TOO_BUSY = {"boundary_jax.engines.jax_engine"}
_BEARTYPE = beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))  # An int may stand for a float.


def annotated_modules():
    """Returns the modules that use jaxtyping. No other is hooked, since the hook adds a little to every call."""
    package = Path(boundary_jax.__file__).parent
    files = [file for file in package.rglob("*.py") if b"from jaxtyping import" in file.read_bytes()]
    return sorted({".".join(file.relative_to(package.parent).with_suffix("").parts) for file in files} - _TOO_BUSY)


def check(function):
    """Hands beartype only the annotations that hold a shape. It cannot check our Protocols, and mypy has the rest."""
    hints = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
    function.__annotations__ = {name: hint for name, hint in hints.items() if _has_shape(hint)}
    return _BEARTYPE(function) if function.__annotations__ else function


def _has_shape(hint):
    is_array = isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)
    return is_array or any(map(_has_shape, typing.get_args(hint)))
