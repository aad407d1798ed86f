"""Writes a tiny model and an index of a generated world into the folder that is given, for `node.sh --check`."""

import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from boundary_jax.model.huggingface import declared_architecture, stored_shapes
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.retrieval.index_folder import build_index
from boundary_jax.world.folder import world_data
from boundary_jax.world.tokenizer import save_tokenizer

# The heads have the presets' size, so SGLang builds the kernels that they need. Up to 8 GPUs can share them.
_MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}


def write_model(folder: Path) -> None:
    """Writes random weights that favour the search tags, so that some rollouts search and take a second turn."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(save_tokenizer(folder) | _MODEL))
    rng, shapes = np.random.default_rng(0), stored_shapes(declared_architecture(folder))
    tensors = {name: rng.normal(len(shape) == 1, 0.02, shape) for name, shape in shapes.items()}
    # Every hidden state has this large first number, so the head's first column acts as a bias.
    tensors["model.embed_tokens.weight"][:, 0] = 12
    tensors["lm_head.weight"][list(Tokenizer(folder).encode("<search></search>")), 0] = 0.32
    stored = {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    write_model(Path(sys.argv[1], "model"))
    build_index(str(world_data(0) / "corpus.jsonl"), Path(sys.argv[1], "index"))
