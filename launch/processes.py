"""Child processes, each in a process group of its own, so that all it started can be ended with it and nothing else."""

import contextlib
import ctypes
import http.client
import logging
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from boundary_jax.urls import hide_keys_in

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 15  # For a process that has nothing to save.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl

log = logging.getLogger(__name__)


class Interrupted(Exception):
    """Its argument is the signal's number."""


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)  # Added to this process's own.

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, shlex.join(map(hide_keys_in, self.arguments))])


@dataclass
class Process:
    name: str
    command: Callable[[], Command]  # Asked at every start.
    log: Path | None = None  # Without one it writes where this process does.
    restarts: int = 0
    child: subprocess.Popen | None = None

    def has_ended(self) -> bool:
        """It is not reaped here, so its id cannot pass to a stranger before its group is killed."""
        return not self.child or bool(os.waitid(os.P_PID, self.child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def kill(self) -> int:
        """Returns its status as a shell would, once the whole group is gone and has let go of its GPUs."""
        assert self.child
        child, self.child = self.child, None
        os.killpg(child.pid, signal.SIGKILL)
        status = child.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitid(os.P_PGID, child.pid, os.WEXITED)
        return 128 - status if status < 0 else status

    def last_words(self) -> str:
        if not self.log:
            return ""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 4000))
            lines = file.read().decode(errors="replace").splitlines()[-15:]
        return "\n    ".join([f" {self.log} ends:", *lines])


class Supervisor:
    """A context that ends its processes on the way out. A signal is only noted, so it cannot cut that short."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = os.environ | environment
        self._processes: list[Process] = []
        self._signals: list[int] = []

    def __enter__(self) -> Supervisor:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans pass to this process, which can then wait for them.
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda number, _: self._signals.append(number))
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            if process.child:
                os.killpg(process.child.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and not all(process.has_ended() for process in self._processes):
            time.sleep(_POLL_SECONDS)
        for process in self._running():
            process.kill()

    def start(self, process: Process) -> None:
        command = process.command()
        log.info("Starting %s: %s", process.name, command)
        with process.log.open("ab") if process.log else contextlib.nullcontext() as output:
            process.child = subprocess.Popen(
                command.arguments,
                env=self._environment | command.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),  # In case this one gets SIGKILL.
            )
        self._processes.append(process)

    def wait_until(self, ready: Callable[[], bool], what: str, seconds: float) -> None:
        """Nothing has been trained yet, so any process that ends is an error."""
        deadline = time.monotonic() + seconds
        while not ready():
            self._pause()
            for process in self._running():
                if process.has_ended():
                    raise OSError(f"{process.name} ended with status {process.kill()}.{process.last_words()}")
            if time.monotonic() > deadline:
                raise OSError(f"{what} was not ready after {seconds:g} s; see the logs, or raise --wait")

    def run(self, main: Process, grace: float = 0) -> int:
        """Returns its status. It outlives a server that stays down, since the trainer then saves before it stops.

        On a signal it has `grace` seconds to finish its step and save, with the servers up. A second one ends that.
        """
        self.start(main)
        try:
            while not main.has_ended():
                self._pause()
                for process in self._running():
                    if process is not main and process.has_ended():
                        self._restart(process)
        except Interrupted:
            if grace and main.child:
                log.info("Waiting up to %g s for %s to save. Interrupt again to stop now.", grace, main.name)
                os.kill(main.child.pid, signal.SIGTERM)
                deadline = time.monotonic() + grace
                while not (main.has_ended() or self._signals[1:]) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
            raise
        return main.kill()

    def _restart(self, process: Process) -> None:
        log.warning("%s ended with status %d.%s", process.name, process.kill(), process.last_words())
        if not process.restarts:
            log.warning("%s stays down, so the trainer will stop.", process.name)
            return
        process.restarts -= 1
        self._processes.remove(process)
        try:
            self.start(process)
        except OSError as error:
            log.warning("%s stays down, so the trainer will stop: %s", process.name, error)

    def _running(self) -> list[Process]:
        return [process for process in self._processes if process.child]

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        if self._signals:
            raise Interrupted(self._signals[0])


def listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False


def is_ready(host: str, port: int) -> bool:
    """SGLang answers this without a key."""
    connection = http.client.HTTPConnection(host, port, timeout=2)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", "/ready")
        return connection.getresponse().status == 200
    return False
