"""Supervised training on demonstrations, for a model that cannot follow the protocol yet.

One start covers both protocols and all the brief prompts, and is cached, so methods can share it.
"""

import itertools
import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import filelock
from jax.sharding import Mesh
from ml_collections import ConfigDict
from tqdm import tqdm

from boundary_jax.runs import identity
from boundary_jax.runs.assembly import load_start, make_spec
from boundary_jax.cache import cache_folder
from boundary_jax.config import context_tokens
from boundary_jax.digests import digest
from boundary_jax.errors import DivergenceError
from boundary_jax.model.huggingface import new_folder, save_model
from boundary_jax.prompts import TEMPLATES
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rollout.environment import Environment
from boundary_jax.training.demonstrations import demonstrations
from boundary_jax.training.loss import LossSettings
from boundary_jax.training.packing import Example, example_of, fill_rows
from boundary_jax.training.update import Trainer, UpdateSettings
from boundary_jax.trajectory import Question

# Protocol, prompt with search, prompt without.
_STYLES = (
    ("boxed", "brief_boxed_idk", "brief_boxed_no_search"),
    ("plain", "brief_plain", "brief_plain_no_search"),
    ("boxed", "brief_boxed", "brief_boxed_no_search"),
)
_WARMUP_SHARE = 0.05

log = logging.getLogger(__name__)


def warm_start_examples(
    config: ConfigDict, env: Environment, retriever: Retriever, questions: Sequence[Question]
) -> list[Example]:
    envs = [
        replace(env, protocol=PROTOCOLS[name], search_prompt=TEMPLATES[search], no_search_prompt=TEMPLATES[no_search])
        for name, search, no_search in _STYLES
    ]
    if env not in envs:
        envs.insert(0, env)
    written = demonstrations(questions, envs, retriever, config.warm_start.demonstrations, config.warm_start.seed)
    return [example_of(demonstration.prompt, demonstration.spans, sampled=False) for demonstration in written]


def warm_start(config: ConfigDict, model: Path, examples: Sequence[Example], mesh: Mesh) -> Path:
    """The Hugging Face folder of `model` after training on `examples`."""
    spec = make_spec(config, model)
    # Keyed by the demonstrations themselves, the cache follows every change to data, corpus or prompts.
    settings = config.warm_start.to_dict() | {"dtype": spec.dtype, "lora": [spec.lora_rank, spec.lora_scale]}
    written = [(example.tokens.tolist(), example.scored.tolist()) for example in examples]
    key = identity.fingerprint(settings, {"model": identity.weights_digest(model), "demonstrations": written})
    output = cache_folder() / "warm_starts" / digest(key)[:24]
    output.parent.mkdir(parents=True, exist_ok=True)

    with filelock.FileLock(output.with_suffix(".lock")):
        if output.is_dir():
            log.info("Using the cached warm start in %s.", output)
            return output
        log.info("Warm start on %d demonstrations.", len(examples))
        update = UpdateSettings(context_tokens(config), head_chunk=config.batching.head_chunk, beta2=0.98)
        trainer = Trainer(spec, load_start(spec, model, mesh), mesh, LossSettings(), update, config.warm_start.seed)
        _fit(trainer, examples, config.warm_start.batch_tokens, config.warm_start.learning_rate, config.warm_start.seed)
        with new_folder(output) as folder:
            save_model(trainer.weights, spec, model, folder)
    return output


def _fit(trainer: Trainer, examples: Sequence[Example], batch_tokens: int, learning_rate: float, seed: int) -> None:
    """One pass, with a short warm-up and then a linear decay."""
    batch_tokens = max(batch_tokens, *(len(example.tokens) for example in examples))
    # A small file gives repeated demonstrations. Packed together, they would make one update and not several.
    copies: dict[bytes, list[Example]] = {}
    for example in examples:
        copies.setdefault(example.tokens.tobytes(), []).append(example)
    passes = [list(filter(None, nth_copies)) for nth_copies in itertools.zip_longest(*copies.values())]
    batches = [batch for distinct in passes for batch in fill_rows(distinct, batch_tokens)]
    random.Random(seed).shuffle(batches)
    weight = len(batches) / sum(len(example.scored) for example in examples)
    warmup = math.ceil(_WARMUP_SHARE * len(batches))
    with tqdm(batches, desc="warm start", unit="step") as bar:
        for index, batch in enumerate(bar):
            rate = learning_rate * min((index + 1) / warmup, 1 - index / len(batches))
            metrics = trainer.step([[replace(example, supervised_weight=weight) for example in batch]], rate)
            if metrics["skipped_updates"]:
                raise DivergenceError("the warm start's gradient is not finite; lower warm_start.learning_rate")
            bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
