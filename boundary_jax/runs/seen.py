"""A model's folder records the questions that it was trained on, so that an evaluation can report contamination."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from boundary_jax.data.jsonl import write_atomically
from boundary_jax.data.questions import split_questions, wording_key
from boundary_jax.errors import InputError
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.settings import saved_settings
from boundary_jax.trajectory import Question

_FILE = "seen_questions.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seen:
    """It holds hashes of the training and validation questions, and none of their text."""

    training: frozenset[str] = frozenset()
    validation: frozenset[str] = frozenset()

    def adding(self, training: Iterable[Question], validation: Iterable[Question]) -> Seen:
        return Seen(
            self.training.union(map(wording_key, training)), self.validation.union(map(wording_key, validation))
        )

    def role(self, question: Question) -> str | None:
        key = wording_key(question)
        return "training" if key in self.training else "validation" if key in self.validation else None


def save_seen(seen: Seen | None, model: Path) -> None:
    if seen:
        write_atomically(model / _FILE, json.dumps({role: sorted(keys) for role, keys in vars(seen).items()}))


def seen_by_model(model: Path) -> Seen | None:
    """Returns None for a model with no record, such as one from the hub."""
    if not (model / _FILE).is_file():
        return None
    try:
        saved = json.loads((model / _FILE).read_text())
        return Seen(frozenset(saved["training"]), frozenset(saved["validation"]))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{model / _FILE} is damaged: {error!r}") from error


def seen_by_run(run: RunFolder) -> Seen | None:
    """Returns the run's record. A run of format 1 has none, so its sources are read again."""
    if seen := seen_by_model(run.start):
        return seen
    try:
        data, held_out = (settings := saved_settings(run)).data, settings.validation.held_out
        return Seen().adding(*split_questions(data.train, data.eval, held_out, data.test, keep_tested=True))
    except InputError as error:
        log.warning("The run's training questions cannot be read: %s", error)
        return None
