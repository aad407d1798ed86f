"""This config is plain GRPO as BAPO's baseline, with the same settings, an F1 reward, and no offer to abstain."""

from ml_collections import ConfigDict

from boundary_jax.configs import bapo, base
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.rewards.method import Method


def get_config(variant: str | None = None, method: type[Method] = Grpo) -> ConfigDict:
    config = bapo.paper_settings(method)
    return base.choose_variant(config, variant, bapo.BACKBONES)
