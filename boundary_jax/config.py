"""This module finds, overrides and restores configs. It imports no JAX, so a mistake is reported at once."""

import difflib
import importlib
import inspect
import json
import pkgutil
import runpy
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from boundary_jax.configs import base, baselines, systems
from boundary_jax.errors import InputError
from boundary_jax.prompts import QUESTION
from boundary_jax.rewards.critic import read_paths
from boundary_jax.rewards.method import DECISIONS, Method
from boundary_jax.rules import NOT_NEGATIVE, Rule, check_value, marks_by_path
from boundary_jax.schema import CRITIC_FIELDS, Prompt, fields_with
from boundary_jax.urls import hide_keys, is_hidden, is_url

FROM_EXPORT = "from_export"  # Only an export's config has this field.


def packaged_configs() -> dict[str, Callable[..., ConfigDict]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(base.__file__).parent)])]
    modules = {name: importlib.import_module(f"{base.__package__}.{name}") for name in names}
    methods = {name: module.get_config for name, module in modules.items() if hasattr(module, "get_config")}
    return methods | baselines.CONFIGS | systems.CONFIGS


def load_config(source: str) -> ConfigDict:
    """Loads an export's config, or a packaged name or file with an optional variant: `bapo:small`, `my.py:lora`."""
    name, _, variant = source.partition(":")
    packaged = packaged_configs()
    if name not in packaged and (agent := Path(source).expanduser() / "agent.json").is_file():
        return _exported_config(agent)
    if name in packaged:
        get_config: Any = packaged[name]
    elif name.endswith(".py") and Path(name).is_file():
        get_config = _run_file(name).get("get_config")
        if get_config is None:
            raise InputError(f"config {name} defines no get_config()")
    else:
        raise InputError(f"config {name!r} is not a Python file, an export, or one of {', '.join(packaged)}")
    if variant and not inspect.signature(get_config).parameters:
        raise InputError(f"config {name} has no variants")
    try:
        return (get_config(variant) if variant else get_config()).lock()
    except (AttributeError, KeyError, TypeError) as error:
        # ConfigDict raises these for an unknown field or a wrong type. Its message goes on to list every field.
        cause = [line for n, line in enumerate(str(error).splitlines()) if n == 0 or "Did you mean" in line]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "get_config"]
        raise InputError(f"config {name}, line {lines[0] if lines else 1}: {' '.join(cause)}") from error


def _exported_config(agent: Path) -> ConfigDict:
    """An export may come from anyone, so it sets prompts, limits and costs alone: no code, address or file."""
    try:
        saved = json.loads(agent.read_text(encoding="utf-8-sig"))
        decides = DECISIONS in saved and bool(read_paths(saved[DECISIONS]))
        config = load_config("counterfactual" if decides else "grpo")
        config.model.name, config.eval = str(agent.parent), base.defaults().eval
        config.data.update(train=(), test=())
        config.unlock()[FROM_EXPORT] = True
        paths = fields_with(Rule.EXPORTED) + CRITIC_FIELDS * decides
        saved["prompt"] = vars(Prompt()) | saved["prompt"]  # An export of format 1 lacks the later fields.
        fields = {path: saved[path.partition(".")[0]][path.partition(".")[2]] for path in paths}
        if not all(QUESTION in fields[f"prompt.{name}"] for name in ("search", "no_search")):
            raise ValueError(f"a prompt has no {QUESTION}")
        return with_overrides(config, fields)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{agent} is damaged: {error!r}") from error


def _run_file(path: str) -> dict[str, Any]:
    # Under this name, a method defined in the file gets a `method.path` that leads back to it.
    return runpy.run_path(path, run_name=str(Path(path).resolve()))


def restore_config(saved: Mapping[str, Any]) -> ConfigDict:
    """Rebuilds a config that was saved through `to_dict()` and JSON. Fields added since take their defaults."""
    config = base.defaults()
    config.update(_map_leaves(lambda value: value, saved))
    return config.lock()


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy with the overrides applied. A list field also accepts a single item."""
    config = restore_config(config.to_dict())
    fields = dict(leaves(config))
    for path, value in overrides.items():
        if path not in fields:
            raise unknown_field(path, list(fields))
        if isinstance(fields[path], tuple):
            value = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
        try:
            config.update_from_flattened_dict({path: str(value) if isinstance(value, Path) else value})
        except TypeError as error:
            raise InputError(f"{path} cannot be {value!r}: {error}") from error
    return config


def leaves(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each field's dotted path and value."""
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def unknown_field(path: str, known: list[str]) -> InputError:
    """Returns an error that suggests a field of the same name in another section, or else the nearest spelling."""
    moved = [field for field in known if field.rpartition(".")[2] == path.rpartition(".")[2]]
    (nearest,) = difflib.get_close_matches(path, moved or known, n=1, cutoff=0)
    return InputError(f"unknown config field {path}; the nearest is {nearest}")


def check_trainable(config: ConfigDict) -> None:
    if FROM_EXPORT in config:
        raise InputError(
            f"{config.model.name} is an export, which holds no training settings. To train from its weights, choose a "
            f"method, as in --config=bapo --config.model.name={config.model.name}; to go on with its run, pass that "
            "as --workdir alone"
        )


def shareable(config: ConfigDict) -> ConfigDict:
    """Returns a copy to save or show, in which no URL holds an API key."""
    return restore_config(_map_leaves(lambda value: hide_keys(value) if is_url(value) else value, config.to_dict()))


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` inside nested mappings and lists. Lists become tuples, which is what a config holds."""
    if isinstance(value, Mapping):
        return {key: _map_leaves(change, item) for key, item in value.items()}
    return tuple(_map_leaves(change, item) for item in value) if isinstance(value, list | tuple) else change(value)


def imported(field: str, path: str) -> Any:
    """Imports the object that `module:name` or `file.py:name` names."""
    file, _, name = path.rpartition(":")
    try:
        return _run_file(file)[name] if file.endswith(".py") else pkgutil.resolve_name(path)
    except (ImportError, AttributeError, KeyError, ValueError, OSError) as error:
        raise InputError(f"cannot import {field} {path!r}: {error!r}") from error


def make_method(config: ConfigDict) -> Method:
    if not config.method:
        raise InputError("the config has no method; set config.method with configs.base.method_section")
    fields = config.method.to_dict()
    method = imported("method.path", path := fields.pop("path"))
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"method.path {path!r} is not a subclass of boundary_jax.rewards.method.Method")
    known = marks_by_path(method, "method.")
    for name, value in leaves(config.method, "method."):
        if name not in (*known, "method.path") and name.count(".") == 1:
            raise unknown_field(name, list(known))
        if name in known:
            check_value(name, value, known[name], NOT_NEGATIVE if path.startswith("boundary_jax.") else None)
        if any(is_url(item) and is_hidden(item) for item in (value if isinstance(value, tuple) else [value])):
            raise InputError(f"the key in {name} was not saved; pass --config.{name} again")
    return method(**fields)
