"""The files of a run. docs/runs.md gives their format."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from boundary_jax.config import QUESTION_FIELDS, RETRIEVER_FIELDS, leaves, restore_config
from boundary_jax.data.jsonl import write_atomically, write_records
from boundary_jax.errors import InputError

FORMAT_VERSION = 2

# Fields, or sections, that say how long and where a run goes on, and leave the experiment as it is.
_FREE_TO_CHANGE = (
    "steps", "token_budget", "wandb.", "mesh.", "checkpoint.", "eval.", "model.remat", "rollout.concurrency",
    "rollout.urls", "rollout.weights_folder", "rollout.server_wait", "rollout.max_logprob_gap",
    "rollout.engine", "batching.row_tokens", "batching.rows_per_device", "batching.head_chunk", "model.fused_attention",
)  # fmt: skip
# Files may move, so their content is compared and not their path.
_INPUT_FIELDS = (*QUESTION_FIELDS, *RETRIEVER_FIELDS)


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.start = self.path / "start"  # The model before RL, as a Hugging Face folder.
        self.checkpoints = self.path / "checkpoints"
        self.world = self.path / "world"  # The questions and corpus of a generated world.
        self.frozen = self.path / "frozen.sqlite"
        self.report = self.path / "report.html"
        self._config = self.path / "config.json"
        self._inputs = self.path / "inputs.json"
        self._metrics = self.path / "metrics.jsonl"
        self._rollouts = self.path / "rollouts"

    def exists(self) -> bool:
        return self._config.is_file()

    def has_begun(self) -> bool:
        """False until step 0 is logged. Till then a corrected command may start the run over."""
        return self.exists() and (bool(self.metrics()) or any(self.checkpoints.glob("[0-9]*")))

    def config(self) -> ConfigDict:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no config.json")
        try:
            saved = json.loads(self._config.read_text(encoding="utf-8"))
        except ValueError as error:
            raise InputError(f"{self._config} is damaged: {error}") from error
        version = saved.pop("format_version", None)
        if version is None:
            raise InputError(f"{self.path} is not a run folder: its config.json has no format_version")
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format {version}, from a newer boundary_jax; upgrade to open it")
        return restore_config(saved)

    def model(self) -> Path:
        if not self.start.is_dir():
            raise InputError(f"{self.path} has no weights yet")
        return self.start

    @contextmanager
    def claim(self, config: ConfigDict, inputs: Mapping[str, list[str]]) -> Iterator[None]:
        """Holds the folder for training, as a new run or as more of the same experiment on the same `inputs`."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(f"another process is training in {self.path}") from error
        own = (self.start, self.checkpoints, self.world, self.frozen, self._metrics, self._rollouts)
        try:
            if self.has_begun():
                self._check_same_experiment(config, inputs)
            elif self.exists():
                self.config()  # Raises if the folder is something else.
                shutil.rmtree(self.start, ignore_errors=True)
                shutil.rmtree(self.world, ignore_errors=True)
                self.frozen.unlink(missing_ok=True)
            elif taken := [path for path in own if path.exists()]:
                raise InputError(f"{self.path} is not a run folder, yet holds {taken[0].name}; use another")
            write_atomically(self._inputs, json.dumps(inputs, indent=2))
            saved = {"format_version": FORMAT_VERSION, **config.to_dict()}
            write_atomically(self._config, json.dumps(saved, indent=2))
            yield
        finally:
            lock.release()

    def _check_same_experiment(self, config: ConfigDict, inputs: Mapping[str, list[str]]) -> None:
        old, new = dict(leaves(self.config())), dict(leaves(config))
        changes = [
            f"{path} was {old.get(path)!r:.60} and is now {new.get(path)!r:.60}"
            for path in old | new
            if old.get(path) != new.get(path) and not path.startswith(_FREE_TO_CHANGE + _INPUT_FIELDS)
        ]
        old_inputs = json.loads(self._inputs.read_text())
        changes += [f"the content of {field} differs" for field in inputs if inputs[field] != old_inputs.get(field)]
        if changes:
            raise InputError(f"{self.path} holds another experiment ({'; '.join(changes)}); use a new --workdir")

    def metrics(self) -> list[dict[str, Any]]:
        """The complete rows. A process that was killed may have left part of one more."""
        try:
            return [json.loads(line) for line in self._metric_lines()]
        except ValueError as error:
            raise InputError(f"{self._metrics} is damaged: {error}") from error

    def _metric_lines(self) -> list[str]:
        return self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []

    def last_step(self) -> int:
        rows = self.metrics()
        return rows[-1]["step"] if rows else 0

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def amend_metrics(self, more: dict[str, Any]) -> None:
        """Adds to the last row, whose entries keep their places and values."""
        *earlier, line = self._metric_lines() or ["{}"]
        last = json.loads(line)
        write_atomically(self._metrics, "\n".join([*earlier, json.dumps(last | more | last), ""]))

    def rollouts(self, kind: str, step: int) -> Path:
        return self._rollouts / f"{kind}-{step:06}.jsonl"

    def save_rollouts(self, kind: str, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        write_records(self.rollouts(kind, step), records)

    def rollout_steps(self, kind: str) -> list[int]:
        numbers = (path.stem.removeprefix(f"{kind}-") for path in self._rollouts.glob(f"{kind}-*.jsonl"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def thin_rollouts(self, kind: str, keep: int) -> None:
        """Past `keep` steps, only every second one keeps its rollouts, then every fourth. The latest always does."""
        *earlier, latest = self.rollout_steps(kind)
        stride = 1 << max(0, (latest - 1) // keep).bit_length()
        for step in earlier:
            if step % stride:
                self.rollouts(kind, step).unlink()

    def rewind(self, step: int) -> None:
        """Drops what was logged after the checkpoint at `step`, since those steps will run again."""
        write_records(self._metrics, (row for row in self.metrics() if row["step"] <= step))
        for kind in ("train", "eval", "test"):
            for later in filter(step.__lt__, self.rollout_steps(kind)):
                self.rollouts(kind, later).unlink()
