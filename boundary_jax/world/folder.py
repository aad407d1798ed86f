"""This module makes a world's questions, corpus and Hugging Face model on first use, and keeps them in the cache."""

import logging
from collections.abc import Callable
from pathlib import Path

import filelock

from boundary_jax.cache import cache_folder
from boundary_jax.data.jsonl import write_records
from boundary_jax.world.facts import World, generate
from boundary_jax.world.language import question_text

VERSION = 2  # It names the cache, and goes up with any change to what a seed gives.

log = logging.getLogger(__name__)


def world_folder(seed: int, part: str) -> Path:
    """Returns where the world's "data" or "model" is, once it has been made."""
    return cache_folder() / "worlds" / f"v{VERSION}-seed{seed}" / part


def world_data(seed: int) -> Path:
    return _cached(world_folder(seed, "data"), lambda folder: write_data(generate(seed), folder))


def world_model(seed: int) -> Path:
    def make(folder: Path) -> None:
        from boundary_jax.world.pretraining import pretrain

        log.info("Pretraining the model of world %d, once. It takes about two minutes.", seed)
        pretrain(generate(seed), seed, folder)

    return _cached(world_folder(seed, "model"), make)


def write_data(world: World, folder: Path) -> None:
    write_records(folder / "corpus.jsonl", ({"title": "", "text": fact.sentence} for fact in world.passages))
    for split, chains in world.chains.items():
        rows = (
            {
                "id": f"{split}_{number}",
                "question": question_text(chain),
                "golden_answers": [chain[-1].value],
                "evidence": [{"text": fact.sentence, "queries": [fact.query]} for fact in chain],
                "hops": len(chain),
                "true_class": world.true_class(chain),
                "fewest_searches": world.fewest_searches(chain),
            }
            for number, chain in enumerate(chains)
        )
        write_records(folder / f"{split}.jsonl", rows)


def _cached(output: Path, make: Callable[[Path], None]) -> Path:
    from boundary_jax.model.huggingface import new_folder  # It imports JAX, which resolving a config must not.

    with filelock.FileLock(output.with_suffix(".lock")):
        if not output.is_dir():
            with new_folder(output) as folder:
                make(folder)
    return output
