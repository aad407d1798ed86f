"""This is the entry point. Commands import JAX only when they run, so help and flag errors are instant."""

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
import textwrap
from pathlib import Path

from absl import flags

from boundary_jax.errors import DivergenceError, InputError
from boundary_jax.runs.allocator import keep_freed_memory
from boundary_jax.urls import hide_keys_in

_COMMANDS = {
    "train": "Train a search agent, or resume its run",
    "eval": "Score a run or a Hugging Face model on question files",
    "ask": "Put a question to a trained agent",
    "calibrate": "Fit an agent's confidence, and certify how rarely it errs",
    "table": "Show evaluations side by side, as text, Markdown, LaTeX or CSV",
    "report": "Write an HTML page on one run or several",
    "export": "Write a run's weights as a Hugging Face folder",
    "score": "Apply a method's rewards to saved rollouts",
    "sweep": "Train several configs with several seeds, and compare them",
    "data": "Show how questions are read, and how their sources overlap",
    "index": "Build a search index over a corpus",
    "serve": "Serve an agent, or an index, over HTTP",
    "draft": "Write training questions from documents, with a language model",
    "plan": "Show the memory that a config needs on each device",
    "prepare": "Download a config's model, questions, corpus and index, to run offline",
}
_COMPUTING = {"train", "eval", "calibrate"}


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM must clean up weights in shared memory too.
    if _COMPUTING.intersection(sys.argv[1:2]):
        keep_freed_memory()
    if sys.argv[1:2] == ["ask"]:
        # A quarter of so short a process would go to looking for garbage among its imports, also as it exits.
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Runs a command, and returns the exit status: 1 for input that cannot be used, 2 for a wrong command line."""
    if not arguments or arguments[0] in ("--help", "-h", "help"):
        commands = "\n".join(f"  {name:11}{summary}" for name, summary in _COMMANDS.items())
        print(f"usage: boundary-jax COMMAND [--help] [flags]\n\n{commands}")
        return 0 if arguments else 2
    name, *arguments = arguments
    if name not in _COMMANDS:
        return _fail(f"unknown command {name!r}; choose from {', '.join(_COMMANDS)}", 2)
    command = importlib.import_module(f"boundary_jax.cli.{name}")
    values = flags.FlagValues()
    command.define_flags(values)
    if {"--help", "-h"} & set(arguments):
        print(command.__doc__, end="\n\n")
        width = max(map(len, values)) + 2
        for flag in values:
            line = f"  --{flag:{width}}{' '.join(values[flag].help.split())}"
            print(textwrap.fill(line, 100, subsequent_indent=" " * (width + 4)))
        return 0

    _set_up_process()
    try:
        command.run(values, arguments)
    except flags.Error as error:
        return _fail(error, 2)
    except (InputError, DivergenceError, OSError) as error:
        return _fail(error, 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _set_up_process() -> None:
    # `python -m` finds a user's method in the working directory, and the console script should too.
    sys.path.append(str(Path.cwd()))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing torch.
    logger = logging.getLogger("boundary_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)


def _fail(cause: object, status: int) -> int:
    print(f"boundary-jax: error: {' '.join(hide_keys_in(str(cause)).split())}", file=sys.stderr)
    return status
