"""Whether this machine's kernels can be trusted: fused attention, bfloat16 and the engine, against plain float32."""

import dataclasses

import jax
import numpy as np
import optax
from absl import app, flags
from flax import nnx

from boundary_jax.engines.cached_model import CachedModel, Chunks
from boundary_jax.model.architecture import read_architecture
from boundary_jax.model.backbones import KNOWN_CONFIGS
from boundary_jax.model.decoder import Decoder, ModelSpec
from boundary_jax.model.fused_attention import choose_attention
from boundary_jax.model.sharding import make_mesh, replicated
from boundary_jax.model.weights import weights_of
from boundary_jax.training.packing import Example
from boundary_jax.training.settings import LossSettings
from boundary_jax.training.update import Trainer, UpdateSettings

CANDIDATE = flags.DEFINE_enum("candidate", "cudnn", ["cudnn", "xla"], "The fused attention.")
LENGTH = flags.DEFINE_integer("length", 1024, "Of a row. A multiple of 256.")
_SMALLER = {"num_hidden_layers": 2, "vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1024}


def main(_: list[str]) -> None:
    shape, mesh = read_architecture(KNOWN_CONFIGS["Qwen/Qwen3-4B"] | _SMALLER), make_mesh(1, 1, 1)
    chosen = choose_attention(shape, "bfloat16", LENGTH.value, mesh, CANDIDATE.value)
    exact, tuned = ModelSpec(shape, "float32"), ModelSpec(shape, attention=chosen)
    weights = jax.jit(lambda: weights_of(Decoder(exact, nnx.Rngs(0))), out_shardings=replicated(mesh))()
    size = LENGTH.value // 4
    tokens = np.random.default_rng(0).integers(shape.vocab_size, size=(4, size), dtype=np.int32)
    tokens[:, :9] = tokens[0, :9]
    examples = [Example(row, np.arange(size) > 0, np.full(size - 1, np.nan), 1.0, 1e-3) for row in tokens]
    examples[0] = dataclasses.replace(examples[0], sequence_id=1)

    def update(spec: ModelSpec) -> tuple[np.ndarray, dict]:
        trainer = Trainer(spec, weights, mesh, LossSettings(), UpdateSettings(LENGTH.value), optax.identity())
        (rows,) = trainer.pack(examples)
        return np.asarray(trainer.logprobs(rows))[rows.terms.sequence_id == 1], trainer.gradient([rows])[0]

    with jax.default_matmul_precision("highest"):
        expected_logprobs, expected_gradient = update(exact)
    logprobs, gradient = update(tuned)
    engine, positions = CachedModel(tuned, size + 1, "bfloat16"), np.arange(size, dtype=np.int32)[None]
    engine.load(weights)
    hidden = engine.forward(Chunks(tokens[:1], positions, positions + 1, positions + 1))
    sampled = jax.nn.log_softmax(engine.logits(hidden[0, :, None]))[positions[0, :-1], tokens[0, 1:]]
    errors = {
        "log-probs": np.abs(logprobs - expected_logprobs).mean(),
        "gradient": optax.tree.norm(optax.tree.sub(gradient, expected_gradient)) / optax.tree.norm(expected_gradient),
        "engine": np.abs(sampled - expected_logprobs).mean(),
    }
    print(f"Attention: {chosen}. Errors:", {name: round(float(error), 4) for name, error in errors.items()})
    if chosen == "plain" or not all(error < 0.03 for error in errors.values()):
        raise SystemExit("The kernels do not agree.")


if __name__ == "__main__":
    app.run(main)
