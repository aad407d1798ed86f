"""On several hosts, process 0 runs the program, and tells the others of each call that needs all the devices."""

import itertools
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from boundary_jax.errors import ServiceError
from boundary_jax.runs.interrupts import uninterrupted

_STOP = "stop"
_PATIENCE_MS = 7 * 24 * 3600 * 1000  # The heartbeat, and not this, finds a host that has died.
_barriers = itertools.count()


def join(coordinator: str, processes: int, process: int) -> None:
    """Joins a multi-host run. It must be called before any other use of JAX."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(coordinator, processes, process, cluster_detection_method="deactivate")


class Hosts(AbstractContextManager):
    """It keeps the hosts in lockstep. On exit, process 0 tells the others to stop, and of any failure."""

    in_sync = True  # It is false after a failure that may have left the other hosts inside a collective.

    @contextmanager
    def together(self, name: str, *args: Any) -> Iterator[None]:
        """Runs the block on every host. The others learn its name and arguments from `calls`."""
        with uninterrupted() if jax.process_count() > 1 else nullcontext():
            if jax.process_index() == 0:
                _broadcast((name, args))
            self.in_sync = jax.process_count() == 1
            yield
            self.in_sync = True

    def calls(self) -> Iterator[tuple[str, tuple]]:
        """Yields, on any other process, each call that process 0 makes under `together`."""
        while (call := _broadcast())[0] != _STOP:
            yield call
        if failure := call[1]:
            raise ServiceError(f"process 0 stopped: {failure}")

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        if self.in_sync:
            _broadcast((_STOP, kind and (str(error) or kind.__name__)))


def _broadcast(message: Any = None) -> Any:
    """Returns process 0's message. It is pickled by this program and read by the same, never from a file."""
    if jax.process_count() == 1:
        return message
    # The others wait out each rollout here, on the host. A collective would spin on the GPUs that the servers use.
    ocp.multihost.get_barrier_sync_fn()(key=f"boundary_jax/{next(_barriers)}", timeout_ms=_PATIENCE_MS)
    data = np.frombuffer(pickle.dumps(message), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    padded = np.zeros(1 << size.bit_length(), np.uint8)  # Each size is compiled once.
    padded[: len(data)] = data
    return pickle.loads(multihost_utils.broadcast_one_to_all(padded)[:size].tobytes())
