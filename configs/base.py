"""Every field and its default, and the variants that methods share. docs/configuration.md explains them."""

import dataclasses
import inspect
import typing
from collections.abc import Sequence

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from boundary_jax.errors import InputError
from boundary_jax.rewards.method import Method

START = "start"  # As `frozen.model`, the run's own model before RL.
BACKBONES = {
    "qwen2.5-3b": "Qwen/Qwen2.5-3B-Instruct",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B-Instruct",
    "qwen2.5-14b": "Qwen/Qwen2.5-14B-Instruct",
    "qwen3-4b": "Qwen/Qwen3-4B",
    "qwen3-4b-instruct": "Qwen/Qwen3-4B-Instruct-2507",
}
SINGLE_HOP = ("nq", "triviaqa", "popqa")
MULTI_HOP = ("hotpotqa", "2wikimultihopqa", "musique", "bamboogle")

_USERS_FIELDS: dict[str, set[str]] = {}  # For each `method.path`, the fields that a user's class declares.


def defaults() -> ConfigDict:
    return ConfigDict(
        {
            "seed": 0,
            "steps": 100,
            "token_budget": placeholder(int),
            "model": {
                "name": placeholder(str),
                "dtype": "auto",
                "remat": True,
                "fused_attention": True,
                "lora_rank": 0,
                "lora_scale": 1.0,
            },
            "data": {"train": (), "eval": (), "test": (), "questions_per_step": 64},
            "prompt": {
                "protocol": "boxed",
                "search": "boxed",
                "no_search": "boxed_no_search",
                "thinking": True,
            },
            "retrieval": {
                "corpus": placeholder(str),
                "index": placeholder(str),
                "encoder": placeholder(str),
                "url": placeholder(str),
                "tool": placeholder(str),
                "top_k": 3,
                "max_tokens": 1024,
            },
            "world": {"seed": placeholder(int)},
            "rollout": {
                "engine": "jax",
                "temperature": 1.0,
                "max_searches": 3,
                "max_prompt_tokens": 1536,
                "max_response_tokens": 8192,
                "max_turn_tokens": placeholder(int),
                "concurrency": 32,
                "cache_dtype": "bfloat16",
                "urls": (),
                "weights_folder": placeholder(str),
                "server_wait": 900.0,
                "max_logprob_gap": 0.3,
                "overlap": False,
            },
            "method": {},
            "frozen": {"model": placeholder(str)},
            "dapo": {"rounds": 1, "overlong_share": 0.0},
            "loss": {
                "clip_low": 0.2,
                "clip_high": 0.2,
                "dual_clip": 0.0,
                "kl": 0.0,
                "entropy": 0.0,
                "importance_cap": 2.0,
                "aggregation": "token",
                "ratio": "token",
                "clip_keeps_gradient": False,
                "entropy_advantage": 0.0,
                "dpo_beta": 0.0,
                "flat_share": 1.0,
            },
            "optimizer": {
                "learning_rate": 1e-6,
                "warmup_steps": 0,
                "beta1": 0.9,
                "beta2": 0.999,
                "weight_decay": 0.01,
                "max_grad_norm": 1.0,
            },
            "batching": {
                "questions_per_update": placeholder(int),
                "row_tokens": placeholder(int),
                "rows_per_device": 1,
                "head_chunk": 256,
            },
            "mesh": {"data": 1, "fsdp": -1, "tensor": 1},
            "warm_start": {"demonstrations": 0, "batch_tokens": 640, "learning_rate": 1e-3, "seed": 0},
            "validation": {"every": 20, "held_out": 300},
            "eval": {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0},
            "checkpoint": {"every": 20, "keep": 2, "keep_rollouts": 1000},
            "wandb": {"project": placeholder(str)},
        }
    )


def method_section(method: type[Method]) -> ConfigDict:
    """The `method` section for a method's class: its import path and its fields."""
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
            config.mesh.tensor = 2  # Halves the activations, without which it does not fit on half a node.
    else:
        raise InputError(f"unknown variant {variant!r}; choose from {', '.join([*backbones, *shrinkers])}")
    return config.lock()


def tune_method(config: ConfigDict, **values: float) -> None:
    """Sets those of these fields that the method has. A user's own field may mean something else, and is left alone."""
    own = _USERS_FIELDS.get(config.method.get("path"), set())
    config.method.update({name: value for name, value in values.items() if name in config.method and name not in own})


def _lora(config: ConfigDict) -> None:
    """The paper's data and method on one 24 GB GPU, which also holds the JAX engine."""
    config.model.update(name=BACKBONES["qwen2.5-3b"], lora_rank=16)
    config.rollout.update(max_prompt_tokens=512, max_response_tokens=3584, concurrency=12)
    config.optimizer.learning_rate = 1e-5


def _small(config: ConfigDict) -> None:
    """SmolLM2-135M on a CPU. All methods get the same warm start and the same budget of sampled tokens."""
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
    """The generated world. All methods get one protocol, one loss, and eight rollouts a question with search."""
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
