"""boundary-jax serve (--workdir=DIR | --config=EXPORT | --index=DIR) [--port=N]

Serves an agent through OpenAI's chat completions, with a page to try it. Its clients must send the key in
$BOUNDARY_JAX_API_KEY, if that is set. With --index, it answers POST /retrieve as Search-R1's server does."""

import asyncio
import os
import signal
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from boundary_jax.cache import cache_folder
from boundary_jax.cli import arguments as common
from boundary_jax.retrieval.retriever import DEFAULT_ENCODER

if TYPE_CHECKING:
    from aiohttp.web import AppRunner

_OF_AGENT = ("workdir", "config", "step", "max_error", "search_cost", "calibration", "name", "queue")
_OF_INDEX = ("corpus", "encoder", "gpu")


def define_flags(values: flags.FlagValues) -> None:
    common.define_run_flags(values)
    common.define_config_flag(values)
    common.define_dial_flags(values)
    flags.DEFINE_string("name", None, "The agent's name as a model. Default: its folder's.", flag_values=values)
    flags.DEFINE_integer("queue", 1024, "How many questions may wait or run at once.", 1, flag_values=values)
    flags.DEFINE_string("index", None, "A folder from `index`, or a FAISS file with its --corpus.", flag_values=values)
    flags.DEFINE_string("corpus", None, "A FAISS file's passages, in the order of its vectors.", flag_values=values)
    flags.DEFINE_string(
        "encoder", None, f"Default: the one that a folder records, or {DEFAULT_ENCODER}.", flag_values=values
    )
    flags.DEFINE_string("host", "127.0.0.1", "0.0.0.0 lets in any machine that can reach this one.", flag_values=values)
    flags.DEFINE_integer("port", 8000, "0 takes any free port.", lower_bound=0, upper_bound=65535, flag_values=values)
    flags.DEFINE_bool("gpu", True, "With faiss-gpu, --nogpu keeps the vectors on the CPU.", flag_values=values)
    flags.register_validator("host", bool, "name an address", flag_values=values)  # An empty host means all of them.


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    own, overrides = common.split_overrides(values, arguments)
    common.parse_flags(values, own)
    if not (values.index or values.workdir or values.config):
        raise flags.Error("pass --workdir or --config to serve an agent, or --index to serve an index")
    misplaced = [name for name in (_OF_AGENT if values.index else _OF_INDEX) if values[name].present]
    if misplaced or (values.index and overrides):
        raise flags.Error("--index serves an index alone; give an agent its own with --config.retrieval.index")
    (_serve_index if values.index else _serve_agent)(values, arguments)


def _serve_index(values: flags.FlagValues, _: list[str]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPUs' memory is for the vectors.
    from boundary_jax.retrieval.server import start_server
    from boundary_jax.retrieval.sources import open_index

    index = open_index(values.corpus, values.index, values.encoder, cache_folder(), values.gpu)
    what = f"{len(index.passages):,} passages"
    asyncio.run(_serve(start_server(index, values.host, values.port), values.host, what, "/retrieve"))


def _serve_agent(values: flags.FlagValues, arguments: list[str]) -> None:
    settings = common.parse_settings(values, arguments)
    from boundary_jax.api import open_agent
    from boundary_jax.runs.assembly import make_retriever, make_world
    from boundary_jax.serving.server import KEY_VARIABLE, start_server

    if not (folder := common.named_run(values)) and settings.rollout.engine != "openai":
        make_world(settings)
    retriever = make_retriever(settings.retrieval, serving=True)
    agent = open_agent(settings, folder, values.step, retriever, **common.dials_of(values))
    name = values.name or (folder.path if folder else Path(settings["model.name"])).name
    key = os.environ.get(KEY_VARIABLE, "").strip()
    starting = start_server(agent, name, values.host, values.port, key, values.queue)
    asyncio.run(_serve(starting, values.host, name, "/v1", drains=True))


async def _serve(starting: Awaitable[AppRunner], host: str, what: str, route: str, drains: bool = False) -> None:
    server, stop = await starting, asyncio.Event()
    if drains:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    try:
        print(
            f"Serving {what} at http://{f'[{host}]' if ':' in host else host}:{server.addresses[0][1]}{route}",
            flush=True,
        )
        await stop.wait()
    finally:
        await server.cleanup()
