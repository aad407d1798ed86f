"""An agent that answers questions: a run's weights, or a config's model as it is."""

from collections.abc import Sequence
from dataclasses import replace

from ml_collections import ConfigDict

from boundary_jax.runs import assembly
from boundary_jax.config import exported_state, make_method, require
from boundary_jax.errors import InputError
from boundary_jax.model.huggingface import find_model
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rewards.method import DECISIONS
from boundary_jax.rollout.agent import Agent
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.policy import run_policy, untrained_policy
from boundary_jax.trajectory import Question
from boundary_jax.world.folder import with_world

_WEIGHT_FIELDS = ("model.name", "model.lora_rank", "model.lora_scale")


def check_weight_fields(config: ConfigDict, run: RunFolder | None) -> None:
    if run and (changed := [path for path in _WEIGHT_FIELDS if config[path] != run.config()[path]]):
        raise InputError(f"{changed[0]} differs from the run's, whose weights --workdir asks for")


def load_agent(
    config: ConfigDict,
    run: RunFolder | None,
    step: int | None = None,
    questions: Sequence[Question] = (),
    retriever: Retriever | None = None,
) -> tuple[Agent, int]:
    """The agent, and the step of its weights. `questions` are checked before any weights load."""
    check_weight_fields(config, run)
    config = with_world(config, run)
    require(config, "model.name")
    model = run.model() if run else find_model(config.model.name, weights=False)
    env = assembly.make_environment(config, model)
    env.check(questions)
    retriever = assembly.make_retriever(config) if retriever is None else retriever
    assembly.keep_compiled_programs()
    policy = run_policy(run, config, step) if run else untrained_policy(config, find_model(config.model.name))
    agent = assembly.make_agent(config, policy.spec, model, env, retriever)
    agent.engine.load(policy.weights, policy.step)
    state = policy.state if run else exported_state(config)
    if state.get(DECISIONS):
        agent = replace(agent, decider=make_method(config).decider(state))
    return agent, policy.step
