"""This module pretrains the world's model: first on the facts that it is to memorise, then on demonstrations too."""

import json
import logging
import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from boundary_jax.model.decoder import Decoder, ModelSpec
from boundary_jax.model.huggingface import declared_architecture, save_model
from boundary_jax.model.sharding import make_mesh, replicated
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import weights_of
from boundary_jax.training.optimizer import listed_schedule
from boundary_jax.training.packing import Example, example_of, fill_rows
from boundary_jax.training.settings import LossSettings
from boundary_jax.training.update import Trainer, UpdateSettings
from boundary_jax.trajectory import Author, Span
from boundary_jax.world.demonstrator import Demonstrator
from boundary_jax.world.facts import World
from boundary_jax.world.language import Fact
from boundary_jax.world.tokenizer import save_tokenizer

_ARCHITECTURE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 80,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
_ROWS, _ROW_TOKENS = 8, 128  # Every step is one micro-batch. What does not fit is left out.
_FACT_STEPS, _FACTS_ALONE = 200, 112
_MIXED_STEPS, _DEMONSTRATIONS, _FACTS_MIXED_IN = 2000, 13, 16
_LEARNING_RATE, _WARMUP_STEPS, _DECAY_SHARE = 3e-3, 40, 0.5

log = logging.getLogger(__name__)


def pretrain(world: World, seed: int, output: Path) -> None:
    """Trains the model from random weights, and writes it as a Hugging Face folder."""
    with tempfile.TemporaryDirectory() as scratch:
        blank = Path(scratch)
        (blank / "config.json").write_text(json.dumps(_ARCHITECTURE | save_tokenizer(blank)))
        spec, tokenizer = ModelSpec(declared_architecture(blank), "float32", remat=False), Tokenizer(blank)
        trainer, rng = _make_trainer(spec, seed), random.Random(f"pretraining/{seed}")
        statements = {fact: _statement(fact, tokenizer) for fact in world.memorised}
        drills = list(statements.values())

        for _ in tqdm(range(_FACT_STEPS), desc="memorise", unit="step"):
            _learn(trainer, rng.sample(drills, _FACTS_ALONE))
        # The demonstrator doubts what this model fails to recall. It is never told a fact's class.
        recalled = {fact for fact, chance in zip(statements, _probs(trainer, drills), strict=True) if chance > 0.5}
        log.info("The model recalls %d of its %d facts.", len(recalled), len(statements))
        demonstrator = Demonstrator(world.memorised, recalled, tokenizer, rng)
        for _ in tqdm(range(_MIXED_STEPS), desc="learn to search", unit="step"):
            examples = [example_of(*demonstrator.write(), sampled=False) for _ in range(_DEMONSTRATIONS)]
            _learn(trainer, examples + rng.sample(drills, _FACTS_MIXED_IN))
        save_model(trainer.weights, spec, blank, output)


def _statement(fact: Fact, tokenizer: Tokenizer) -> Example:
    """Returns the fact's sentence as a thought, with only its value in the loss mask."""
    tokens, value = tokenizer.encode(f"<think>{fact.sentence}")[:-1], tokenizer.encode(fact.value)
    return example_of(tokens[: -len(value)], [Span(Author.POLICY, fact.value, value)], sampled=False)


def _make_trainer(spec: ModelSpec, seed: int) -> Trainer:
    """Muon teaches this model to read in fewer steps than AdamW. Each phase has its own warm-up and decay."""
    mesh = make_mesh(1, 1, 1)
    initialize = jax.jit(lambda key: weights_of(Decoder(spec, nnx.Rngs(key))), out_shardings=replicated(mesh))
    start = initialize(jax.random.key(seed))
    rates = [
        _LEARNING_RATE * min((step + 1) / _WARMUP_STEPS, 1, (1 - step / steps) / _DECAY_SHARE)
        for steps in (_FACT_STEPS, _MIXED_STEPS)
        for step in range(steps)
    ]
    stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
    matrices = {name: stacked if name.endswith("proj.weight") else None for name in start}
    muon = optax.contrib.muon(
        listed_schedule(rates),
        weight_decay=0.01,
        adam_b2=0.98,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=matrices,
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), muon)
    return Trainer(spec, start, mesh, LossSettings(), UpdateSettings(_ROW_TOKENS, _ROWS, head_chunk=32), optimizer)


def _learn(trainer: Trainer, examples: Sequence[Example]) -> None:
    kept = [example for row in fill_rows(examples, _ROW_TOKENS)[:_ROWS] for example in row]
    weight = 1 / sum(example.loss_tokens for example in kept)
    trainer.step([[replace(example, supervised_weight=weight) for example in kept]])


def _probs(trainer: Trainer, examples: Sequence[Example]) -> np.ndarray:
    """Returns, for each example, the probability of the tokens under its loss mask."""
    logprobs = np.zeros(len(examples) + 1)  # Padding has unit 0.
    for rows in trainer.pack([replace(example, sequence_id=n) for n, example in enumerate(examples, start=1)]):
        np.add.at(logprobs, rows.terms.sequence_id, np.asarray(trainer.logprobs(rows)))
    return np.exp(logprobs[1:])
