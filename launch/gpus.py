"""Which GPUs the trainer and each server get, and how much of their memory."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.engines.layouts import MEMORY_SHARES
from boundary_jax.errors import InputError

_ASSUMED_GPUS = 8  # By a dry run on a machine that has none.


@dataclass(frozen=True)
class Layout:
    trainer: Sequence[str]
    servers: Sequence[Sequence[str]]
    trainer_share: float
    server_share: float


def visible_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return visible.replace(",", " ").split()
    return _query("index") if shutil.which("nvidia-smi") else [str(gpu) for gpu in range(_ASSUMED_GPUS)]


def lay_out(gpus: Sequence[str], name: str, tp: int, trainer_share: float | None, server_share: float | None) -> Layout:
    half = len(gpus) // 2
    trainer, rest = (gpus, gpus) if name == "shared" else (gpus[:half], gpus[half:])
    if not trainer:
        raise InputError(f"--layout={name} needs more GPUs than the {len(gpus)} that are visible")
    if len(rest) % tp:
        raise InputError(f"--server_tp={tp} does not divide the {len(rest)} GPU(s) that the servers get")
    trainer_share, server_share = trainer_share or MEMORY_SHARES[name][0], server_share or MEMORY_SHARES[name][1]
    if name == "shared" and trainer_share + server_share >= 1:
        raise InputError(f"--trainer_share={trainer_share} and --server_share={server_share} must add up to under 1")
    return Layout(trainer, [rest[first : first + tp] for first in range(0, len(rest), tp)], trainer_share, server_share)


class ServerMemory:
    """A server's share of its GPUs, less what they hold before any server starts: the retriever's index."""

    def __init__(self, gpus: Sequence[str], share: float) -> None:
        self._gpus = gpus
        total, used = min(self._mebibytes("total")), max(self._mebibytes("used"))
        self._budget = share * total - used
        if self._budget <= 0:
            raise InputError(
                f"the index and other programs hold {used} MiB on one of the GPUs {','.join(gpus)}, more than the "
                f"servers' share of {share * total:.0f} MiB; free it, or raise --server_share"
            )

    def fraction(self) -> float:
        """For --mem-fraction-static, a fraction of what is free: far less at a restart, with the trainer running."""
        if self._budget >= (free := min(self._mebibytes("free"))):
            raise OSError(f"one of the GPUs {','.join(self._gpus)} has {free} MiB free, of {self._budget:.0f} needed")
        return round(self._budget / free, 3)

    def _mebibytes(self, kind: str) -> list[int]:
        return [int(size) for size in _query(f"memory.{kind}", f"--id={','.join(self._gpus)}")]


def _query(field: str, *flags: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"nvidia-smi failed: {done.stdout}{done.stderr}")
    return done.stdout.split()
