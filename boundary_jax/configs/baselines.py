"""These configs are the papers' baselines and ablations. Each is its paper's config with a small change."""

from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from boundary_jax.configs import akbe, bapo, grpo, saas
from boundary_jax.rewards import baselines, rft
from boundary_jax.rewards.akbe import Akbe
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.rewards.method import Method
from boundary_jax.schema import START

GetConfig = Callable[..., ConfigDict]

# Any method runs on any of these losses.
DAPO = {"loss.clip_high": 0.28, "dapo.rounds": 2, "dapo.overlong_share": 0.323}
GSPO = {"loss.ratio": "sequence", "loss.aggregation": "sequence", "loss.clip_low": 3e-4, "loss.clip_high": 4e-4}
AEPO = {"loss.entropy_advantage": 0.2, "loss.clip_keeps_gradient": True}
SEARCH_R1_PASSAGE = "Doc {rank}(Title: {title_line}) {text}"
_FROM_START = {"frozen.model": START}


def _like(paper: GetConfig, method: type[Method] | None = None, changes: Mapping[str, Any] | None = None) -> GetConfig:
    def get_config(variant: str | None = None) -> ConfigDict:
        config = paper(variant, method) if method else paper(variant)
        config.update_from_flattened_dict(changes or {})
        return config

    return get_config


def _on_loss(method: type[Method], loss: Mapping[str, Any]) -> GetConfig:
    """Returns a config on this loss, with at least four updates a step, since clipping does nothing in the first."""

    def get_config(variant: str | None = None) -> ConfigDict:
        config = _like(akbe.get_config, method, loss)(variant)
        quarter = config.data.questions_per_step // 4
        config.batching.questions_per_update = min(config.batching.questions_per_update or quarter, quarter)
        return config

    return get_config


def _no_search(variant: str | None = None) -> ConfigDict:
    config = _like(saas.get_config, baselines.SearchR1, {"steps": 0, "rollout.max_searches": 0})(variant)
    config.prompt.search = config.prompt.no_search
    return config


def _search_r1(variant: str | None = None) -> ConfigDict:
    """A warm-started model and the world's know one layout of results, so only a backbone gets Search-R1's."""
    config = saas.get_config(variant, baselines.SearchR1)
    if variant not in ("small", "world"):
        config.prompt.update(result="\n\n<information>{passages}</information>\n\n", passage=SEARCH_R1_PASSAGE)
    return config


CONFIGS: dict[str, GetConfig] = {
    # These use no RL.
    "react": _like(akbe.get_config, baselines.EmGrpo, {"steps": 0}),
    "idk_prompt": _like(bapo.get_config, Grpo, {"steps": 0}),
    "no_search": _no_search,
    "rft": _like(saas.get_config, rft.Rft, _FROM_START),
    "rft_idk": _like(bapo.get_config, rft.ReliableRft, _FROM_START),
    # These use other rewards.
    "search_r1": _search_r1,
    "research": _like(grpo.get_config, baselines.ReSearch),
    "r1_searcher": _like(akbe.get_config, baselines.R1Searcher),
    "otc_po": _like(akbe.get_config, baselines.OtcPo),
    "beta_grpo": _like(akbe.get_config, baselines.BetaGrpo),
    "fixed_idk_bonus": _like(bapo.get_config, baselines.FixedIdkBonus),
    "fixed_search_penalty": _like(saas.get_config, baselines.FixedSearchPenalty),
    # These are the four losses, without AKBE and with it.
    "em_grpo": _on_loss(baselines.EmGrpo, {}),
    "dapo": _on_loss(baselines.EmGrpo, DAPO),
    "gspo": _on_loss(baselines.EmGrpo, GSPO),
    "aepo": _on_loss(baselines.EmGrpo, AEPO),
    "akbe_grpo": _on_loss(Akbe, {}),
    "akbe_dapo": _on_loss(Akbe, DAPO),
    "akbe_gspo": _on_loss(Akbe, GSPO),
    "akbe_aepo": _on_loss(Akbe, AEPO),
    # These are the ablations.
    "grpo_idk": _like(bapo.get_config, Grpo),
    "bapo_no_sample_modulator": _like(bapo.get_config, changes={"method.sample_modulator": False}),
    "bapo_no_stage_modulator": _like(bapo.get_config, changes={"method.stage_modulator": False}),
    "saas_no_stages": _like(saas.get_config, changes={"method.switch_step": 0}),
    "saas_frozen": _like(saas.get_config, changes={"method.frozen_labels": True, **_FROM_START}),
    "akbe_no_tool_dependent": _like(akbe.get_config, changes={"method.categories": ("efficiency", "hallucination")}),
    "akbe_no_efficiency": _like(akbe.get_config, changes={"method.categories": ("tool_dependent", "hallucination")}),
    "akbe_no_hallucination": _like(akbe.get_config, changes={"method.categories": ("tool_dependent", "efficiency")}),
    "akbe_tool_dependent_only": _like(akbe.get_config, changes={"method.categories": ("tool_dependent",)}),
    "akbe_offline": _like(akbe.get_config, changes={"method.offline": True}),  # Set frozen.model to a GRPO run.
    "akbe_dpo": _like(akbe.get_config, changes={"loss.dpo_beta": 0.1}),
    "akbe_swap_prompt": _like(akbe.get_config, changes={"method.swap_prompt": True}),
}
