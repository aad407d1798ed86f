"""This config is AKBE (arXiv 2605.26952) on the GRPO loss."""

from ml_collections import ConfigDict

from boundary_jax.configs import base
from boundary_jax.rewards.akbe import Akbe
from boundary_jax.rewards.method import Method

BACKBONES = ("qwen3-4b", "qwen2.5-7b")


def get_config(variant: str | None = None, method: type[Method] = Akbe) -> ConfigDict:
    config = base.defaults()
    config.method = base.method_section(method)
    config.method.group_size = 16
    config.steps = 300
    config.data.update(train=("hotpotqa",), test=base.MULTI_HOP)  # This is the paper's multi-hop run.
    config.batching.questions_per_update = 8
    config.rollout.update(max_searches=6, max_prompt_tokens=2000, max_response_tokens=6192)
    config.loss.dual_clip = 3.0
    return base.choose_variant(config, variant, BACKBONES)
