"""This module sets up a new or resumed run for its first step, and checks what it can before any weights load."""

import importlib.util
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import jax

from boundary_jax.config import check_trainable
from boundary_jax.data.questions import overlap, read_questions, split_questions, wordings
from boundary_jax.engines.engine import Sampling, WeightReceiver
from boundary_jax.errors import InputError
from boundary_jax.model.huggingface import copy_model, find_model, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.weights import weights_digest
from boundary_jax.rewards.method import DECISIONS, Method, State, shapes_rollouts
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.collector import Collector
from boundary_jax.rollout.frozen import FrozenGroups
from boundary_jax.runs import assembly, identity
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.fork import UNPINNED, question_shift
from boundary_jax.runs.hosts import Hosts
from boundary_jax.runs.learner import Learner
from boundary_jax.runs.logger import Logger
from boundary_jax.runs.policy import check_same_kind, host_mesh, plain_weights
from boundary_jax.runs.progress import Progress
from boundary_jax.runs.seen import Seen, save_seen, seen_by_model, seen_by_run
from boundary_jax.runs.settings import Settings
from boundary_jax.runs.warm_start import warm_start, warm_start_examples
from boundary_jax.schema import START
from boundary_jax.training.checkpoints import saved_steps
from boundary_jax.trajectory import Question
from boundary_jax.world.folder import world_data

log = logging.getLogger(__name__)


class Experiment(NamedTuple):
    settings: Settings
    collector: Collector
    learner: Learner
    logger: Logger
    progress: Progress
    validation_questions: list[Question]
    done: int  # This is the step of the latest checkpoint, or 0.
    state: State  # This is the method's state at that step.


@contextmanager
def open_experiment(settings: Settings, run: RunFolder, hosts: Hosts) -> Iterator[Experiment]:
    """Opens a run. Bad input is refused before the folder is touched, so that the corrected command can use it."""
    _check_prerequisites(settings, run)
    method, started = settings.method, run.has_begun()
    if not started:
        assembly.make_world(settings)
    questions = read_inputs(settings, run)
    train, validation, test = questions.values()
    model = run.model() if started else find_model(settings["model.name"], weights=False)
    env = assembly.make_environment(settings, model, method)
    env.check(train + validation)
    retriever = assembly.make_retriever(settings.retrieval)
    if not started:
        examples = warm_start_examples(settings.warm_start, env, retriever, train)
        model = find_model(settings["model.name"])
        stored_architecture(model)  # It opens the weight files, to refuse missing or damaged ones.
        if model == run.start:
            raise InputError(f"model.name is inside the run's own folder, {run.path}; use another --workdir")
        if method.frozen_sizes() and settings.frozen.model != START:
            check_same_kind(settings["frozen.model"], model)
    fingerprint = identity.of_training(settings, questions, retriever)
    earlier = Seen() if started else seen_by_model(model) or Seen()  # An export knows what it was trained on.
    assembly.keep_compiled_programs()

    with run.claim(), ExitStack() as stack:
        is_new_fork = _is_new_fork(run)
        if run.has_begun() and not is_new_fork:
            check_same_experiment(run, settings, fingerprint)
        recorded = run.has_begun() and not run.has_format_1() and not is_new_fork
        if is_new_fork:
            earlier = seen_by_run(run) or Seen()
            save_seen(earlier.adding(train, validation), run.start)
        shared = run.recorded()["overlap"] if recorded else _overlap(train, validation, test, earlier)
        record = {"fingerprint": fingerprint, "overlap": shared, "shapes_rollouts": shapes_rollouts(method)}
        run.describe(settings.config, record)
        log.info("%d training and %d validation questions.", len(train), len(validation))
        if not run.has_begun():
            # The run keeps its own copies, so it outlives any change to the model's folder or the cache.
            mesh = host_mesh() if jax.process_count() > 1 else make_mesh(**vars(settings.mesh))
            copy_model(warm_start(settings, model, examples, mesh) if examples else model, run.start)
            if settings.world.seed is not None:
                shutil.copytree(world_data(settings.world.seed), run.world)
        if not seen_by_model(run.start):
            save_seen(earlier.adding(train, validation), run.start)

        engine = assembly.make_engine(
            settings.rollout, assembly.make_spec(settings.model, run.start), run.start, env.tokenizer
        )
        sizes = method.frozen_sizes()
        collector = Collector(
            agent=Agent(env, engine, retriever),
            method=method,
            questions=train,
            frozen=stack.enter_context(closing(FrozenGroups(run.frozen, train, sizes))) if sizes else None,
            size=settings.data.questions_per_step,
            rounds=settings.dapo.rounds,
            overlong_share=settings.dapo.overlong_share,
            temperature=settings.rollout.temperature,
            seed=settings.seed,
            shift=question_shift(run, settings.config),
        )
        _sample_frozen(settings, run.start, collector, engine)
        # The learner's last checkpoint is written before the folder is released.
        learner = stack.enter_context(closing(Learner(hosts, run, settings, engine)))
        done, state = learner.restore() if saved_steps(run.checkpoints) else (0, method.initial_state())
        state = {**method.initial_state(), **state}  # A fork's method may keep more than its parent's did.
        if type(method).decider is Method.decider:
            state.pop(DECISIONS, None)
        run.rewind(done)
        progress = Progress(settings.steps, settings.token_budget, run.metrics())
        with closing(Logger(run, settings, done)) as logger:
            yield Experiment(settings, collector, learner, logger, progress, validation, done, state)


def _is_new_fork(run: RunFolder) -> bool:
    return run.parent.exists() and run.recorded()["fingerprint"] is UNPINNED


def _check_prerequisites(settings: Settings, run: RunFolder) -> None:
    """Refuses what the devices, the installed packages or the folder do not allow."""
    check_trainable(settings.config)
    if settings.rollout.engine == "openai":
        raise InputError("rollout.engine=openai gives no token ids, so it is for evaluation only; use jax or sglang")
    mesh = make_mesh(**vars(settings.mesh))
    if jax.process_count() > 1 and (settings.rollout.engine != "sglang" or mesh.size < jax.device_count()):
        raise InputError("several hosts need rollout.engine=sglang, and a mesh over all of their devices")
    assembly.make_servers(settings.rollout)  # It refuses a wrong address.
    if settings.wandb.project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb.project is set, but wandb is not installed; pip install 'boundary-jax[wandb]'")
    settings.require(*["frozen.model"] * bool(settings.method.frozen_sizes()), "model.name", "data.train")
    check_checkpoints(run, settings.steps)


def _overlap(train: list[Question], validation: list[Question], test: list[Question], earlier: Seen) -> dict[str, int]:
    """Counts the held-out questions that this run trains on, or that the model it starts from was trained on."""
    counts = {"test_in_training": len(overlap(test, wordings(train)))}
    for name, questions in (("validation", validation), ("test", test)):
        counts[f"{name}_in_start"] = [earlier.role(question) for question in questions].count("training")
        if counts[f"{name}_in_start"]:
            log.warning("model.name was trained on %d of the %s questions.", counts[f"{name}_in_start"], name)
    return counts


def _sample_frozen(settings: Settings, start: Path, collector: Collector, receiver: WeightReceiver) -> None:
    """Samples `frozen.model` on only the questions that the run will visit, before the trainer takes its memory."""
    if frozen := collector.frozen:
        visits = [questions for step in range(1, settings.steps + 1) for questions in collector.questions_at(step)]
        if missing := frozen.missing(visits):
            source = str(start) if settings.frozen.model == START else settings["frozen.model"]
            receiver.load(weights := plain_weights(source, settings.model), 0)
            frozen.sample(
                collector.agent, weights_digest(weights), missing, Sampling(collector.temperature), settings.seed
            )


def read_inputs(settings: Settings, run: RunFolder) -> dict[str, list[Question]]:
    """Returns each field's questions. A run that began with test questions in training, as format 1 did, keeps them."""
    data = settings.data
    keep_tested = run.has_begun() and (run.has_format_1() or run.recorded()["overlap"]["test_in_training"] > 0)
    train, validation = split_questions(data.train, data.eval, settings.validation.held_out, data.test, keep_tested)
    test = [question for source in data.test for question in read_questions(source)]
    return {"data.train": train, "data.eval": validation, "data.test": test}


def check_checkpoints(run: RunFolder, steps: int) -> None:
    """Refuses a run that is past `steps` or has lost its checkpoints. One killed before its first starts again."""
    done = max(saved_steps(run.checkpoints), default=0)
    if done > steps:
        raise InputError(f"{run.path} has already trained {done} steps, more than steps = {steps}")
    if not done and run.exists() and run.last_step() and (run.latest_checkpoint() or not run.checkpoints.is_dir()):
        raise InputError(
            f"{run.path} has trained {run.last_step()} steps, but its checkpoints are gone; "
            f"put them back in {run.checkpoints}, or train in a new folder"
        )


def check_same_experiment(run: RunFolder, settings: Settings, new: identity.Fingerprint) -> None:
    if run.has_format_1():
        if changes := identity.format_1_differences(run, settings):
            raise another_experiment(run, changes)
        log.info("This run has format 1, with no record of its code or servers. They are recorded as they are now.")
    elif changes := identity.differences(run.recorded()["fingerprint"], new):
        advice = f" The run's own code is in {run.code}." * run.code.is_dir()
        if settings.retrieval.url or settings.retrieval.tool or any(".py (" in change for change in changes):
            advice += f" If a content changed harmlessly, as by a mended crash, delete its entry in {run.identity}."
        raise another_experiment(run, changes, advice)


def another_experiment(run: RunFolder, changes: Sequence[str], advice: str = "") -> InputError:
    return InputError(
        f"{run.path} holds another experiment ({'; '.join(changes)}); undo that, or use a new folder.{advice}"
    )
