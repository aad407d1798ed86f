"""A fork's parent is a run and one of its steps, written RUN[:STEP]."""

from pathlib import Path
from typing import NamedTuple

from boundary_jax.errors import InputError
from boundary_jax.runs.folder import BEST, RunFolder, Step


def parse_step(text: str | None) -> Step:
    if text is None:
        return None
    if text.isdecimal():
        return int(text)
    if text != BEST:
        raise InputError(f"a step is a whole number or `best`, got {text!r}")
    return BEST


class Parent(NamedTuple):
    run: RunFolder
    step: Step

    @classmethod
    def named(cls, name: str) -> Parent:
        path, colon, step = name.rpartition(":")
        if not colon or Path(name).expanduser().is_dir():
            return cls(RunFolder(name), None)
        return cls(RunFolder(path), parse_step(step))
