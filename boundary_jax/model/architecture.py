"""This module reads a decoder's sizes and options from a Hugging Face config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import AutoConfig

from boundary_jax.errors import InputError

_MODEL_TYPES = ("llama", "qwen2", "qwen3")
_EXPERT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool


def read_architecture(saved: Mapping[str, Any]) -> Architecture:
    """Reads the content of a config.json, refusing what the decoder would compute wrongly."""
    for field in _EXPERT_FIELDS:
        if saved.get(field):
            raise InputError(f"mixture-of-experts models are not supported ({field}={saved[field]})")
    if saved.get("quantization_config"):
        raise InputError("quantised weights are not supported (quantization_config is set)")
    kind = saved.get("model_type")
    if kind not in _MODEL_TYPES:
        raise InputError(f"model_type {kind!r} is not supported; use one of {', '.join(_MODEL_TYPES)}")
    # transformers supplies each family's defaults and translates older spellings.
    config = AutoConfig.for_model(**saved).to_dict()
    if config.get("sliding_window") or "sliding_attention" in (config.get("layer_types") or ()):
        raise InputError("sliding window attention is not supported (sliding_window is in use)")
    if config["hidden_act"] != "silu":
        raise InputError(f"hidden_act {config['hidden_act']!r} is not supported; it must be silu")
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    attention_bias = kind != "qwen2" and config["attention_bias"]
    return Architecture(
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        context=config["max_position_embeddings"],
        norm_epsilon=config["rms_norm_eps"],
        rope_frequencies=_rope_frequencies(config["rope_parameters"], head_size),
        tied=config["tie_word_embeddings"],
        qkv_bias=kind == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=kind == "llama" and config["mlp_bias"],
        qk_norm=kind == "qwen3",
    )


def _rope_frequencies(rope: Mapping[str, Any], head_size: int) -> tuple[float, ...]:
    if rope.get("partial_rotary_factor", 1) != 1:
        raise InputError("rope on part of each head is not supported (partial_rotary_factor is set)")
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Slow rotations are stretched by the factor, fast ones are kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif rope["rope_type"] != "default":
        raise InputError(f"rope scaling {rope['rope_type']!r} is not supported; use none, linear or llama3")
    return tuple(frequencies.tolist())
