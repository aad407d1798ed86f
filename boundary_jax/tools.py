"""A tool is a function of the user's that the policy may call, with a name and a JSON Schema of its arguments."""

import json
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from boundary_jax.errors import InputError, Unavailable
from boundary_jax.services import Retries
from boundary_jax.trajectory import SEARCH
from boundary_jax.urls import hide_keys_in

_TAKEN = (SEARCH, "think", "answer", "result", "information")


def function_schema(name: str, description: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool as chat templates and OpenAI's API take it."""
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


SEARCH_SCHEMA = function_schema(
    SEARCH,
    "Finds the passages that best match a query.",
    {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any] = field(hash=False)
    function: Callable[..., object]  # It takes the arguments as keywords, and the policy reads its result as text.

    def __post_init__(self) -> None:
        import jsonschema

        if not re.fullmatch(r"[A-Za-z]\w*", self.name) or self.name in _TAKEN:
            raise InputError(f"a tool's name is one word, and none of {', '.join(_TAKEN)}; got {self.name!r}")
        try:
            jsonschema.Draft202012Validator.check_schema(self.parameters)
        except jsonschema.SchemaError as error:
            raise InputError(f"the parameters of the tool {self.name} are no JSON Schema: {error.message}") from error
        if self.parameters.get("type") != "object":
            raise InputError(f'the parameters of the tool {self.name} must have "type": "object"')

    @cached_property
    def _validator(self) -> Any:
        import jsonschema

        # An argument that the function does not take is the policy's mistake, and must not stop the run.
        return jsonschema.Draft202012Validator({"additionalProperties": False, **self.parameters})

    def run(self, arguments: Any, retries: Retries) -> str:
        """Returns the result, or what is wrong with the arguments. A tool of one text argument also takes it bare."""
        properties = self.parameters.get("properties", {})
        if isinstance(arguments, str) and [schema.get("type") for schema in properties.values()] == ["string"]:
            arguments = dict.fromkeys(properties, arguments.strip())
        elif isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except ValueError, RecursionError:
                return "Error: the arguments are not JSON."
        if error := next(self._validator.iter_errors(arguments), None):
            return f"Error: {error.message}."
        return retries.call(lambda: retryable(lambda: str(self.function(**arguments))))


def retryable[T](call: Callable[[], T]) -> T:
    """Runs a user's code. Any error but an `InputError` becomes `Unavailable`, and says where it was raised."""
    try:
        return call()
    except InputError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[:3][-1]  # It is the user's own, and not a library's.
        cause = hide_keys_in(f"{type(error).__name__}: {error}")
        raise Unavailable(f"{cause} ({frame.filename}, line {frame.lineno})") from error
