"""Everything that a run needs before its first step, checked before any weights load."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
from ml_collections import ConfigDict

from boundary_jax.runs import assembly, identity
from boundary_jax.config import START, check_config, check_trainable, make_method, require
from boundary_jax.data.questions import overlap, wordings
from boundary_jax.errors import InputError
from boundary_jax.model.huggingface import copy_model, find_model, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.weights import weights_digest
from boundary_jax.rewards.stage import State
from boundary_jax.engines.engine import Sampling
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.seen import Seen, save_seen, seen_by_model
from boundary_jax.training.checkpoints import saved_steps
from boundary_jax.rollout.frozen import FrozenGroups
from boundary_jax.rollout.collector import Batches
from boundary_jax.runs.logger import Journal
from boundary_jax.training.learner import Learner
from boundary_jax.runs.resuming import check_checkpoints, check_same_experiment, read_inputs
from boundary_jax.runs.policy import check_same_kind, host_mesh, plain_weights
from boundary_jax.training.warm_start import warm_start, warm_start_examples
from boundary_jax.trajectory import Question
from boundary_jax.world.folder import keep_world, with_world

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    batches: Batches
    validation_questions: list[Question]
    learner: Learner
    journal: Journal
    done: int  # The step of the latest checkpoint, or 0.
    state: State  # The method's, at that step.


@contextmanager
def open_experiment(given: ConfigDict, run: RunFolder, learner: Learner) -> Iterator[Experiment]:
    """Bad input is refused before the folder is touched, so the corrected command can use it."""
    check_trainable(given)
    check_config(given)
    method, mesh, started = make_method(given), make_mesh(**given.mesh), run.has_begun()
    if jax.process_count() > 1:
        if given.rollout.engine != "sglang" or mesh.size < jax.device_count():
            raise InputError("several hosts need rollout.engine=sglang, and a mesh over all of their devices")
        mesh = host_mesh()  # For the warm start.
    assembly.make_servers(given)  # Refuses a wrong address.
    if given.wandb.project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb.project is set, but wandb is not installed; pip install 'boundary-jax[wandb]'")
    if method.frozen_sizes():
        require(given, "frozen.model")
    check_checkpoints(run, given.steps)
    config = with_world(given, run if started else None)
    require(config, "model.name", "data.train")
    questions = read_inputs(config, run)
    train, validation, test = (questions[field] for field in ("data.train", "data.eval", "data.test"))
    model = run.model() if started else find_model(config.model.name, weights=False)
    env = assembly.make_environment(config, model)
    env.check(train + validation)
    retriever = assembly.make_retriever(config)
    if not started:
        examples = warm_start_examples(config, env, retriever, train)
        model = find_model(config.model.name)
        stored_architecture(model)  # Opens the weight files, to refuse missing or damaged ones.
        if model == run.start:
            raise InputError(f"model.name is inside the run's own folder, {run.path}; use another --workdir")
        if method.frozen_sizes() and config.frozen.model != START:
            check_same_kind(config.frozen.model, model)
    fingerprint = identity.of_training(given, config, questions, retriever)
    earlier = Seen() if started else seen_by_model(model) or Seen()  # An export knows what it was trained on.
    assembly.keep_compiled_programs()

    with run.claim(), ExitStack() as stack:
        if run.has_begun():
            check_same_experiment(run, given, config, fingerprint)
        if run.has_begun() and not run.has_format_1():
            shared = run.recorded()["overlap"]
        else:
            shared = _overlap(train, validation, test, earlier)
        run.describe(given, {"fingerprint": fingerprint, "overlap": shared})
        log.info("%d training and %d validation questions.", len(train), len(validation))
        if not run.has_begun():
            # The run keeps its own copies, so it outlives any change to the model's folder or the cache.
            copy_model(warm_start(config, model, examples, mesh) if examples else model, run.start)
            keep_world(given, run)
        if not seen_by_model(run.start):
            save_seen(earlier.adding(train, validation), run.start)
        spec = assembly.make_spec(config, run.start)
        frozen = None
        if sizes := method.frozen_sizes():
            frozen = stack.enter_context(closing(FrozenGroups(run.frozen, train, sizes)))
        batches = Batches(
            agent=assembly.make_agent(config, spec, run.start, env, retriever),
            method=method,
            questions=train,
            frozen=frozen,
            size=config.data.questions_per_step,
            rounds=config.dapo.rounds,
            overlong_share=config.dapo.overlong_share,
            temperature=config.rollout.temperature,
            seed=config.seed,
        )
        if frozen:
            _sample_frozen(config, run.start, batches, frozen)
        stack.enter_context(learner)  # Its last checkpoint is written before the folder is released.
        learner.load = batches.agent.engine.load
        learner.open(config)
        done, state = learner.restore() if saved_steps(run.checkpoints) else (0, method.initial_state())
        journal = stack.enter_context(closing(Journal(run, given, done)))
        yield Experiment(batches, validation, learner, journal, done, state)


def _overlap(train: list[Question], validation: list[Question], test: list[Question], earlier: Seen) -> dict[str, int]:
    """Counts the held-out questions that this run trains on, or that the model it starts from was trained on."""
    counts = {"test_in_training": len(overlap(test, wordings(train)))}
    for name, questions in (("validation", validation), ("test", test)):
        counts[f"{name}_in_start"] = [earlier.role(question) for question in questions].count("training")
        if counts[f"{name}_in_start"]:
            log.warning("model.name was trained on %d of the %s questions.", counts[f"{name}_in_start"], name)
    return counts


def _sample_frozen(config: ConfigDict, start: Path, batches: Batches, frozen: FrozenGroups) -> None:
    """Only for the questions that the run will visit, and before the trainer takes its memory."""
    visits = [questions for step in range(1, config.steps + 1) for questions in batches.questions_at(step)]
    if missing := frozen.missing(visits):
        weights = plain_weights(str(start) if config.frozen.model == START else config.frozen.model, config)
        batches.agent.engine.load(weights, 0)
        frozen.sample(batches.agent, weights_digest(weights), missing, Sampling(batches.temperature), config.seed)
