"""These are the checks that a folder can go on with the experiment that it is asked for."""

import logging
from collections.abc import Sequence

from boundary_jax.data.questions import read_questions, split_questions
from boundary_jax.errors import InputError
from boundary_jax.runs import identity
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.settings import Settings
from boundary_jax.training.checkpoints import saved_steps
from boundary_jax.trajectory import Question

log = logging.getLogger(__name__)


def read_inputs(settings: Settings, run: RunFolder) -> dict[str, list[Question]]:
    """Returns each field's questions. A run that began with test questions in training, as format 1 did, keeps them."""
    data = settings.data
    keep_tested = run.has_begun() and (run.has_format_1() or run.recorded()["overlap"]["test_in_training"] > 0)
    train, validation = split_questions(data.train, data.eval, settings.validation.held_out, data.test, keep_tested)
    test = [question for source in data.test for question in read_questions(source)]
    return {"data.train": train, "data.eval": validation, "data.test": test}


def check_checkpoints(run: RunFolder, steps: int) -> None:
    """A run that was killed before its first checkpoint starts again. One that has lost them all is refused."""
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
