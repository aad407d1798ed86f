"""An export is a Hugging Face folder, with the agent's prompts, limits and critic in agent.json."""

import json
import logging
from pathlib import Path

from boundary_jax.config import load_config
from boundary_jax.errors import InputError
from boundary_jax.model.huggingface import new_folder, save_model
from boundary_jax.rewards.counterfactual import Counterfactual
from boundary_jax.rewards.method import DECISIONS
from boundary_jax.rules import Rule
from boundary_jax.runs.calibrate import carry_calibration
from boundary_jax.runs.folder import FORMAT_VERSION, RunFolder, Step
from boundary_jax.runs.policy import run_policy
from boundary_jax.runs.seen import save_seen, seen_by_run
from boundary_jax.runs.settings import resolve, saved_settings
from boundary_jax.schema import CRITIC_FIELDS, fields_with

log = logging.getLogger(__name__)


def export(run: RunFolder, output: Path, step: Step = None, dtype: str = "float32") -> int:
    """Writes the export, and returns the step of its weights."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} already exists and is not an empty folder; choose another --output")
    settings = saved_settings(run)
    if run.shapes_rollouts():
        raise InputError(
            "an export holds no code, so it cannot carry this method's tools or player; use the run's folder"
        )
    policy = run_policy(run, settings.model, step)
    agent: dict = {"format_version": FORMAT_VERSION, "step": policy.step}
    fields = fields_with(Rule.EXPORTED)
    if decisions := policy.state.get(DECISIONS):
        if type(settings.method).decider is not Counterfactual.decider:
            raise InputError(
                "an export holds no code, so it cannot carry this method's own decider; use the run's folder"
            )
        agent[DECISIONS], fields = decisions, fields + CRITIC_FIELDS
    for path in fields:
        section, name = path.split(".")
        agent.setdefault(section, {})[name] = settings.config[path]
    with new_folder(output.resolve()) as folder:
        save_model(policy.weights, policy.spec, run.start, folder, dtype)
        save_seen(seen_by_run(run), folder)
        (folder / "agent.json").write_text(json.dumps(agent, indent=None if decisions else 2))
        if dtype == "float32":
            carry_calibration(run, settings, policy.step, resolve(load_config(str(folder))), folder)
        elif run.calibration.exists():
            log.warning("Rounding changes the weights, so the export has no calibration; calibrate it anew.")
    return policy.step
