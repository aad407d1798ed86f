"""What node.sh does once the environments exist: prepare, start the retriever and the servers, train, clean up."""

import argparse
import json
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import filelock
from absl import flags

from boundary_jax.engines.layouts import MEMORY_SHARES, SERVER_GPUS
from boundary_jax.errors import InputError
from boundary_jax.urls import hide_keys_in

import preflight
from commands import LOOPBACK, Commands
from gpus import ServerMemory
from processes import Command, Interrupted, Process, Supervisor, is_ready, listens


def main(work: Callable[[argparse.Namespace, list[str]], int]) -> int:
    logging.basicConfig(format="node.sh: %(message)s")
    options, arguments = _parse()
    logging.getLogger("processes").setLevel(logging.WARNING if options.check else logging.INFO)
    # A server takes new weights only from a client with its key.
    os.environ["SGLANG_API_KEY"] = os.environ.get("SGLANG_API_KEY", "").strip() or secrets.token_hex(24)
    try:
        return work(options, arguments)
    except (flags.Error, InputError, OSError) as error:
        logging.error("error: %s", hide_keys_in(str(error)))
        return 2 if isinstance(error, flags.Error) else 1
    except Interrupted as interrupted:
        logging.error("Stopped by %s. The same command resumes.", signal.Signals(interrupted.args[0]).name)
        return 128 + interrupted.args[0]


def _parse() -> tuple[argparse.Namespace, list[str]]:
    """The flags that node.sh explains, and the rest, which are the config's."""
    parser = argparse.ArgumentParser("node.sh", "%(prog)s --help", add_help=False, allow_abbrev=False)
    for switch in ("--dry-run", "--setup", "--nopreflight", "--eval", "--check"):
        parser.add_argument(switch, action="store_true")
    for name in ("--device", "--engine", "--venv", "--sglang_venv"):
        parser.add_argument(name, required=True)
    parser.add_argument("--workdir", required="--check" not in sys.argv)
    numbers = {"--server_tp": SERVER_GPUS, "--restarts": 3, "--port": 30000, "--wait": 1800, "--grace": 600}
    for name, default in (numbers | {"--node": 0}).items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--layout", choices=MEMORY_SHARES, default="shared")
    parser.add_argument("--trainer_share", type=float)
    parser.add_argument("--server_share", type=float)
    for name in ("--server_flag", "--eval_flag"):
        parser.add_argument(name, action="append", default=[])
    parser.add_argument("--hosts", type=lambda hosts: hosts.split(","), default=[LOOPBACK])
    options, arguments = parser.parse_known_args()
    if not all(share is None or 0 < share < 1 for share in (options.trainer_share, options.server_share)):
        parser.error("--trainer_share and --server_share must lie between 0 and 1")
    if min(options.server_tp, options.port, options.wait) < 1 or options.restarts < 0:
        parser.error("--server_tp, --port and --wait must be above 0, and --restarts at least 0")
    if not 0 <= options.node < len(options.hosts):
        parser.error(f"--node must count the {len(options.hosts)} --hosts, from 0")
    if len(options.hosts) > 1 and (options.eval or options.check):
        parser.error("--eval and --check run on one node")
    if len(options.hosts) > 1 and not (options.dry_run or os.environ.get("SGLANG_API_KEY", "").strip()):
        parser.error("with several nodes the servers leave loopback, so set SGLANG_API_KEY, the same on all")
    return options, arguments


def _show(commands: Commands, setup: bool) -> None:
    print(commands.prepare(Path("prepared.json")))
    if not setup:
        model, share = commands.settings["model.name"], commands.layout.server_share
        servers = [commands.server(number, model, share) for number in range(len(commands.server_ports))]
        print(*filter(None, [commands.retriever(), *servers, commands.trainer()]), sep="\n")


def launch(options: argparse.Namespace, arguments: list[str]) -> int:
    commands = Commands(options, arguments)
    if options.dry_run:
        _show(commands, options.setup)
        return 0
    with Node(commands, options) as node:
        if (status := node.prepare()) or options.setup:
            return status
        node.start_services()
        return node.supervisor.run(Process("the trainer", commands.trainer), options.grace)


class Node(ExitStack):
    """A context that holds a launch's processes and folders. The folders go only after the processes that use them."""

    def __init__(self, commands: Commands, options: argparse.Namespace) -> None:
        super().__init__()
        self._commands, self._options, self._folders = commands, options, self.enter_context(ExitStack())
        scratch = self._folders.enter_context(tempfile.TemporaryDirectory(prefix="launch-", ignore_cleanup_errors=True))
        self._prepared = Path(scratch) / "prepared.json"
        self.supervisor = self.enter_context(Supervisor({"TMPDIR": scratch}))

    def prepare(self) -> int:
        preflight.check_faiss()
        return self.supervisor.run(Process("prepare", partial(self._commands.prepare, self._prepared)))

    def start_services(self) -> None:
        commands, options, prepared = self._commands, self._options, json.loads(self._prepared.read_text())
        _claim(commands, options.node, self._folders)
        if not (options.nopreflight or options.eval):
            if options.node == 0:
                model = Path(prepared["model"])
                preflight.check_run_folder(commands.run, commands.settings, model, prepared["trained"])
            if commands.weights:
                preflight.check_weights_folder(commands.weights.parent, prepared["parameters"], commands.dtype)
        _start_services(self.supervisor, commands, options, prepared["model"])


def _claim(commands: Commands, node: int, folders: ExitStack) -> None:
    """The run's folder, the ports, and a folder for the weights."""
    commands.logs.mkdir(parents=True, exist_ok=True)
    try:
        folders.enter_context(filelock.FileLock(commands.logs / f"node-{node}.lock", blocking=False))
    except filelock.Timeout as error:
        raise InputError(f"another launch is running in {commands.run.path}") from error
    preflight.check_ports([commands.retriever_port, commands.coordinator_port, *commands.server_ports])
    if commands.weights and node and commands.settings.rollout.weights_folder:
        commands.weights.parent.mkdir(parents=True, exist_ok=True)  # It may be node 0's too, so that one cleans it.
    elif commands.weights:
        shutil.rmtree(commands.weights, ignore_errors=True)
        commands.weights.mkdir(0o700, parents=True)
        folders.callback(shutil.rmtree, commands.weights, ignore_errors=True)


def _start_services(supervisor: Supervisor, commands: Commands, options: argparse.Namespace, model: str) -> None:
    # First, so that the servers are sized round its index.
    if retriever := commands.retriever():
        supervisor.start(Process("the retriever", lambda: retriever, commands.logs / "retriever.log"))
        supervisor.wait_until(partial(listens, LOOPBACK, commands.retriever_port), "the retriever", options.wait)
    for number in range(len(commands.server_ports)):
        log = commands.logs / f"server-{options.node}-{number}.log"
        supervisor.start(Process(f"server {number}", _server(commands, number, model), log, options.restarts))
    for host, port in commands.servers if options.node == 0 else [(LOOPBACK, port) for port in commands.server_ports]:
        supervisor.wait_until(partial(is_ready, host, port), f"the server at {host}:{port}", options.wait)
    if options.node:  # JAX would give up on node 0 after five minutes, and that has the retriever to start too.
        first = partial(listens, options.hosts[0], commands.coordinator_port)
        supervisor.wait_until(first, f"the trainer on {options.hosts[0]}", 2 * options.wait)


def _server(commands: Commands, number: int, model: str) -> Callable[[], Command]:
    gpus = commands.layout.servers[number]
    memory = ServerMemory(gpus, commands.layout.server_share) if gpus else None
    return lambda: commands.server(number, model, memory.fraction() if memory else 0)


if __name__ == "__main__":
    sys.exit(main(launch))
