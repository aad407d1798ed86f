"""Finding, checking and saving configs. This imports no JAX, so a mistake is reported at once."""

import dataclasses
import difflib
import importlib
import inspect
import json
import math
import pkgutil
import runpy
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from boundary_jax.configs import base, baselines
from boundary_jax.configs.base import START as START
from boundary_jax.data.sources import Use, pin_source
from boundary_jax.errors import InputError
from boundary_jax.prompts import QUESTION, TEMPLATES, resolve_template
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.rewards.critic import read_paths
from boundary_jax.rewards.method import DECISIONS, Method
from boundary_jax.rewards.stage import State
from boundary_jax.urls import hide_keys, is_hidden, is_url

QUESTION_FIELDS: dict[str, Use] = {"data.train": "train", "data.eval": "validation", "data.test": "test"}
RETRIEVER_FIELDS = ("retrieval.corpus", "retrieval.index", "retrieval.encoder", "retrieval.url", "retrieval.tool")
CODE_FIELDS = ("method.path", "retrieval.tool")
EXPORTED_FIELDS = (
    "prompt.protocol", "prompt.search", "prompt.no_search", "prompt.thinking",
    "retrieval.top_k", "retrieval.max_tokens",
    "rollout.max_searches", "rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_turn_tokens",
)  # fmt: skip
CRITIC_FIELDS = ("method.wrong_cost", "method.search_cost", "method.signals")  # An export with a critic has these too.
OPTIONAL_FIELDS = (
    *RETRIEVER_FIELDS,
    "token_budget",
    "wandb.project",
    "world.seed",
    "rollout.weights_folder",
    "rollout.max_turn_tokens",
    "batching.questions_per_update",
    "batching.row_tokens",
    "method.switch_step",
)
_FROM_EXPORT = "from_export"  # Only an export's config has this field.
_CHOICES = {
    "model.dtype": ("auto", "bfloat16", "float32"),
    "prompt.protocol": tuple(PROTOCOLS),
    "rollout.engine": ("jax", "sglang"),
    "rollout.cache_dtype": ("bfloat16", "float32"),
    "loss.aggregation": ("token", "sequence"),
    "loss.ratio": ("token", "sequence"),
}
_POSITIVE = (
    "data.questions_per_step", "retrieval.top_k", "retrieval.max_tokens", "rollout.temperature",
    "rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_turn_tokens",
    "rollout.concurrency", "optimizer.max_grad_norm", "batching.questions_per_update", "batching.row_tokens",
    "batching.rows_per_device", "batching.head_chunk", "warm_start.batch_tokens", "validation.every",
    "validation.held_out", "eval.repetition_penalty", "checkpoint.every", "checkpoint.keep",
    "method.no_search_size", "method.delta", "method.patience", "method.budget", "dapo.rounds",
    "token_budget", "method.probe_size", "method.window", "checkpoint.keep_rollouts",
)  # fmt: skip
# Any other number must be at least 0, except in a method of the user's own.
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(_POSITIVE, ("above 0", lambda x: x > 0)),
    **dict.fromkeys(("optimizer.beta1", "optimizer.beta2"), ("in [0, 1)", lambda x: 0 <= x < 1)),
    **dict.fromkeys(("mesh.data", "mesh.fsdp", "mesh.tensor"), ("-1 or above 0", lambda x: x == -1 or x > 0)),
    **dict.fromkeys(
        ("eval.top_p", "loss.flat_share", "method.known_share", "method.explore"), ("in (0, 1]", lambda x: 0 < x <= 1)
    ),
    **dict.fromkeys(
        ("dapo.overlong_share", "method.memory", "method.greedy_share"), ("in [0, 1]", lambda x: 0 <= x <= 1)
    ),
    "method.doubt": ("in [0, 0.5]", lambda x: 0 <= x <= 0.5),
    "loss.dual_clip": ("0 or above 1", lambda x: x == 0 or x > 1),
}


def packaged_configs() -> dict[str, Callable[..., ConfigDict]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(base.__file__).parent)])]
    modules = {name: importlib.import_module(f"{base.__package__}.{name}") for name in names}
    return {name: m.get_config for name, m in modules.items() if hasattr(m, "get_config")} | baselines.CONFIGS


def load_config(source: str) -> ConfigDict:
    """An export, or a packaged name or a file with an optional variant: `bapo:small`, `my_config.py:qwen2.5-7b`."""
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
        # How ConfigDict refuses an unknown field or a wrong type. Its message goes on to list every field.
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
        config.unlock()[_FROM_EXPORT] = True
        paths = EXPORTED_FIELDS + CRITIC_FIELDS * decides
        fields = {path: saved[path.partition(".")[0]][path.partition(".")[2]] for path in paths}
        if not all(QUESTION in fields[f"prompt.{name}"] for name in ("search", "no_search")):
            raise ValueError(f"a prompt has no {QUESTION}")
        return with_overrides(config, fields)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{agent} is damaged: {error!r}") from error


def exported_state(config: ConfigDict) -> State:
    """Returns the critic's records if the config's method has a critic and its model is an export that has them."""
    agent = Path(config.model.name or "").expanduser() / "agent.json"
    if not (agent.is_file() and all(path.partition(".")[2] in config.method for path in CRITIC_FIELDS)):
        return {}
    return {DECISIONS: json.loads(agent.read_text(encoding="utf-8-sig")).get(DECISIONS)}


def _run_file(path: str) -> dict[str, Any]:
    # Under this name, a method defined in the file gets a `method.path` that leads back to it.
    return runpy.run_path(path, run_name=str(Path(path).resolve()))


def restore_config(saved: Mapping[str, Any]) -> ConfigDict:
    """The config that `to_dict()` and JSON turned into `saved`. Fields added since take their defaults."""

    def with_tuples(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: with_tuples(item) for key, item in value.items()}
        return tuple(value) if isinstance(value, list) else value

    config = base.defaults()
    config.update(with_tuples(saved))
    return config.lock()


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A copy. A list field also takes one item."""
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


def for_reading(saved: ConfigDict, overridden: Collection[str]) -> ConfigDict:
    """A run's config, less its servers, which are gone or busy training, and less a retriever that is replaced."""
    replaced = any(path in overridden for path in RETRIEVER_FIELDS if path != "retrieval.encoder")
    changes = {"rollout.engine": "jax", "rollout.urls": (), "rollout.weights_folder": None, "rollout.overlap": False}
    return with_overrides(saved, changes | dict.fromkeys(RETRIEVER_FIELDS if replaced else ()))


def leaves(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each field's dotted path and value."""
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def unknown_field(path: str, known: list[str]) -> InputError:
    """Prefers a field of the same name in another section, then the nearest spelling."""
    moved = [field for field in known if field.rpartition(".")[2] == path.rpartition(".")[2]]
    (nearest,) = difflib.get_close_matches(path, moved or known, n=1, cutoff=0)
    return InputError(f"unknown config field {path}; the nearest is {nearest}")


def check_config(config: ConfigDict) -> None:
    fields, known = dict(leaves(config)), [path for path, _ in leaves(base.defaults())]
    packaged_method = str(fields.get("method.path")).startswith("boundary_jax.")
    for path, value in fields.items():
        if path.startswith("method.") and not packaged_method:
            continue
        if path not in (*known, _FROM_EXPORT) and not path.startswith("method."):
            raise unknown_field(path, known)
        if path in _CHOICES and value not in _CHOICES[path]:
            raise InputError(f"{path} must be one of {', '.join(_CHOICES[path])}, got {value!r}")
        if type(value) in (int, float):
            wanted, holds = _RANGES.get(path, ("at least 0", lambda x: x >= 0))
            if not (math.isfinite(value) and holds(value)):
                raise InputError(f"{path} must be {wanted}, got {value}")
    for field in ("search", "no_search"):
        # A saved or pinned config holds a packaged prompt as its text.
        names = [name for name, text in TEMPLATES.items() if config.prompt[field] in (name, text)]
        if names and not any(config.prompt.protocol in name for name in names):
            raise InputError(
                f"prompt.{field} is {names[0]!r}, which is not written for the {config.prompt.protocol} protocol"
            )
    if config.rollout.engine == "sglang":
        require(config, "rollout.urls")
    elif config.rollout.overlap:
        raise InputError("rollout.overlap needs rollout.engine=sglang")
    if (config.batching.row_tokens or math.inf) < context_tokens(config):
        raise InputError(f"batching.row_tokens must hold a whole rollout, of up to {context_tokens(config)} tokens")


def check_trainable(config: ConfigDict) -> None:
    if _FROM_EXPORT in config:
        raise InputError(
            f"{config.model.name} is an export, which holds no training settings. To train from its weights, choose a "
            f"method, as in --config=bapo --config.model.name={config.model.name}; to go on with its run, pass that "
            "as --workdir alone"
        )


def shareable(config: ConfigDict) -> ConfigDict:
    """Returns a copy to save or show, in which no URL holds a key."""

    def hidden(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tuple(map(hidden, value))
        return hide_keys(value) if is_url(value) else value

    return restore_config(hidden(config.to_dict()))


def require(config: ConfigDict, *paths: str) -> None:
    for path in paths:
        if not config[path]:
            raise InputError(f"{path} is not set; pass --config.{path}=...")


def has_retriever(config: ConfigDict) -> bool:
    return any(config[field] for field in RETRIEVER_FIELDS if field != "retrieval.encoder")


def context_tokens(config: ConfigDict) -> int:
    return config.rollout.max_prompt_tokens + config.rollout.max_response_tokens


def pinned(config: ConfigDict) -> ConfigDict:
    """A copy that means the same from any directory: absolute paths, and prompts as their text."""
    config = restore_config(config.to_dict())

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().resolve())

    changes: dict[str, Any] = {
        field: tuple(pin_source(str(source), use) for source in config[field]) for field, use in QUESTION_FIELDS.items()
    }
    if config.retrieval.corpus:
        changes["retrieval.corpus"] = pin_source(config.retrieval.corpus, "corpus")
    if config.retrieval.index:
        changes["retrieval.index"] = absolute(config.retrieval.index)
    for field in ("model.name", "retrieval.encoder", "frozen.model"):  # A folder, or else a name on the hub.
        if config[field] not in (None, "", START) and Path(config[field]).expanduser().is_dir():
            changes[field] = absolute(config[field])
    config.update_from_flattened_dict(changes)
    for section, field in ((config.method, "path"), (config.retrieval, "tool")):
        file, _, name = (section.get(field) or "").rpartition(":")
        if file.endswith(".py"):
            section[field] = f"{absolute(file)}:{name}"
    for field in ("search", "no_search"):
        config.prompt[field] = resolve_template(config.prompt[field])
    return config


def imported(config: ConfigDict, field: str) -> Any:
    """What `module:name` or `file.py:name` stands for."""
    file, _, name = config[field].rpartition(":")
    try:
        return _run_file(file)[name] if file.endswith(".py") else pkgutil.resolve_name(config[field])
    except (ImportError, AttributeError, KeyError, ValueError, OSError) as error:
        raise InputError(f"cannot import {field} {config[field]!r}: {error!r}") from error


def make_method(config: ConfigDict) -> Method:
    require(config, "method")
    fields = config.method.to_dict()
    path, method = fields.pop("path"), imported(config, "method.path")
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"method.path {path!r} is not a subclass of boundary_jax.rewards.method.Method")
    known = [field.name for field in dataclasses.fields(method)]
    if unknown := [name for name in fields if name not in known]:
        raise unknown_field(f"method.{unknown[0]}", [f"method.{name}" for name in known])
    for name, value in fields.items():
        if any(is_url(item) and is_hidden(item) for item in (value if isinstance(value, tuple) else [value])):
            raise InputError(f"the key in method.{name} was not saved; pass --config.method.{name} again")
    return method(**fields)
