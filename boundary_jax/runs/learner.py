"""The learner is the part of a run that lives on devices, and so on every host: the trainer and its checkpoints."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from boundary_jax.engines.engine import WeightReceiver
from boundary_jax.engines.snapshots import Snapshots
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.rewards.method import State
from boundary_jax.runs import assembly
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.hosts import Hosts
from boundary_jax.runs.settings import Settings
from boundary_jax.training.checkpoints import Checkpoints, saved_steps
from boundary_jax.training.optimizer import adam_state
from boundary_jax.training.packing import Example


class Learner:
    def __init__(self, hosts: Hosts, run: RunFolder, settings: Settings, receiver: WeightReceiver) -> None:
        self.hosts, self._run, self._receiver, self._saved = hosts, run, receiver, 0
        with hosts.together("open", replace(settings)):  # The copy holds no instance of a user's method.
            assembly.keep_compiled_programs()
            self._schedule, self._trainer = assembly.make_schedule(settings), assembly.make_trainer(settings, run.start)
            self._checkpoints = Checkpoints(run.checkpoints, settings.checkpoint.keep)

    def restore(self) -> tuple[int, State]:
        """Returns the step of the latest checkpoint, and the method's state there."""
        with self.hosts.together("restore"):
            self._saved, self._trainer.state, state = self._checkpoints.restore_latest(self._trainer.state)
            return self._saved, state

    def step(self, minibatches: Sequence[Sequence[Example]]) -> dict[str, float]:
        with self.hosts.together("step", minibatches):
            rate = float(self._schedule(int(adam_state(self._trainer.state.optimizer).count)))
            return self._trainer.step(minibatches) | {"learning_rate": float(f"{rate:.7g}")}

    def publish(self, version: int) -> None:
        with self.hosts.together("publish", version):
            self._receiver.load(self._trainer.weights, version)

    def save(self, step: int, state: State, best: int) -> None:
        with self.hosts.together("save", step, state, best):
            if step > self._saved:
                self._saved = step
                self._checkpoints.save(step, self._trainer.state, state, best)
                self._note_checkpoint()

    def close(self) -> None:
        if self.hosts.in_sync:
            with self.hosts.together("close"):
                try:
                    self._checkpoints.close()
                finally:
                    self._note_checkpoint()

    def _note_checkpoint(self) -> None:
        """Records the latest step saved, which tells a checkpoint that was lost from one that was never written."""
        if jax.process_index() == 0:
            self._run.note_checkpoint(max(saved_steps(self._run.checkpoints), default=0))


def follow(run: RunFolder) -> None:
    """Runs on every process but the first. It repeats that one's calls, and gives its shards to each snapshot."""
    hosts = Hosts()
    for name, args in hosts.calls():
        if name == "open":
            (settings,) = args
            snapshots = Snapshots(assembly.make_spec(settings.model, run.start), Tokenizer(run.start), run.start, None)
            learner = Learner(hosts, run, settings, snapshots)
        else:
            getattr(learner, name)(*args)
