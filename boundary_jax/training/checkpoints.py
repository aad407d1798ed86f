"""Orbax checkpoints hold the trainer's state and the method's."""

import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, CustomSteps, LatestN

from boundary_jax.errors import InputError
from boundary_jax.model.weights import Weights
from boundary_jax.rewards.method import State
from boundary_jax.training.optimizer import adam_state
from boundary_jax.training.update import TrainState

log = logging.getLogger(__name__)


def saved_steps(folder: Path) -> list[int]:
    """Returns the steps of the complete checkpoints."""
    return sorted(ocp.utils.checkpoint_steps(folder)) if folder.is_dir() else []


@jax.jit
def _checksum(arrays: Any) -> jax.Array:
    """Sums the arrays' bits, with the same result on any mesh. Orbax would read a changed byte without complaint."""
    return jnp.stack([jax.lax.bitcast_convert_type(array, jnp.uint32).sum() for array in jax.tree.leaves(arrays)]).sum()


class Checkpoints:
    """With `keep` unset the folder is only read, so a run that is still training can be opened."""

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        self._folder, self._policy = folder, AnyPreservationPolicy([LatestN(keep)])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy, create=bool(keep), cleanup_tmp_directories=bool(keep)
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, train_state: TrainState, method_state: State, best: int) -> None:
        """Returns once the arrays are copied. They are written while training goes on, and then old ones removed."""
        self._finish_writing()
        self._policy.policies = [self._policy.policies[0], CustomSteps([best])]
        trees = _trees(train_state)
        items = ocp.args.Composite(
            **{name: ocp.args.StandardSave(tree) for name, tree in trees.items()},
            method=ocp.args.JsonSave(dict(method_state)),
            checksums=ocp.args.JsonSave({name: int(_checksum(tree)) for name, tree in trees.items()}),
        )
        self._manager.save(step, args=items, force=True)

    def restore_latest(self, like: TrainState) -> tuple[int, TrainState, State]:
        """Restores the latest checkpoint with the shardings of `like`, whatever mesh saved it, and frees `like`.

        A checkpoint counts as damaged, and is set aside, only if an earlier one can be read.
        """
        trees, failures = jax.tree.map(ocp.utils.to_shape_dtype_struct, _trees(like)), {}
        for array in jax.tree.leaves(like):
            array.delete()
        for step in reversed(saved_steps(self._folder)):
            try:
                restored = self._read(step, trees, method=ocp.args.JsonRestore())
            except InputError as error:
                failures[step] = str(error)
                continue
            for damaged, failure in failures.items():
                log.warning("%s. It is now damaged-%d, and the run goes on from step %d.", failure, damaged, step)
                if jax.process_index() == 0:
                    self._set_aside(damaged)
            self._manager.reload()
            return step, _train_state(restored, like), restored["method"]
        raise InputError(f"{failures[max(failures)]}. No earlier one can be read either")

    def restore_weights(self, step: int, like: dict[str, Any]) -> Weights:
        return self._read(step, {"weights": like})["weights"]

    def restore_method_state(self, step: int) -> State:
        return self._read(step, {}, method=ocp.args.JsonRestore())["method"]

    def _read(self, step: int, trees: dict[str, Any], **more: Any) -> Any:
        arrays = {name: ocp.args.StandardRestore(tree) for name, tree in trees.items()}
        items = ocp.args.Composite(**arrays, **more, checksums=ocp.args.JsonRestore())
        try:
            restored = self._manager.restore(step, args=items)
            if changed := [name for name in trees if int(_checksum(restored[name])) != restored["checksums"][name]]:
                raise ValueError(f"the checksum of its {changed[0]} differs")
        except Exception as error:  # Orbax raises many kinds, and TensorStore's are plain.
            raise InputError(f"the checkpoint {self._folder / str(step)} cannot be read: {error!s:.200}") from error
        return restored

    def _set_aside(self, step: int) -> None:
        aside = self._folder / f"damaged-{step}"
        while aside.exists():
            aside = aside.with_name(f"{aside.name}+")
        (self._folder / str(step)).rename(aside)

    def _finish_writing(self) -> None:
        try:
            self._manager.wait_until_finished()
        except Exception as error:
            cause = "the disk is full" if "No space left" in str(error) else f"{error!s:.300}"
            raise OSError(f"cannot write a checkpoint in {self._folder}: {cause}. Earlier ones are kept") from error

    def close(self) -> None:
        self._finish_writing()
        self._manager.close()


def _trees(state: TrainState) -> dict[str, Any]:
    """Adam's state is saved under names of our own, so that a change to optax's nesting loses no checkpoint."""
    adam = adam_state(state.optimizer)
    moments = {"first_moment": adam.mu, "second_moment": adam.nu, "updates": adam.count}
    return {"weights": state.trainable, "optimizer": moments}


def _train_state(trees: Any, like: TrainState) -> TrainState:
    saved = trees["optimizer"]
    state = optax.tree.set(like.optimizer, mu=saved["first_moment"], nu=saved["second_moment"], count=saved["updates"])
    # Adam and the schedule both count updates, and one buffer cannot be donated twice.
    return TrainState(trees["weights"], jax.tree.map(lambda array: array if array.ndim else array + 0, state))
