"""A policy comes from a run's checkpoint, an export or a Hugging Face model, and can be opened as an agent."""

import json
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import jax
from jax.sharding import Mesh

from boundary_jax import schema
from boundary_jax.digests import file_digest
from boundary_jax.engines.engine import Engine
from boundary_jax.engines.openai_engine import OpenAiEngine
from boundary_jax.errors import InputError
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import declared_architecture, find_model, load_weights
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.weights import Weights, merged_weights, trainable_shapes, without_lora
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rewards.method import DECISIONS, State
from boundary_jax.rollout.agent import Agent
from boundary_jax.rules import Rule
from boundary_jax.runs import assembly
from boundary_jax.runs.assembly import load_start, make_spec
from boundary_jax.runs.folder import BEST, RunFolder, Step, run_with_weights
from boundary_jax.runs.settings import Settings, saved_settings
from boundary_jax.schema import CRITIC_FIELDS, fields_with
from boundary_jax.training.checkpoints import Checkpoints, saved_steps
from boundary_jax.trajectory import Question
from boundary_jax.world.folder import world_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    spec: ModelSpec
    weights: Weights
    step: int
    state: State = field(default_factory=dict)  # This is the method's state at that step.


def host_mesh() -> Mesh:
    """Returns a mesh of process 0's devices, for what it does alone."""
    return make_mesh(1, jax.local_device_count(), 1)


def untrained_policy(settings: schema.Model, model: Path) -> Policy:
    spec = without_lora(make_spec(settings, model))
    return Policy(spec, load_weights(model, spec.architecture, host_mesh()), step=0)


def chosen_step(run: RunFolder, step: Step) -> int:
    """Checks and returns the step to load, which by default is the latest. Step 0 is the model before RL."""
    steps = [0, *saved_steps(run.checkpoints)]
    step = run.best_step() if step == BEST else step
    if step not in (None, *steps):
        raise InputError(f"{run.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps))}")
    if step is not None:
        return int(step)
    latest, logged = steps[-1], run.last_step()
    if latest < run.latest_checkpoint() or (logged and not latest):
        raise InputError(
            f"{run.path} has trained {logged} steps, but its checkpoints after step {latest} are gone or not yet "
            f"written; to use the weights of step {latest}{', from before RL' * (not latest)}, pass --step={latest}"
        )
    if latest < logged:
        log.warning("Using step %d, the latest checkpoint of a run that has trained %d steps.", latest, logged)
    return latest


def run_policy(run: RunFolder, settings: schema.Model, step: Step = None) -> Policy:
    model, step = run.model(), chosen_step(run, step)
    if step == 0:
        return untrained_policy(settings, model)
    spec, mesh = make_spec(settings, model), host_mesh()
    with closing(Checkpoints(run.checkpoints)) as checkpoints:
        trained = checkpoints.restore_weights(step, trainable_shapes(spec, mesh))
        state = checkpoints.restore_method_state(step)
    return Policy(spec, (load_start(spec, model, mesh) if spec.lora_rank else {}) | trained, step, state)


def plain_weights(source: str, settings: schema.Model) -> Weights:
    """Returns a run's latest weights with LoRA merged, or a Hugging Face model's."""
    run = run_with_weights(source)
    policy = run_policy(run, saved_settings(run).model) if run else untrained_policy(settings, find_model(source))
    return merged_weights(policy.weights, policy.spec.lora_scale)


def check_same_kind(source: str, model: Path) -> None:
    """Checks that the run or model `source` has the tokenizer and architecture of `model`: one engine serves both."""
    run = run_with_weights(source)
    if run and jax.process_count() > 1:
        raise InputError(f"on several hosts frozen.model must be a Hugging Face folder; export {source} first")
    other = run.model() if run else find_model(source, weights=False)
    same_tokens = file_digest(other / "tokenizer.json") == file_digest(model / "tokenizer.json")
    if not same_tokens or declared_architecture(other) != declared_architecture(model):
        raise InputError(f"frozen.model {source} has another architecture or tokenizer than model.name")


def model_folder(settings: Settings, run: RunFolder | None, weights: bool = True) -> Path | None:
    """Returns the run's model before RL, or else the settings' model, which is fetched or made if need be.

    A model behind a chat endpoint has none.
    """
    if settings.rollout.engine == "openai":
        if run:
            raise InputError("rollout.engine=openai measures the endpoint's own weights; pass --config, not --workdir")
        settings.require("model.name")
        if settings.world.seed is not None:
            world_data(settings.world.seed)
        return None
    saved = run.config() if run else settings.config
    if changed := [path for path in fields_with(Rule.WEIGHTS) if settings.config[path] != saved[path]]:
        raise InputError(f"{changed[0]} differs from the run's, whose weights --workdir asks for")
    settings.require("model.name")
    if not run:
        assembly.make_world(settings)
    return run.model() if run else find_model(settings["model.name"], weights=weights)


def exported_state(settings: Settings) -> State:
    """Returns the critic's records if the method has a critic and the model is an export that has them."""
    agent = Path(settings.model.name or "") / "agent.json"
    if not (agent.is_file() and all(path.partition(".")[2] in settings.config.method for path in CRITIC_FIELDS)):
        return {}
    return {DECISIONS: json.loads(agent.read_text(encoding="utf-8-sig")).get(DECISIONS)}


def load_agent(
    settings: Settings,
    run: RunFolder | None,
    step: Step = None,
    questions: Sequence[Question] = (),
    retriever: Retriever | None = None,
) -> tuple[Agent, int]:
    """Returns the agent and the step of its weights. `questions` are checked before any weights load."""
    # A run's code, which may be gone, is imported only if the agent needs it.
    method = settings.method if not run or run.shapes_rollouts() else None
    env = assembly.make_environment(settings, model := model_folder(settings, run, weights=False), method)
    env.check(questions)
    retriever = assembly.make_retriever(settings.retrieval) if retriever is None else retriever
    engine: Engine
    if model is None:
        rollout, name, state, step = settings.rollout, settings["model.name"], {}, 0
        engine = OpenAiEngine(rollout.urls, name, rollout.concurrency, rollout.prefill, settings.prompt.thinking)
    else:
        assembly.keep_compiled_programs()
        if run:
            policy = run_policy(run, settings.model, step)
        else:
            policy = untrained_policy(settings.model, find_model(settings["model.name"]))
        engine = receiver = assembly.make_engine(settings.rollout, policy.spec, model, env.tokenizer)
        receiver.load(policy.weights, policy.step)
        state, step = dict(policy.state if run else exported_state(settings)), policy.step
    decider = settings.method.decider(state) if state.get(DECISIONS) else None
    player = method.player({**method.initial_state(), **state}) if method else None
    return Agent(env, engine, retriever, decider, player), step
