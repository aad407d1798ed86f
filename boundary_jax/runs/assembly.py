"""These functions build the environment, retriever, engine and trainer from the settings or a section of them."""

import math
from dataclasses import replace
from pathlib import Path

import jax
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from boundary_jax import schema
from boundary_jax.cache import cache_folder
from boundary_jax.config import imported
from boundary_jax.engines.jax_engine import JaxEngine
from boundary_jax.engines.sglang_engine import SglangEngine
from boundary_jax.engines.sglang_server import Server
from boundary_jax.engines.snapshots import Snapshots
from boundary_jax.engines.text_tokenizer import TextTokenizer
from boundary_jax.errors import InputError
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.fused_attention import choose_attention
from boundary_jax.model.huggingface import declared_architecture, load_weights, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import Weights, resolve_dtype
from boundary_jax.prompts import resolve_template
from boundary_jax.retrieval.client import RetriedTool
from boundary_jax.retrieval.retriever import CACHED_QUERIES, CachedRetriever, Retriever
from boundary_jax.retrieval.sources import open_retriever
from boundary_jax.rewards.method import Method
from boundary_jax.rollout.environment import Environment
from boundary_jax.runs.memory import choose_remat, update_settings
from boundary_jax.runs.settings import Settings
from boundary_jax.services import PATIENCE
from boundary_jax.training.optimizer import adamw, warmup_schedule
from boundary_jax.training.update import Trainer
from boundary_jax.trajectory import NO_SEARCH, SEARCH
from boundary_jax.world.folder import world_data, world_model

_SERVING_CACHE = 256


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compile cache, unless the user already has one."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.01)


def make_world(settings: Settings) -> None:
    """Writes those files of a generated world that the settings name, unless the cache has them."""
    if settings.world.seed is not None:
        world_data(settings.world.seed)
        if not settings.config.model.name:
            keep_compiled_programs()
            world_model(settings.world.seed)


def make_environment(settings: Settings, model: Path | None, method: Method | None = None) -> Environment:
    """Builds the environment, and checks the model in that folder against the settings without reading its weights.

    A model behind a chat endpoint has no folder. `method` adds its prompts and tools.
    """
    prompt, limits = settings.prompt, settings.rollout
    if model and limits.context_tokens > (context := declared_architecture(model).context):
        raise InputError(
            f"rollout.max_prompt_tokens + rollout.max_response_tokens = {limits.context_tokens}, "
            f"more than the model's context of {context} tokens"
        )
    own, more = {SEARCH: prompt.search, NO_SEARCH: prompt.no_search}, method.prompts() if method else {}
    if more.keys() & own.keys():
        raise InputError("a method's prompts() cannot replace prompt.search or prompt.no_search; use another name")
    tools = {tool.name: tool for tool in method.tools()} if method else {}
    if method and tools and (len(tools) < len(method.tools()) or type(method).decider is not Method.decider):
        raise InputError("a method's tools need different names, and a decider can only choose to search")
    return Environment(
        tokenizer=Tokenizer(model, prompt.thinking) if model else TextTokenizer(limits.prefill),
        protocol=replace(settings.protocol, tools=(SEARCH, *tools)),
        prompts=own | {name: own.get(template) or resolve_template(template) for name, template in more.items()},
        tools=tools,
        max_searches=limits.max_searches,
        top_k=settings.retrieval.top_k,
        max_prompt_tokens=limits.max_prompt_tokens,
        max_response_tokens=limits.max_response_tokens,
        max_turn_tokens=limits.max_turn_tokens or limits.max_response_tokens,
        max_result_tokens=settings.retrieval.max_tokens,
    )


def make_retriever(retrieval: schema.Retrieval, serving: bool = False) -> Retriever:
    """While `serving`, somebody waits for each search, so one that fails is retried only once."""
    patience, capacity = (0, _SERVING_CACHE) if serving else (PATIENCE, CACHED_QUERIES)
    where = {"corpus": retrieval.corpus, "index": retrieval.index, "url": retrieval.url, "encoder": retrieval.encoder}
    if not retrieval.is_set:
        raise InputError("nothing to search; set retrieval.corpus, retrieval.index or retrieval.url")
    if not retrieval.tool:
        return CachedRetriever(open_retriever(**where, cache=cache_folder(), patience=patience), capacity)
    if any(where.values()):
        raise InputError("retrieval.tool takes the place of a corpus, index or URL; give either it or them")
    return CachedRetriever(RetriedTool(imported("retrieval.tool", retrieval.tool)(), patience), capacity)


def make_spec(model: schema.Model, folder: Path) -> ModelSpec:
    dtype, remat = resolve_dtype(model.dtype), model.remat is not False
    return ModelSpec(stored_architecture(folder), dtype, remat, model.lora_rank, model.lora_scale)


def load_start(spec: ModelSpec, model: Path, mesh: Mesh) -> Weights:
    """Loads the weights before RL. Under LoRA they never change, so they need no float32 master copy."""
    return load_weights(model, spec.architecture, mesh, spec.dtype if spec.lora_rank else "float32")


def make_servers(rollout: schema.Rollout) -> list[Server]:
    limits = rollout.context_tokens, rollout.concurrency, rollout.max_logprob_gap, rollout.server_wait
    return [Server(url, *limits) for url in rollout.urls]


def make_engine(
    rollout: schema.Rollout, spec: ModelSpec, model: Path, tokenizer: Tokenizer | TextTokenizer
) -> JaxEngine | SglangEngine:
    """Builds the inference engine. Either kind is both an `Engine` and a `WeightReceiver`."""
    assert isinstance(tokenizer, Tokenizer)
    if rollout.engine == "jax":
        return JaxEngine(spec, tokenizer, rollout.context_tokens, rollout.concurrency, rollout.cache_dtype)
    servers, snapshots = make_servers(rollout), Snapshots(spec, tokenizer, model, rollout.weights_folder)
    return SglangEngine(servers, snapshots, tokenizer.end_tokens, rollout.concurrency * len(servers))


def make_schedule(settings: Settings) -> optax.Schedule:
    questions = settings.data.questions_per_step
    return warmup_schedule(
        settings.optimizer, math.ceil(questions / (settings.batching.questions_per_update or questions))
    )


def make_trainer(settings: Settings, model: Path) -> Trainer:
    spec, mesh, update = make_spec(settings.model, model), make_mesh(**vars(settings.mesh)), update_settings(settings)
    if settings.model.fused_attention:
        spec = replace(spec, attention=choose_attention(spec.architecture, spec.dtype, update.padded_row_tokens, mesh))
    if stats := jax.local_devices()[0].memory_stats():  # A CPU states no limit. All hosts must choose alike.
        limit = float(multihost_utils.process_allgather(float(stats["bytes_limit"])).min())
        spec = choose_remat(settings, spec, mesh.size, settings.rollout.engine == "jax", limit)
    optimizer = adamw(settings.optimizer, make_schedule(settings))
    return Trainer(spec, load_start(spec, model, mesh), mesh, settings.loss, update, optimizer, settings.seed)
