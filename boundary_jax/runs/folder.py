"""This module reads and writes the files of a run's folder. docs/runs.md gives their format."""

import itertools
import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, Literal

from ml_collections import ConfigDict

from boundary_jax.config import leaves, restore_config, shareable
from boundary_jax.data.jsonl import sole_writer, write_atomically, write_records
from boundary_jax.errors import InputError
from boundary_jax.rules import Rule
from boundary_jax.runs.progress import best_step, validation_scores
from boundary_jax.runs.user_code import code_files, is_packaged
from boundary_jax.schema import fields_with
from boundary_jax.urls import HIDDEN, is_url

FORMAT_VERSION = 2
BEST: Final = "best"
type Step = int | Literal["best"] | None  # None stands for the latest checkpoint.

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.start = self.path / "start"  # This holds the model before RL, as a Hugging Face folder.
        self.checkpoints = self.path / "checkpoints"
        self.world = self.path / "world"  # This holds the questions and corpus of a generated world.
        self.frozen = self.path / "frozen.sqlite"
        self.report = self.path / "report.html"
        self.code = self.path / "kept_code"  # This holds copies of the user's method and search tool.
        self.identity = self.path / "identity.json"
        self.calibration = self.path / "calibration.json"
        self.parent = self.path / "parent.json"  # Only a fork has this.
        self._config = self.path / "config.json"
        self._latest = self.path / ".latest_checkpoint"
        self._metrics = self.path / "metrics.jsonl"
        self._rollouts = self.path / "rollouts"

    def exists(self) -> bool:
        return self._config.is_file()

    def has_begun(self) -> bool:
        """Returns whether step 0 is logged. Until then a corrected command may start the run over."""
        return self.exists() and (bool(self.metrics()) or any(self.checkpoints.glob("[0-9]*")))

    def config(self) -> ConfigDict:
        """Returns the saved config. Where the file of a user's method or tool is gone, it names the run's copy."""
        config = restore_config({key: value for key, value in self._saved().items() if key != "format_version"})
        for field in fields_with(Rule.CODE):
            section, _, key = field.partition(".")
            file, _, name = (config[section].get(key) or "").rpartition(":")
            copy = self.code / field / Path(file).name
            if file.endswith(".py") and not Path(file).exists() and copy.is_file():
                config[section][key] = f"{copy}:{name}"
        return config

    def _saved(self) -> dict[str, Any]:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no config.json")
        saved = read_json(self._config)
        if "format_version" not in saved:
            raise InputError(f"{self.path} is not a run folder: its config.json has no format_version")
        if (version := saved["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{self.path} has format {version}, from a newer boundary_jax; upgrade to open it")
        if "optimizer" not in saved:  # Evaluations and indexes have a format too.
            raise InputError(f"{self.path} is not a run folder: its config.json is not a run's")
        return saved

    def has_format_1(self) -> bool:
        return self._saved()["format_version"] == 1

    def recorded(self) -> dict[str, Any]:
        """Returns the run's `fingerprint`, and the `overlap` between its sets of questions."""
        return read_json(self.identity)

    def shapes_rollouts(self) -> bool:
        """Returns whether the run's method has tools or a player."""
        return self.identity.exists() and self.recorded().get("shapes_rollouts", False)

    def model(self) -> Path:
        if not self.start.is_dir():
            raise InputError(f"{self.path} has no weights yet")
        return self.start

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for training. A run that has not begun is cleared, so that it can start over."""
        own = [self.start, self.checkpoints, self.world, self.frozen, self._metrics, self._rollouts]
        with sole_writer(self.path / ".lock", f"another process is training in {self.path}"):
            if not self.exists():
                if taken := [path for path in (*own, self.code, self.identity, self.report) if path.exists()]:
                    raise InputError(f"{self.path} is not a run folder, yet holds {taken[0].name}; use another")
            elif self._saved() and not self.has_begun():
                shutil.rmtree(self.start, ignore_errors=True)
                shutil.rmtree(self.world, ignore_errors=True)
                self.frozen.unlink(missing_ok=True)
            yield

    def describe(self, config: ConfigDict, record: Mapping[str, Any]) -> None:
        """Saves the config without API keys, the record that `recorded` returns, and copies of the user's code."""
        saved = json.dumps({"format_version": FORMAT_VERSION, **shareable(config).to_dict()}, indent=2)
        if not self.exists():  # config.json marks the other files as a run's. In an older run it must come last.
            write_atomically(self._config, saved)
        for field in filter(config.__getitem__, fields_with(Rule.CODE)):
            for name, file in code_files(config[field]).items():
                if not is_packaged(file):
                    write_atomically(self.code / field / name, _without_queries(file.read_bytes(), config))
        write_atomically(self.identity, json.dumps(record, indent=2))
        write_atomically(self._config, saved)

    def latest_checkpoint(self) -> int:
        """Returns the last step that is known to have been saved, whether or not its checkpoint is still there."""
        return int(self._latest.read_text()) if self._latest.exists() else 0

    def note_checkpoint(self, step: int) -> None:
        write_atomically(self._latest, str(step))

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the complete rows of metrics. A process that was killed may have left part of one more."""
        try:
            return [json.loads(line) for line in self._metric_lines()]
        except ValueError as error:
            raise InputError(f"{self._metrics} is damaged: {error}") from error

    def _metric_lines(self) -> list[str]:
        return self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []

    def last_step(self) -> int:
        rows = self.metrics()
        return rows[-1]["step"] if rows else 0

    def best_step(self) -> int:
        """Returns the first step with the highest validation score."""
        return best_step(validation_scores(self.metrics()))

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def amend_metrics(self, more: dict[str, Any]) -> None:
        """Adds to the last row, whose entries keep their order and values."""
        *earlier, line = self._metric_lines() or ["{}"]
        last = json.loads(line)
        write_atomically(self._metrics, "\n".join([*earlier, json.dumps(last | more | last), ""]))

    def rollouts(self, kind: str, step: int) -> Path:
        return self._rollouts / f"{kind}-{step:06}.jsonl"

    def rollout_steps(self, kind: str) -> list[int]:
        numbers = (path.stem.removeprefix(f"{kind}-") for path in self._rollouts.glob(f"{kind}-*.jsonl"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def save_rollouts(self, kind: str, step: int, records: Iterable[Mapping[str, Any]], keep: int = 0) -> None:
        """Saves a step's rollouts. Past `keep` steps, earlier ones are thinned to every second, then every fourth."""
        write_records(self.rollouts(kind, step), records)
        *earlier, latest = self.rollout_steps(kind)
        stride = 1 << max(0, (latest - 1) // keep).bit_length() if keep else 1
        for step in earlier:
            if step % stride:
                self.rollouts(kind, step).unlink()

    def rewind(self, step: int) -> None:
        """Moves aside what was logged after the checkpoint at `step`, since those steps will run again."""
        rows = self.metrics()
        later = [self.rollouts(k, n) for k in ("train", "eval", "test") for n in self.rollout_steps(k) if n > step]
        if self.last_step() > step:
            folders = (self.path / "rewound" / str(number) for number in itertools.count(1))
            aside = next(folder for folder in folders if not folder.exists())
            log.warning("No checkpoint follows step %d. What was logged after it is now in %s.", step, aside)
            write_records(aside / self._metrics.name, (row for row in rows if row["step"] > step))
            for path in later:
                path.rename(aside / path.name)
        for path in later:
            path.unlink(missing_ok=True)
        write_records(self._metrics, (row for row in rows if row["step"] <= step))


def run_with_weights(path: str | Path) -> RunFolder | None:
    """Returns the run at `path`, or None if that is no run's folder. A model's folder has a config.json too."""
    return run if (run := RunFolder(path)).start.is_dir() else None


def _without_queries(source: bytes, config: ConfigDict) -> bytes:
    """Hides URL queries in source code, since a method's file is often the config's too, and may hold an API key."""
    for _, value in leaves(config):
        if is_url(value) and (query := value.partition("?")[2]):
            source = source.replace(f"?{query}".encode(), f"?{HIDDEN}".encode())
    return source


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged, or another program's")
    return content
