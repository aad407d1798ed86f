"""The rules about a config field stand beside it, in its annotation: `top_k: Annotated[Count, Rule.EXPORTED] = 3`."""

import dataclasses
import enum
import math
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from boundary_jax.errors import InputError


class Rule(enum.Enum):
    RESUMABLE = enum.auto()  # The field says how long or where a run goes on, so it may change on resume.
    EVALUATED = enum.auto()  # The field affects an evaluation's rollouts.
    EXPORTED = enum.auto()  # The field affects an evaluation's rollouts, and an export carries it.
    WEIGHTS = enum.auto()  # A run's saved weights mean nothing under another value.
    SERVERS = enum.auto()  # The field concerns training's servers, so a command that only reads a run resets it.
    RETRIEVER = enum.auto()  # The field names what is searched. That may move, so contents are compared, not paths.
    CODE = enum.auto()  # The field names a user's code, which the run keeps a copy of.


class Range(NamedTuple):
    wanted: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("above 0", lambda x: x > 0)]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
Share = Annotated[float, Range("in [0, 1]", lambda x: 0 <= x <= 1)]
PositiveShare = Annotated[float, Range("in (0, 1]", lambda x: 0 < x <= 1)]
NOT_NEGATIVE = Range("at least 0", lambda x: x >= 0)

Marks = tuple[Any, ...]  # A field's type comes first, and then its rules, its range, and NoneType if it is optional.


def marks_by_path(section: type, prefix: str = "", inherited: Marks = ()) -> dict[str, Marks]:
    """Returns the marks of every field of a dataclass, by its dotted path. A section's rules hold for all in it."""
    found: dict[str, Marks] = {}
    for field in dataclasses.fields(section):
        kind, *marks = *_unwrapped(field.type), *inherited
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            found |= marks_by_path(kind, f"{prefix}{field.name}.", tuple(marks))
        else:
            found[prefix + field.name] = (kind, *marks)
    return found


def check_value(path: str, value: object, marks: Marks, otherwise: Range | None = NOT_NEGATIVE) -> None:
    """Refuses a value outside the field's choices or range. `otherwise` is the range of a number that states none."""
    if typing.get_origin(marks[0]) is Literal and value not in (choices := typing.get_args(marks[0])):
        raise InputError(f"{path} must be one of {', '.join(map(str, choices))}, got {value!r}")
    limit = next((mark for mark in marks if isinstance(mark, Range)), otherwise)
    if limit and isinstance(value, int | float) and not (math.isfinite(value) and limit.holds(value)):
        raise InputError(f"{path} must be {limit.wanted}, got {value}")


def _unwrapped(hint: Any) -> Iterator[Any]:
    if typing.get_origin(hint) in (Annotated, typing.Union, types.UnionType):
        for part in typing.get_args(hint):
            yield from _unwrapped(part)
    else:
        yield hint
