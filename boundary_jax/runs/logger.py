"""The logger writes a run's metrics, rollouts, TensorBoard events, Weights & Biases log and progress bar."""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tensorboardX import SummaryWriter
from tqdm import tqdm

from boundary_jax.config import shareable
from boundary_jax.evaluation.metrics import answer_metrics, batch_metrics
from boundary_jax.evaluation.records import rollout_records
from boundary_jax.rewards.method import Signal
from boundary_jax.rollout.collector import Batch
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.settings import Settings
from boundary_jax.trajectory import Group

# Every row has these. They are null where there is no finite value, as at step 0.
_ALWAYS = ("loss", "grad_norm", "reward", "tool_calls", "idk_rate")
_IN_BAR: Sequence[str] = ("reward", "tool_calls", "idk_rate")


class Logger:
    """The logger gathers one step's row of metrics, which `end_step` writes."""

    def __init__(self, run: RunFolder, settings: Settings, done: int) -> None:
        self._run, self._first, self._keep_rollouts = run, done, settings.checkpoint.keep_rollouts
        self._events = SummaryWriter(str(run.path / "tensorboard"), purge_step=done + 1)
        self._wandb = _start_wandb(run, settings) if settings.wandb.project else None
        self._bar = tqdm(total=settings.steps, initial=done, desc="train", unit="step")
        self._row: dict[str, float] = {}

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._row[f"seconds/{phase}"] = round(time.perf_counter() - start, 3)

    def add(self, metrics: Mapping[str, float]) -> None:
        self._row |= metrics

    def add_batch(self, step: int, batch: Batch) -> None:
        self._run.save_rollouts("train", step, rollout_records(batch.groups, batch.signals), self._keep_rollouts)
        self.add(batch_metrics(batch.groups, batch.signals))
        self.add({"tokens/sampled": batch.sampled_tokens, "search_retries": batch.search_retries})

    def end_step(self, step: int, stage: int, expected_steps: int) -> None:
        row = self._take_row(step, {"stage": stage})
        self._run.append_metrics(row)
        self._bar.set_postfix({name: row[name] for name in _IN_BAR}, refresh=False)
        self._bar.total = expected_steps
        self._bar.update()

    def add_validation(
        self, step: int, stage: int, groups: Sequence[Group], signals: Sequence[Signal]
    ) -> dict[str, float]:
        """Adds a validation to the last row, or makes it the row of step 0. It returns its metrics."""
        self._run.save_rollouts("eval", step, rollout_records(groups, signals), self._keep_rollouts)
        metrics = answer_metrics(groups, signals)
        self.add({f"eval/{name}": value for name, value in metrics.items()})
        self._run.amend_metrics(self._take_row(step, {} if step else {"stage": stage}))
        if step == self._first:
            self._bar.unpause()  # The time left should come from training steps alone.
        return metrics

    def _take_row(self, step: int, more: dict[str, float]) -> dict[str, float | None]:
        gathered, self._row = self._row | more, {}
        finite = {name: value for name, value in gathered.items() if math.isfinite(value)}
        for name, value in finite.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()
        if self._wandb:
            self._wandb.log({"step": step, **finite})
        return {"step": step, **dict.fromkeys([*_ALWAYS, *gathered]), **finite}

    def close(self) -> None:
        self._bar.close()
        self._events.close()
        if self._wandb:
            self._wandb.finish()


def _start_wandb(run: RunFolder, settings: Settings) -> Any:
    import wandb

    identity = hashlib.sha256(f"{run.path} {run.start.stat().st_mtime_ns}".encode()).hexdigest()[:16]
    where: dict[str, Any] = {"project": settings.wandb.project, "name": run.path.name, "dir": run.path}
    options = wandb.Settings(x_disable_meta=True)  # It would record the command line, where a URL may hold a key.
    logger = wandb.init(
        **where, id=identity, resume="allow", config=shareable(settings.config).to_dict(), settings=options
    )
    logger.define_metric("*", step_metric="step")  # Its own counter cannot go back, as a resumed run may.
    return logger
