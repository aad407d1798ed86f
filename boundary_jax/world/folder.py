"""A world as ordinary files: questions, a corpus and a Hugging Face model. Nothing after this knows it is one."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
from ml_collections import ConfigDict

from boundary_jax.runs.assembly import keep_compiled_programs
from boundary_jax.cache import cache_folder
from boundary_jax.config import has_retriever, restore_config
from boundary_jax.data.jsonl import write_records
from boundary_jax.model.huggingface import new_folder
from boundary_jax.runs.folder import RunFolder
from boundary_jax.world.facts import World, generate
from boundary_jax.world.language import question_text
from boundary_jax.world.pretraining import pretrain

VERSION = 1  # Names the cache. It goes up with any change to what a seed gives, which also outdates the results.

log = logging.getLogger(__name__)


def with_world(config: ConfigDict, run: RunFolder | None = None) -> ConfigDict:
    """A copy in which the world supplies the questions, corpus and model that are unset. A run has its own copies."""
    seed, config = config.world.seed, restore_config(config.to_dict())
    if seed is None:
        return config
    data = run.world if run else world_data(seed)
    config.data.train = config.data.train or (str(data / "train.jsonl"),)
    config.data.eval = config.data.eval or (str(data / "validation.jsonl"),)
    config.data.test = config.data.test or (str(data / "test.jsonl"),)
    if not has_retriever(config):
        config.retrieval.corpus = str(data / "corpus.jsonl")
    config.model.name = config.model.name or str(run.start if run else world_model(seed))
    return config


def keep_world(config: ConfigDict, run: RunFolder) -> None:
    if config.world.seed is not None:
        shutil.copytree(world_data(config.world.seed), run.world)


def world_data(seed: int) -> Path:
    return _cached(seed, "data", lambda folder: write_data(generate(seed), folder))


def world_model(seed: int) -> Path:
    def make(folder: Path) -> None:
        log.info("Pretraining the model of world %d, once. It takes about two minutes.", seed)
        keep_compiled_programs()
        pretrain(generate(seed), seed, folder)

    return _cached(seed, "model", make)


def write_data(world: World, folder: Path) -> None:
    write_records(folder / "corpus.jsonl", ({"title": "", "text": fact.sentence} for fact in world.passages))
    for split, chains in world.chains.items():
        rows = (
            {
                "id": f"{split}_{number}",
                "question": question_text(chain),
                "golden_answers": [chain[-1].value],
                "hops": len(chain),
                "true_class": world.true_class(chain),
                "fewest_searches": world.fewest_searches(chain),
            }
            for number, chain in enumerate(chains)
        )
        write_records(folder / f"{split}.jsonl", rows)


def _cached(seed: int, part: str, make: Callable[[Path], None]) -> Path:
    output = cache_folder() / "worlds" / f"v{VERSION}-seed{seed}" / part
    output.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(output.with_suffix(".lock")):
        if not output.is_dir():
            with new_folder(output) as folder:
                make(folder)
    return output
