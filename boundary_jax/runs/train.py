"""The training loop: questions -> rollouts -> rewards -> update -> new weights. It never asks which method it runs."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

import jax
from ml_collections import ConfigDict

from boundary_jax.config import pinned
from boundary_jax.errors import DivergenceError
from boundary_jax.evaluation.evaluate import evaluate
from boundary_jax.rewards.stage import State
from boundary_jax.engines.engine import GREEDY
from boundary_jax.runs.folder import RunFolder
from boundary_jax.training.examples import minibatches
from boundary_jax.runs.experiment import Experiment, open_experiment
from boundary_jax.rollout.collector import Batch
from boundary_jax.runs.interrupts import uninterrupted
from boundary_jax.runs.logger import Journal
from boundary_jax.training.learner import Learner
from boundary_jax.training.loss import LossSettings
from boundary_jax.training.packing import Example

_MAX_FAILED_STEPS = 3

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | Path) -> RunFolder:
    """Trains until `config.steps`, from the folder's latest checkpoint if it has one."""
    run = RunFolder(workdir)
    if jax.process_index() != 0:
        Learner(run).follow()
        return run
    with Learner(run) as learner, ThreadPool(1) as background:
        config = pinned(config)
        with open_experiment(config, run, learner) as experiment:
            _run_steps(config, experiment, background)
    return run


def _run_steps(config: ConfigDict, experiment: Experiment, background: ThreadPool) -> None:
    batches, learner, journal = experiment.batches, experiment.learner, experiment.journal
    # A checkpoint holds the method's state before it observes that step, which may not be validated yet.
    step, state = experiment.done, experiment.state
    trained: tuple[int, State] | None = step, state
    failed_steps, upcoming = 0, None
    try:
        learner.publish(step)
        state = _validate_and_observe(config, experiment, step, state)

        while not _is_last(config, journal, step):
            step += 1
            with journal.timed("rollout"):
                batch = upcoming.get() if upcoming else batches.sample(step, state)
            journal.add_batch(step, batch)
            state = batches.method.remember(state, batch.groups)
            if config.rollout.overlap and not _is_last(config, journal, step):
                upcoming = background.apply_async(batches.sample, (step + 1, state))

            updates = _minibatches(config, experiment, batch, step)
            with uninterrupted():
                trained = None  # Until the step ends, the weights belong to no step.
                with journal.timed("update"):
                    failed_steps = 0 if _update(config, experiment, updates, step) else failed_steps + 1
                if upcoming:
                    with journal.timed("overlap"):
                        upcoming.wait()  # Every rollout sees one version of the weights.
                with journal.timed("weights"):
                    learner.publish(step)
                journal.end_step(step, batch.stage)
                trained = step, state
            if failed_steps == _MAX_FAILED_STEPS:
                raise DivergenceError(f"the gradient was not finite for {failed_steps} steps, which changed nothing")
            if upcoming and not upcoming.successful():
                upcoming.get()

            state = _validate_and_observe(config, experiment, step, state)
            if step % config.checkpoint.every == 0 or step == journal.best_step() or _is_last(config, journal, step):
                with uninterrupted():
                    learner.save(*trained, journal.best_step())
    except BaseException as error:  # A user's method or tool may raise anything.
        # A signal ends the other hosts too, and a checkpoint needs them all.
        if trained and (jax.process_count() == 1 or (learner.in_step and not isinstance(error, KeyboardInterrupt))):
            learner.save(*trained, journal.best_step())
            log.warning("Stopping. The same command resumes after step %d.", trained[0])
        raise


def _is_last(config: ConfigDict, journal: Journal, step: int) -> bool:
    return step == config.steps or journal.sampled_tokens >= (config.token_budget or math.inf)


def _minibatches(config: ConfigDict, experiment: Experiment, batch: Batch, step: int) -> Sequence[Sequence[Example]]:
    size = config.batching.questions_per_update or config.data.questions_per_step
    prompt_of = experiment.batches.agent.env.prompt
    loss, seed = LossSettings(**config.loss), f"{config.seed}/{step}"
    return minibatches(batch.groups, batch.signals, size, loss, prompt_of, seed)


def _update(config: ConfigDict, experiment: Experiment, updates: Sequence[Sequence[Example]], step: int) -> bool:
    """Whether any of the step's updates was finite, and so was applied."""
    learning_rate = config.optimizer.learning_rate * min(1, step / max(1, config.optimizer.warmup_steps))
    metrics = experiment.learner.step(updates, learning_rate)
    experiment.journal.add(metrics | {"learning_rate": learning_rate})
    return metrics["skipped_updates"] < len(updates)


def _validate_and_observe(config: ConfigDict, experiment: Experiment, step: int, state: State) -> State:
    batches, journal = experiment.batches, experiment.journal
    scheduled = step % config.validation.every == 0
    if (scheduled or _is_last(config, journal, step)) and journal.score(step) is None:
        with journal.timed("validation"):
            agent = replace(batches.agent, decider=batches.method.decider(state))
            evaluation = evaluate(agent, batches.method, experiment.validation_questions, GREEDY, config.seed)
        journal.add_validation(step, evaluation)
        journal.amend_step(step, state["stage"])
    # The method sees scheduled scores only, so stopping early and going on changes nothing.
    return batches.method.observe(state, step, journal.score(step) if scheduled else None)
