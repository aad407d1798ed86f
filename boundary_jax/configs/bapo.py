"""This config is BAPO (arXiv 2601.11037), with the settings of its authors' code.

boundary-jax train --config=bapo:small --workdir=DIR --config.data.train=FILE --config.retrieval.corpus=FILE
"""

from ml_collections import ConfigDict

from boundary_jax.configs import base
from boundary_jax.rewards.bapo import Bapo
from boundary_jax.rewards.method import Method

BACKBONES = ("qwen2.5-3b", "qwen2.5-7b", "qwen2.5-14b")


def paper_settings(method: type[Method]) -> ConfigDict:
    """Returns the settings that BAPO and its GRPO baseline have in common."""
    config = base.defaults()
    config.method = base.method_section(method)
    config.steps = 156
    # The authors' 5,000 questions are not on the hub. docs/presets.md says where they are.
    config.data.update(train=("hotpotqa", "2wikimultihopqa"), test=base.MULTI_HOP)
    config.batching.questions_per_update = 16
    config.retrieval.update(top_k=5, max_tokens=1536)
    config.loss.update(clip_low=0.1, clip_high=0.1, kl=0.001, entropy=0.001)
    config.validation.update(every=1, held_out=80)
    config.eval.update(temperature=0.8, top_p=0.8, top_k=20, repetition_penalty=1.1)
    return config


def get_config(variant: str | None = None, method: type[Method] = Bapo) -> ConfigDict:
    config = paper_settings(method)
    config.prompt.search = "boxed_idk"
    return base.choose_variant(config, variant, BACKBONES)
