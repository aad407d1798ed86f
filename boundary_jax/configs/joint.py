"""This config is the project's own method, on BAPO's settings. It has been trained on `world` and `small` only."""

from ml_collections import ConfigDict

from boundary_jax.configs import bapo, base
from boundary_jax.rewards.joint import Joint


def get_config(variant: str | None = None) -> ConfigDict:
    config = bapo.paper_settings(Joint)
    config.prompt.search = "boxed_idk"
    config = base.choose_variant(config, variant, tuple(base.BACKBONES))
    if variant == "world":
        # Its rollouts are short, so GRPO's tokens buy more steps. At the full rate, those wear recall away.
        config.steps, config.optimizer.learning_rate = 200, 1.5e-4
    return config
