"""Builds the parts of a run from its config. Below this, code takes typed values and not configs."""

from dataclasses import replace
from pathlib import Path

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from boundary_jax.cache import cache_folder
from boundary_jax.config import context_tokens, has_retriever, imported
from boundary_jax.errors import InputError
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.fused_attention import choose_attention
from boundary_jax.model.huggingface import declared_architecture, load_weights, stored_architecture
from boundary_jax.model.weights import Weights, resolve_dtype
from boundary_jax.prompts import resolve_template
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.retrieval.retriever import CachedRetriever, Retriever
from boundary_jax.retrieval.sources import open_retriever
from boundary_jax.retrieval.tool import RetriedTool
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.environment import Environment
from boundary_jax.engines.jax_engine import JaxEngine
from boundary_jax.engines.sglang_engine import SglangEngine
from boundary_jax.engines.sglang_server import Server
from boundary_jax.engines.snapshots import Snapshots
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.training.loss import LossSettings
from boundary_jax.training.update import Trainer, UpdateSettings


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compile cache, unless the user already has one."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def make_environment(config: ConfigDict, model: Path) -> Environment:
    """Also checks the model in that folder against the config, without reading its weights."""
    architecture, limits = declared_architecture(model), config.rollout
    if context_tokens(config) > architecture.context:
        raise InputError(
            f"rollout.max_prompt_tokens + rollout.max_response_tokens = {context_tokens(config)}, "
            f"more than the model's context of {architecture.context} tokens"
        )
    return Environment(
        tokenizer=Tokenizer(model, config.prompt.thinking),
        protocol=PROTOCOLS[config.prompt.protocol],
        search_prompt=resolve_template(config.prompt.search),
        no_search_prompt=resolve_template(config.prompt.no_search),
        max_searches=limits.max_searches,
        top_k=config.retrieval.top_k,
        max_prompt_tokens=limits.max_prompt_tokens,
        max_response_tokens=limits.max_response_tokens,
        max_turn_tokens=limits.max_turn_tokens or limits.max_response_tokens,
        max_result_tokens=config.retrieval.max_tokens,
    )


def make_retriever(config: ConfigDict) -> Retriever:
    where = {name: config.retrieval[name] for name in ("corpus", "index", "url", "encoder")}
    if not has_retriever(config):
        raise InputError("nothing to search; set retrieval.corpus, retrieval.index or retrieval.url")
    if not config.retrieval.tool:
        return CachedRetriever(open_retriever(**where, cache=cache_folder()))
    if any(where.values()):
        raise InputError("retrieval.tool takes the place of a corpus, index or URL; give either it or them")
    return CachedRetriever(RetriedTool(imported(config, "retrieval.tool")()))


def make_spec(config: ConfigDict, model: Path) -> ModelSpec:
    settings = config.model
    return ModelSpec(
        stored_architecture(model),
        resolve_dtype(settings.dtype),
        settings.remat,
        settings.lora_rank,
        settings.lora_scale,
    )


def load_start(spec: ModelSpec, model: Path, mesh: Mesh) -> Weights:
    """Under LoRA these weights never change, so they need no float32 master copy."""
    return load_weights(model, spec.architecture, mesh, spec.dtype if spec.lora_rank else "float32")


def make_servers(config: ConfigDict) -> list[Server]:
    limits = config.rollout
    return [Server(url, context_tokens(config), limits.concurrency, limits.max_logprob_gap) for url in limits.urls]


def make_agent(config: ConfigDict, spec: ModelSpec, model: Path, env: Environment, retriever: Retriever) -> Agent:
    limits, tokenizer = config.rollout, env.tokenizer
    if limits.engine == "jax":
        engine = JaxEngine(spec, tokenizer, context_tokens(config), limits.concurrency, limits.cache_dtype)
        return Agent(env, engine, retriever)
    servers, snapshots = make_servers(config), Snapshots(spec, tokenizer, model, limits.weights_folder)
    in_flight = limits.concurrency * len(servers)
    return Agent(env, SglangEngine(servers, snapshots, tokenizer.end_tokens, in_flight, limits.server_wait), retriever)


def update_settings(config: ConfigDict) -> UpdateSettings:
    return UpdateSettings(
        row_tokens=config.batching.row_tokens or context_tokens(config),
        rows_per_device=config.batching.rows_per_device,
        head_chunk=config.batching.head_chunk,
        temperature=config.rollout.temperature,
        beta1=config.optimizer.beta1,
        beta2=config.optimizer.beta2,
        weight_decay=config.optimizer.weight_decay,
        max_grad_norm=config.optimizer.max_grad_norm,
    )


def make_trainer(config: ConfigDict, spec: ModelSpec, model: Path, mesh: Mesh) -> Trainer:
    settings = update_settings(config)
    if config.model.fused_attention:
        spec = replace(
            spec, attention=choose_attention(spec.architecture, spec.dtype, settings.padded_row_tokens, mesh)
        )
    return Trainer(spec, load_start(spec, model, mesh), mesh, LossSettings(**config.loss), settings, config.seed)
