"""The training loop goes from questions to rollouts, rewards, an update and new weights, whatever the method."""

import logging
from multiprocessing.pool import ThreadPool
from pathlib import Path

import jax
from ml_collections import ConfigDict

from boundary_jax.errors import DivergenceError
from boundary_jax.evaluation.evaluator import Evaluator
from boundary_jax.rewards.method import State
from boundary_jax.runs.experiment import Experiment, open_experiment
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.fork import fork
from boundary_jax.runs.hosts import Hosts
from boundary_jax.runs.interrupts import uninterrupted
from boundary_jax.runs.learner import follow
from boundary_jax.runs.parent import Parent
from boundary_jax.runs.settings import resolve
from boundary_jax.training.examples import minibatches

_MAX_FAILED_STEPS = 3

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | Path, parent: Parent | None = None) -> RunFolder:
    """Trains until the steps or the token budget are used, from the folder's latest checkpoint if it has one."""
    run = RunFolder(workdir)
    if jax.process_index() != 0:
        with uninterrupted():  # Process 0 says when to stop, since its checkpoint needs every host.
            follow(run)
        return run
    with Hosts() as hosts, ThreadPool(1) as background:
        if parent:
            fork(parent, run, config)
        settings = resolve(config, run if run.has_begun() else None)
        with open_experiment(settings, run, hosts) as experiment:
            _run_steps(experiment, background)
    return run


def _run_steps(experiment: Experiment, background: ThreadPool) -> None:
    settings, collector, learner, logger, progress, _, step, state = experiment
    questions_per_update = settings.batching.questions_per_update or settings.data.questions_per_step
    # A checkpoint holds the method's state before it observes that step, which may not be validated yet.
    trained: tuple[int, State] | None = step, state
    failed_steps, upcoming = 0, None
    try:
        learner.publish(step)
        state = _validate_and_observe(experiment, step, state)

        while not progress.is_last(step):
            step += 1
            with logger.timed("rollout"):
                batch = upcoming.get() if upcoming else collector.sample(step, state)
            logger.add_batch(step, batch)
            logger.add({"seconds/stragglers": round(batch.straggler_seconds, 3)})
            progress.sampled_tokens += batch.sampled_tokens
            state = settings.method.remember(state, batch.groups)
            if settings.rollout.overlap and not progress.is_last(step):
                upcoming = background.apply_async(collector.sample, (step + 1, state))

            prompt_of, seed = collector.agent.env.prompt, f"{settings.seed}/{step}"
            updates = minibatches(batch.groups, batch.signals, questions_per_update, settings.loss, prompt_of, seed)
            with uninterrupted():
                trained = None  # Until the step ends, the weights belong to no step.
                with logger.timed("update"):
                    logger.add(metrics := learner.step(updates))
                if upcoming:
                    with logger.timed("overlap"):
                        upcoming.wait()  # Every rollout sees one version of the weights.
                with logger.timed("weights"):
                    learner.publish(step)
                logger.end_step(step, batch.stage, progress.expected_steps(step))
                trained = step, state
            failed_steps = failed_steps + 1 if metrics["skipped_updates"] == len(updates) else 0
            if failed_steps == _MAX_FAILED_STEPS:
                raise DivergenceError(f"the gradient was not finite for {failed_steps} steps, which changed nothing")
            if upcoming and not upcoming.successful():
                upcoming.get()

            state = _validate_and_observe(experiment, step, state)
            if step % settings.checkpoint.every == 0 or step == progress.best_step() or progress.is_last(step):
                with uninterrupted():
                    learner.save(*trained, progress.best_step())
    except BaseException:  # A user's method or tool may raise anything.
        if trained and learner.hosts.in_sync:
            learner.save(*trained, progress.best_step())
            log.warning("Stopping. The same command resumes after step %d.", trained[0])
        raise


def _validate_and_observe(experiment: Experiment, step: int, state: State) -> State:
    settings, collector, _, logger, progress, questions, *_ = experiment
    method, scheduled = settings.method, step % settings.validation.every == 0
    if (scheduled or progress.is_last(step)) and step not in progress.scores:
        with logger.timed("validation"):
            agent = collector.agent.following(method, state)
            groups, signals = Evaluator(agent, method, settings.seed).evaluate(questions)
        progress.scores[step] = logger.add_validation(step, state["stage"], groups, signals)["reward"]
    # The method sees scheduled scores only, so stopping early and going on changes nothing.
    return method.observe(state, step, progress.scores[step] if scheduled else None)
