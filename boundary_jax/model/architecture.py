"""This module reads a decoder's sizes and options from a Hugging Face config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from boundary_jax.errors import InputError
from boundary_jax.model.remembered import remembered

_MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")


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
    experts: int = 0  # Where there are any, `mlp_width` is that of one.
    active_experts: int = 0
    normalize_routing: bool = False


def read_architecture(saved: Mapping[str, Any]) -> Architecture:
    """Reads the content of a config.json, refusing what the decoder would compute wrongly."""
    if saved.get("quantization_config"):
        raise InputError("quantised weights are not supported (quantization_config is set)")
    kind = saved.get("model_type")
    if kind not in _MODEL_TYPES:
        raise InputError(f"model_type {kind!r} is not supported; use one of {', '.join(_MODEL_TYPES)}")
    config = remembered(dict(saved), lambda: _completed(saved))
    experts = config["experts"] if kind == "qwen3_moe" else 0
    if experts and (config["mlp_only_layers"] or config["decoder_sparse_step"] != 1):
        raise InputError("a mixture of experts with dense layers among the others is not supported")
    if config.get("sliding_window") or "sliding_attention" in (config.get("layer_types") or ()):
        raise InputError("sliding window attention is not supported (sliding_window is in use)")
    if config["hidden_act"] != "silu":
        raise InputError(f"hidden_act {config['hidden_act']!r} is not supported; it must be silu")
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    attention_bias = kind != "qwen2" and config["attention_bias"]
    return Architecture(
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        mlp_width=config["moe_intermediate_size" if experts else "intermediate_size"],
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
        qk_norm=kind.startswith("qwen3"),
        experts=experts,
        active_experts=experts and config["num_experts_per_tok"],
        normalize_routing=bool(experts and config["norm_topk_prob"]),
    )


def _completed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Has transformers supply each family's defaults, and translate older spellings."""
    from transformers import AutoConfig

    parsed = AutoConfig.for_model(**saved)
    return parsed.to_dict() | {"experts": getattr(parsed, "num_experts", 0)}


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
