"""What would otherwise stop a run hours in, or let it talk to somebody else's server."""

import importlib.metadata
import shutil
import socket
from collections.abc import Iterable
from pathlib import Path

from boundary_jax.errors import InputError
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.settings import Settings

_CHECKPOINT_BYTES = 12  # For a trained parameter: float32, and Adam's two moments.


def check_ports(ports: Iterable[int]) -> None:
    for port in ports:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot use port {port}: {error}; choose others with --port") from error


def check_faiss() -> None:
    if all(any(importlib.metadata.distributions(name=name)) for name in ("faiss-cpu", "faiss-gpu")):
        raise InputError("faiss-cpu and faiss-gpu overwrite each other's files; uninstall both, then install one")


def check_run_folder(run: RunFolder, settings: Settings, model: Path, trained: int) -> None:
    """It holds a copy of the model, the latest checkpoints, the best, and one that is being written."""
    checkpoints = min(settings.checkpoint.keep + 2, settings.steps)
    needed = _size(model.glob("*.safetensors")) + checkpoints * trained * _CHECKPOINT_BYTES
    held = _size([*run.start.glob("*"), *run.checkpoints.rglob("*")])
    _check_room(run.path, needed - held, "the model and its checkpoints", "use another --workdir")


def check_weights_folder(folder: Path, parameters: int, dtype: str) -> None:
    advice = "enlarge it (Docker has --shm-size), or pass --config.rollout.weights_folder=DIR"
    _check_room(folder, 2 * parameters * (4 if dtype == "float32" else 2), "two copies of the weights", advice)


def _check_room(folder: Path, needed: int, what: str, advice: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{what} need {needed / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} GB free; {advice}")


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
