"""This table holds the config.json of each backbone that a preset names, so that `plan` needs no network."""

from typing import Any

_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "tie_word_embeddings", "max_position_embeddings", "rope_theta",
)  # fmt: skip
_ROWS = {
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", 151936, 2048, 11008, 36, 16, 2, 128, True, 32768, 1e6),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 152064, 3584, 18944, 28, 28, 4, 128, False, 32768, 1e6),
    "Qwen/Qwen2.5-14B-Instruct": ("qwen2", 152064, 5120, 13824, 48, 40, 8, 128, False, 32768, 1e6),
    "Qwen/Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True, 40960, 1e6),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True, 262144, 5e6),
}
KNOWN_CONFIGS: dict[str, dict[str, Any]] = {name: dict(zip(_FIELDS, row, strict=True)) for name, row in _ROWS.items()}
