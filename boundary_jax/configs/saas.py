"""This config is SAAS (arXiv 2605.29796). Where the paper and its code differ, it follows the paper."""

from ml_collections import ConfigDict

from boundary_jax.configs import base
from boundary_jax.rewards.method import Method
from boundary_jax.rewards.saas import Saas

BACKBONES = ("qwen2.5-3b", "qwen2.5-7b", "qwen3-4b-instruct")


def get_config(variant: str | None = None, method: type[Method] = Saas) -> ConfigDict:
    config = base.defaults()
    config.method = base.method_section(method)
    config.steps = 331  # This is one epoch of the NQ and HotpotQA training sets.
    config.data.update(train=("nq", "hotpotqa"), test=base.SINGLE_HOP + base.MULTI_HOP, questions_per_step=512)
    config.prompt.update(protocol="plain", search="plain", no_search="plain_no_search")
    config.rollout.update(max_searches=5, max_prompt_tokens=512, max_turn_tokens=512)
    config.loss.update(kl=0.001, aggregation="sequence")
    config.optimizer.update(warmup_steps=94, beta2=0.98)
    config.validation.every = 50
    config.eval.temperature = 1.0
    return base.choose_variant(config, variant, BACKBONES)
