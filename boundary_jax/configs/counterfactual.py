"""This config is the project's second method, on BAPO's data. It has been trained on `world` and `small` only.

boundary-jax train --config=counterfactual:small --workdir=DIR --config.data.train=sciq --config.retrieval.corpus=sciq
"""

from ml_collections import ConfigDict

from boundary_jax.configs import bapo, base
from boundary_jax.rewards.counterfactual import Counterfactual
from boundary_jax.rewards.method import Method


def get_config(variant: str | None = None, method: type[Method] = Counterfactual) -> ConfigDict:
    config = bapo.paper_settings(method)
    config.eval = base.defaults().eval  # The critic reads probabilities, which another temperature would change.
    config = base.choose_variant(config, variant, tuple(base.BACKBONES))
    if variant == "small":
        config.steps, config.data.questions_per_step, config.optimizer.learning_rate = 200, 32, 4e-4
        base.tune_method(config, group_size=1, decision_weight=0.1)
    if variant == "world":
        config.steps, config.optimizer.learning_rate = 90, 1.5e-4  # As for `joint`, larger steps wear recall away.
        base.tune_method(config, group_size=4, wrong_cost=1.0, search_cost=0.2)
    return config
