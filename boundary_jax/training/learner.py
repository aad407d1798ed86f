"""The part of a run that lives on devices, and so on every host. Process 0 tells the others what it does with it."""

import functools
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from boundary_jax.runs import assembly
from boundary_jax.errors import ServiceError
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.weights import Weights
from boundary_jax.rewards.stage import State
from boundary_jax.engines.snapshots import Snapshots
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.runs.folder import RunFolder
from boundary_jax.training.checkpoints import Checkpoints, saved_steps
from boundary_jax.training.packing import Example

P = ParamSpec("P")
R = TypeVar("R")


def join(coordinator: str, processes: int, process: int) -> None:
    """Before any other use of JAX."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(coordinator, processes, process, cluster_detection_method="deactivate")


def _broadcast(message: Any = None) -> Any:
    """Process 0's message. It is pickled by this program and read by the same, never from a file."""
    if jax.process_count() == 1:
        return message
    data = np.frombuffer(pickle.dumps(message), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    padded = np.zeros(1 << size.bit_length(), np.uint8)  # Each size is compiled once.
    padded[: len(data)] = data
    return pickle.loads(multihost_utils.broadcast_one_to_all(padded)[:size].tobytes())


def _on_every_host(method: "Callable[Concatenate[Learner, P], R]") -> "Callable[Concatenate[Learner, P], R]":
    @functools.wraps(method)
    def mirrored(learner: "Learner", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if jax.process_index() == 0:
            _broadcast((method.__name__, args, kwargs))
        learner.in_step = False
        result = method(learner, *args, **kwargs)
        learner.in_step = True
        return result

    return mirrored


class Learner:
    """As a context manager on process 0, it closes on every host, and tells the others of a failure."""

    def __init__(self, run: RunFolder) -> None:
        self.load: Callable[[Weights, int], object]  # Gives the rollout engine its weights.
        self.in_step = True  # False after a failure that may have left the other hosts inside a collective.
        self._run, self._resources, self._closed, self._saved = run, ExitStack(), False, 0

    def follow(self) -> None:
        """What every process but the first does: whatever that one says, until it is done."""
        while not self._closed:
            name, args, kwargs = _broadcast()
            getattr(self, name)(*args, **kwargs)

    @_on_every_host
    def open(self, config: ConfigDict) -> None:
        assembly.keep_compiled_programs()
        start, spec = self._run.start, assembly.make_spec(config, self._run.start)
        self._trainer = assembly.make_trainer(config, spec, start, make_mesh(**config.mesh))
        checkpoints = Checkpoints(self._run.checkpoints, config.checkpoint.keep)
        self._resources.callback(self._note_checkpoint)  # It runs once the last one is written.
        self._checkpoints = self._resources.enter_context(closing(checkpoints))
        if jax.process_index() != 0:
            self.load = Snapshots(spec, Tokenizer(start), start, None).write

    @_on_every_host
    def restore(self) -> tuple[int, State]:
        self._saved, self._trainer.state, state = self._checkpoints.restore_latest(self._trainer.state)
        return self._saved, state

    @_on_every_host
    def step(self, minibatches: Sequence[Sequence[Example]], learning_rate: float) -> dict[str, float]:
        return self._trainer.step(minibatches, learning_rate)

    @_on_every_host
    def publish(self, version: int) -> None:
        self.load(self._trainer.weights, version)

    @_on_every_host
    def save(self, step: int, state: State, best: int) -> None:
        if step > self._saved:
            self._saved = step
            self._checkpoints.save(step, self._trainer.state, state, best)
            self._note_checkpoint()

    def _note_checkpoint(self) -> None:
        """The note tells a checkpoint that was lost from one that was never written."""
        if jax.process_index() == 0:
            self._run.note_checkpoint(max(saved_steps(self._run.checkpoints), default=0))

    @_on_every_host
    def close(self, failure: str | None) -> None:
        self._closed = True
        self._resources.close()
        if failure and jax.process_index() != 0:
            raise ServiceError(f"process 0 stopped: {failure}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        if not self._closed and (self.in_step or jax.process_count() == 1):
            self.close((str(error) or kind.__name__) if kind else None)
