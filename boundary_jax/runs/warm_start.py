"""The warm start is SFT on demonstrations (a cold start), for a model that cannot follow the protocol yet.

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
from tqdm import tqdm

from boundary_jax import schema
from boundary_jax.cache import cache_folder
from boundary_jax.digests import digest
from boundary_jax.errors import DivergenceError
from boundary_jax.model.huggingface import new_folder, save_model
from boundary_jax.prompts import TEMPLATES
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rollout.environment import Environment
from boundary_jax.runs import identity
from boundary_jax.runs.assembly import load_start, make_spec
from boundary_jax.runs.settings import Settings
from boundary_jax.training.demonstrations import demonstrations
from boundary_jax.training.optimizer import adamw, listed_schedule
from boundary_jax.training.packing import Example, example_of, fill_rows
from boundary_jax.training.settings import LossSettings, OptimizerSettings
from boundary_jax.training.update import Trainer, UpdateSettings
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Question

# Each style names a protocol, a prompt with search, and a prompt without.
_STYLES = (
    ("boxed", "brief_boxed_idk", "brief_boxed_no_search"),
    ("plain", "brief_plain", "brief_plain_no_search"),
    ("boxed", "brief_boxed", "brief_boxed_no_search"),
)
_WARMUP_SHARE = 0.05

log = logging.getLogger(__name__)


def warm_start_examples(
    settings: schema.WarmStart, env: Environment, retriever: Retriever, questions: Sequence[Question]
) -> list[Example]:
    envs = [
        replace(env, protocol=PROTOCOLS[name], prompts={SEARCH: TEMPLATES[search], NO_SEARCH: TEMPLATES[no_search]})
        for name, search, no_search in _STYLES
    ]
    if (own := replace(env, prompts={name: env.prompts[name] for name in (SEARCH, NO_SEARCH)})) not in envs:
        envs.insert(0, own)
    written = demonstrations(questions, envs, retriever, settings.demonstrations, settings.seed)
    return [example_of(demonstration.prompt, demonstration.spans, sampled=False) for demonstration in written]


def warm_start(settings: Settings, model: Path, examples: Sequence[Example], mesh: Mesh) -> Path:
    """Returns the Hugging Face folder of `model` after one pass over `examples`."""
    spec, warm = make_spec(settings.model, model), settings.warm_start
    # Keyed by the demonstrations themselves, the cache follows every change to data, corpus or prompts.
    chosen = vars(warm) | {"dtype": spec.dtype, "lora": [spec.lora_rank, spec.lora_scale]}
    written = [(example.tokens.tolist(), example.loss_mask.nonzero()[0].tolist()) for example in examples]
    key = identity.fingerprint(chosen, {"model": identity.weights_digest(model), "demonstrations": written})
    output = cache_folder() / "warm_starts" / digest(key)[:24]

    with filelock.FileLock(output.with_suffix(".lock")):
        if output.is_dir():
            log.info("Using the cached warm start in %s.", output)
            return output
        log.info("Warm start on %d demonstrations.", len(examples))
        batches = _batches(examples, warm.batch_tokens, warm.seed)
        steps, warmup = len(batches), math.ceil(_WARMUP_SHARE * len(batches))
        rates = [warm.learning_rate * min((step + 1) / warmup, 1 - step / steps) for step in range(steps)]
        optimizer = adamw(OptimizerSettings(beta2=0.98), listed_schedule(rates))
        update = UpdateSettings(settings.rollout.context_tokens, head_chunk=settings.batching.head_chunk)
        trainer = Trainer(spec, load_start(spec, model, mesh), mesh, LossSettings(), update, optimizer, warm.seed)
        with tqdm(batches, desc="warm start", unit="step") as bar:
            for batch in bar:
                if (metrics := trainer.step([batch]))["skipped_updates"]:
                    raise DivergenceError("the warm start's gradient is not finite; lower warm_start.learning_rate")
                bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
        with new_folder(output) as folder:
            save_model(trainer.weights, spec, model, folder)
    return output


def _batches(examples: Sequence[Example], batch_tokens: int, seed: int) -> list[list[Example]]:
    batch_tokens = max(batch_tokens, *(len(example.tokens) for example in examples))
    # A small file gives repeated demonstrations. Packed together, they would make one update and not several.
    copies: dict[bytes, list[Example]] = {}
    for example in examples:
        copies.setdefault(example.tokens.tobytes(), []).append(example)
    passes = [list(filter(None, nth_copies)) for nth_copies in itertools.zip_longest(*copies.values())]
    batches = [batch for distinct in passes for batch in fill_rows(distinct, batch_tokens)]
    random.Random(seed).shuffle(batches)
    weight = len(batches) / sum(example.loss_tokens for example in examples)
    return [[replace(example, supervised_weight=weight) for example in batch] for batch in batches]
