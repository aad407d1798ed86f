"""This module turns the schema into a `ConfigDict`, and holds the variants that all methods share."""

import dataclasses
import inspect
import typing
from collections.abc import Sequence

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from boundary_jax.errors import InputError
from boundary_jax.rewards.method import Method
from boundary_jax.schema import FIELDS, Schema

BACKBONES = {
    "qwen2.5-3b": "Qwen/Qwen2.5-3B-Instruct",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B-Instruct",
    "qwen2.5-14b": "Qwen/Qwen2.5-14B-Instruct",
    "qwen3-4b": "Qwen/Qwen3-4B",
    "qwen3-4b-instruct": "Qwen/Qwen3-4B-Instruct-2507",
}
SINGLE_HOP = ("nq", "triviaqa", "popqa")
MULTI_HOP = ("hotpotqa", "2wikimultihopqa", "musique", "bamboogle")

_USERS_FIELDS: dict[str, set[str]] = {}  # It maps a `method.path` to the fields that a user's class declares.


def defaults() -> ConfigDict:
    def typed(path: str, value: object) -> object:
        if isinstance(value, dict):
            return {name: typed(f"{path}.{name}".lstrip("."), item) for name, item in value.items()}
        return placeholder(FIELDS[path][0]) if value is None else value

    return ConfigDict(typed("", dataclasses.asdict(Schema()) | {"method": {}}))


def method_section(method: type[Method]) -> ConfigDict:
    """Returns the `method` section for a method's class, which holds its import path and its fields."""
    section = ConfigDict({"path": f"{method.__module__}:{method.__qualname__}"})
    hints = typing.get_type_hints(method)
    for name, default in dataclasses.asdict(method()).items():
        section[name] = placeholder(typing.get_args(hints[name])[0]) if default is None else default
    users = [kind for kind in method.__mro__ if not kind.__module__.startswith("boundary_jax.")]
    _USERS_FIELDS[section.path] = {name for kind in users for name in inspect.get_annotations(kind)} - {"group_size"}
    return section


def choose_variant(config: ConfigDict, variant: str | None, backbones: Sequence[str]) -> ConfigDict:
    """Finishes a paper's config for one of its backbones (by default the first), or shrinks it."""
    variant = variant or backbones[0]
    shrinkers = {"lora": _lora, "small": _small, "world": _world}
    if variant in shrinkers:
        shrinkers[variant](config)
    elif variant in backbones:
        config.model.name = BACKBONES[variant]
        if variant == "qwen2.5-14b":
            config.mesh.tensor = 2  # This halves the activations, which otherwise do not fit on half a node.
    else:
        raise InputError(f"unknown variant {variant!r}; choose from {', '.join([*backbones, *shrinkers])}")
    return config.lock()


def tune_method(config: ConfigDict, **values: float) -> None:
    """Sets those of these fields that the method has. A user's own field may mean something else, and is left alone."""
    own = _USERS_FIELDS.get(config.method.get("path"), set())
    config.method.update({name: value for name, value in values.items() if name in config.method and name not in own})


def _lora(config: ConfigDict) -> None:
    """Fits the paper's data and method on one 24 GB GPU, which also holds the JAX engine."""
    config.model.update(name=BACKBONES["qwen2.5-3b"], lora_rank=16)
    config.rollout.update(max_prompt_tokens=512, max_response_tokens=3584, concurrency=12)
    config.optimizer.learning_rate = 1e-5


def _small(config: ConfigDict) -> None:
    """Shrinks a config to SmolLM2-135M on a CPU. All methods get one warm start and one budget of sampled tokens."""
    config.steps, config.token_budget = 64, 64_000
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", remat=False, lora_rank=16)
    config.data.update(train=(), test=(), questions_per_step=8)
    config.prompt.search = f"brief_{config.prompt.search}"
    config.prompt.no_search = f"brief_{config.prompt.no_search}"
    config.retrieval.update(top_k=1, max_tokens=144)
    config.rollout.update(
        max_searches=2, max_prompt_tokens=192, max_response_tokens=448, max_turn_tokens=96, concurrency=64
    )
    config.loss.update(kl=0.0, entropy=0.0)
    config.optimizer.update(learning_rate=2e-4, warmup_steps=0)
    config.batching.questions_per_update = None
    config.batching.head_chunk = 128
    config.warm_start.demonstrations = 600
    config.validation.update(every=1000, held_out=300)
    config.eval = defaults().eval
    config.checkpoint.every = 5
    tune_method(config, switch_step=10)


def _world(config: ConfigDict) -> None:
    """Moves a config to the generated world. All methods get one protocol, one loss, and eight rollouts with search."""
    config.steps = 120
    config.world.seed = 0
    config.model.update(dtype="float32", remat=False)
    config.mesh.fsdp = 1
    config.data.update(train=(), test=(), questions_per_step=16)
    search = "world_boxed_idk" if config.prompt.search.endswith("idk") else "world_boxed"
    config.prompt.update(protocol="boxed", search=search, no_search="world_boxed_no_search")
    config.retrieval.update(top_k=1, max_tokens=16)
    config.rollout.update(max_searches=3, max_prompt_tokens=24, max_response_tokens=168, max_turn_tokens=40)
    config.rollout.concurrency = 192
    config.loss, config.optimizer, config.eval = (defaults()[name] for name in ("loss", "optimizer", "eval"))
    config.optimizer.learning_rate = 3e-4
    config.batching.update(questions_per_update=8, rows_per_device=4, head_chunk=64)
    config.validation.every = 20
    config.checkpoint.every = 50
    tune_method(
        config, group_size=8, no_search_size=4, probe_size=1, switch_step=30, budget=config.rollout.max_searches
    )
