"""These configs are the systems of `boundary_jax.baselines`, on AKBE's or SAAS's preset, as those papers run them."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from boundary_jax.configs import akbe, saas
from boundary_jax.configs.baselines import AEPO, GetConfig

_UNTRAINED = {"steps": 0}
_HIPRAG = {"steps": 1005, "data.train": ("nq", "hotpotqa"), "data.questions_per_step": 512}
_HIPRAG |= {"batching.questions_per_update": 256, "optimizer.learning_rate": 5e-7, "rollout.max_searches": 4}
_STEPSEARCH = {"steps": 1120, "data.train": ("musique",), "data.questions_per_step": 128}
_STEPSEARCH |= {"batching.questions_per_update": 32, "optimizer.learning_rate": 5e-7, "rollout.max_searches": 5}


def _system(
    paper: GetConfig,
    method: str,
    always: Mapping[str, Any] | None = None,
    at_full_size: Mapping[str, Any] | None = None,
    shrunk: Mapping[str, Any] | None = None,
) -> GetConfig:
    def get_config(variant: str | None = None) -> ConfigDict:
        # The method is imported only now, so that no other command waits for what it needs.
        config = paper(variant, pkgutil.resolve_name(f"boundary_jax.baselines.{method}"))
        by_size = shrunk if variant in ("small", "world") else at_full_size
        config.update_from_flattened_dict({**(by_size or {}), **(always or {})})
        return config

    return get_config


CONFIGS: dict[str, GetConfig] = {
    "naive_rag": _system(akbe.get_config, "naive_rag:NaiveRag", _UNTRAINED),
    "search_o1": _system(akbe.get_config, "search_o1:SearchO1", _UNTRAINED, shrunk={"method.reads_in_tags": True}),
    "dragin": _system(akbe.get_config, "dragin:Dragin", _UNTRAINED, shrunk={"method.theta": 0.1}),
    "adaptive_rag": _system(akbe.get_config, "adaptive_rag:AdaptiveRag", {"steps": 48, "optimizer.learning_rate": 0.0}),
    "hiprag": _system(saas.get_config, "hiprag:Hiprag", at_full_size=_HIPRAG),
    "stepsearch": _system(saas.get_config, "stepsearch:StepSearch", at_full_size=_STEPSEARCH),
    "arpo": _system(akbe.get_config, "forks:Arpo"),
    "aepo_forks": _system(akbe.get_config, "forks:AepoForks", AEPO),
}
