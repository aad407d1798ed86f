"""boundary-jax serve --index=DIR

Answers POST /retrieve as Search-R1's server does, for retrieval.url or for another framework."""

import asyncio
import os

from absl import flags

from boundary_jax.cache import cache_folder
from boundary_jax.cli.arguments import parse_flags
from boundary_jax.retrieval.retriever import DEFAULT_ENCODER, LocalIndex


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "index", None, "A folder from `index`, or a FAISS file with its --corpus.", flag_values=values, required=True
    )
    flags.DEFINE_string("corpus", None, "A FAISS file's passages, in the order of its vectors.", flag_values=values)
    flags.DEFINE_string(
        "encoder", None, f"Default: the one that a folder records, or {DEFAULT_ENCODER}.", flag_values=values
    )
    flags.DEFINE_string(
        "host", "127.0.0.1", "0.0.0.0 lets in any machine that can reach this one, with no login.", flag_values=values
    )
    flags.DEFINE_integer("port", 8000, "0 takes any free port.", lower_bound=0, upper_bound=65535, flag_values=values)
    flags.DEFINE_bool("gpu", True, "With faiss-gpu, --nogpu keeps the vectors on the CPU.", flag_values=values)
    flags.register_validator("host", bool, "name an address", flag_values=values)  # An empty host means all of them.


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    parse_flags(values, arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPUs' memory is for the vectors.
    from boundary_jax.retrieval.sources import open_index

    index = open_index(values.corpus, values.index, values.encoder, cache_folder(), values.gpu)
    asyncio.run(_serve(index, values.host, values.port))


async def _serve(index: LocalIndex, host: str, port: int) -> None:
    from boundary_jax.retrieval.server import start_server

    server = await start_server(index, host, port)
    try:
        address = f"{f'[{host}]' if ':' in host else host}:{server.addresses[0][1]}"
        print(f"Serving {len(index.passages):,} passages at http://{address}/retrieve", flush=True)
        await asyncio.Event().wait()
    finally:
        await server.cleanup()
