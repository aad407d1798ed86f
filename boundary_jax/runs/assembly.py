"""These functions build the environment, retriever, engine and trainer from the settings or a section of them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import jax
import optax
from jax.sharding import Mesh

from boundary_jax import schema
from boundary_jax.cache import cache_folder
from boundary_jax.config import imported
from boundary_jax.engines.jax_engine import JaxEngine
from boundary_jax.engines.sglang_engine import SglangEngine
from boundary_jax.engines.sglang_server import Server
from boundary_jax.engines.snapshots import Snapshots
from boundary_jax.errors import InputError
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.fused_attention import choose_attention
from boundary_jax.model.huggingface import declared_architecture, load_weights, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import Weights, resolve_dtype
from boundary_jax.prompts import resolve_template
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.retrieval.client import RetriedTool
from boundary_jax.retrieval.retriever import CachedRetriever, Retriever
from boundary_jax.retrieval.sources import open_retriever
from boundary_jax.rollout.environment import Environment
from boundary_jax.runs.settings import Settings
from boundary_jax.training.optimizer import adamw, warmup_schedule
from boundary_jax.training.update import Trainer, UpdateSettings
from boundary_jax.trajectory import NO_SEARCH, SEARCH
from boundary_jax.world.folder import world_data, world_model


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compile cache, unless the user already has one."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def make_world(settings: Settings) -> None:
    """Writes those files of a generated world that the settings name, unless the cache has them."""
    if settings.world.seed is not None:
        world_data(settings.world.seed)
        if not settings.config.model.name:
            keep_compiled_programs()
            world_model(settings.world.seed)


def make_environment(settings: Settings, model: Path, more_prompts: Mapping[str, str] | None = None) -> Environment:
    """Builds the environment, and checks the model in that folder against the settings without reading its weights."""
    architecture, prompt, limits = declared_architecture(model), settings.prompt, settings.rollout
    if limits.context_tokens > architecture.context:
        raise InputError(
            f"rollout.max_prompt_tokens + rollout.max_response_tokens = {limits.context_tokens}, "
            f"more than the model's context of {architecture.context} tokens"
        )
    prompts = {name: resolve_template(template) for name, template in (more_prompts or {}).items()}
    if prompts.keys() & {SEARCH, NO_SEARCH}:
        raise InputError("a method's prompts() cannot replace prompt.search or prompt.no_search; use another name")
    return Environment(
        tokenizer=Tokenizer(model, prompt.thinking),
        protocol=PROTOCOLS[prompt.protocol],
        prompts={SEARCH: prompt.search, NO_SEARCH: prompt.no_search, **prompts},
        max_searches=limits.max_searches,
        top_k=settings.retrieval.top_k,
        max_prompt_tokens=limits.max_prompt_tokens,
        max_response_tokens=limits.max_response_tokens,
        max_turn_tokens=limits.max_turn_tokens or limits.max_response_tokens,
        max_result_tokens=settings.retrieval.max_tokens,
    )


def make_retriever(retrieval: schema.Retrieval) -> Retriever:
    where = {"corpus": retrieval.corpus, "index": retrieval.index, "url": retrieval.url, "encoder": retrieval.encoder}
    if not retrieval.is_set:
        raise InputError("nothing to search; set retrieval.corpus, retrieval.index or retrieval.url")
    if not retrieval.tool:
        return CachedRetriever(open_retriever(**where, cache=cache_folder()))
    if any(where.values()):
        raise InputError("retrieval.tool takes the place of a corpus, index or URL; give either it or them")
    return CachedRetriever(RetriedTool(imported("retrieval.tool", retrieval.tool)()))


def make_spec(model: schema.Model, folder: Path) -> ModelSpec:
    return ModelSpec(
        stored_architecture(folder), resolve_dtype(model.dtype), model.remat, model.lora_rank, model.lora_scale
    )


def load_start(spec: ModelSpec, model: Path, mesh: Mesh) -> Weights:
    """Loads the weights before RL. Under LoRA they never change, so they need no float32 master copy."""
    return load_weights(model, spec.architecture, mesh, spec.dtype if spec.lora_rank else "float32")


def make_servers(rollout: schema.Rollout) -> list[Server]:
    limits = rollout.context_tokens, rollout.concurrency, rollout.max_logprob_gap, rollout.server_wait
    return [Server(url, *limits) for url in rollout.urls]


def make_engine(
    rollout: schema.Rollout, spec: ModelSpec, model: Path, tokenizer: Tokenizer
) -> JaxEngine | SglangEngine:
    """Builds the inference engine. Either kind is both an `Engine` and a `WeightReceiver`."""
    if rollout.engine == "jax":
        return JaxEngine(spec, tokenizer, rollout.context_tokens, rollout.concurrency, rollout.cache_dtype)
    servers, snapshots = make_servers(rollout), Snapshots(spec, tokenizer, model, rollout.weights_folder)
    return SglangEngine(servers, snapshots, tokenizer.end_tokens, rollout.concurrency * len(servers))


def update_settings(settings: Settings) -> UpdateSettings:
    batching, rollout = settings.batching, settings.rollout
    row_tokens = batching.row_tokens or rollout.context_tokens
    return UpdateSettings(row_tokens, batching.rows_per_device, batching.head_chunk, rollout.temperature)


def make_schedule(settings: Settings) -> optax.Schedule:
    questions = settings.data.questions_per_step
    return warmup_schedule(
        settings.optimizer, math.ceil(questions / (settings.batching.questions_per_update or questions))
    )


def make_trainer(settings: Settings, model: Path) -> Trainer:
    spec, mesh, update = make_spec(settings.model, model), make_mesh(**vars(settings.mesh)), update_settings(settings)
    if settings.model.fused_attention:
        spec = replace(spec, attention=choose_attention(spec.architecture, spec.dtype, update.padded_row_tokens, mesh))
    optimizer = adamw(settings.optimizer, make_schedule(settings))
    return Trainer(spec, load_start(spec, model, mesh), mesh, settings.loss, update, optimizer, settings.seed)
