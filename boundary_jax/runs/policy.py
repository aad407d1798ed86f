"""The policy that a run folder holds: open it, or export it."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from boundary_jax.runs.assembly import load_start, make_spec
from boundary_jax.config import CRITIC_FIELDS, EXPORTED_FIELDS, make_method
from boundary_jax.digests import file_digest
from boundary_jax.errors import InputError
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import declared_architecture, find_model, load_weights, new_folder, save_model
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.weights import Weights, is_adapter, merged_weight, trainable_shapes, without_lora
from boundary_jax.rewards.counterfactual import Counterfactual
from boundary_jax.rewards.method import DECISIONS
from boundary_jax.rewards.stage import State
from boundary_jax.runs.folder import FORMAT_VERSION, RunFolder
from boundary_jax.runs.seen import save_seen, seen_by_run
from boundary_jax.training.checkpoints import Checkpoints, saved_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    spec: ModelSpec
    weights: Weights
    step: int
    state: State = field(default_factory=dict)  # The method's, at that step.


def host_mesh() -> Mesh:
    """Process 0's devices, for what it does alone."""
    return make_mesh(1, jax.local_device_count(), 1)


def untrained_policy(config: ConfigDict, model: Path) -> Policy:
    spec = without_lora(make_spec(config, model))
    return Policy(spec, load_weights(model, spec.architecture, host_mesh()), step=0)


def chosen_step(run: RunFolder, step: int | None) -> int:
    """By default the latest. Step 0 is the model before RL."""
    steps = [0, *saved_steps(run.checkpoints)]
    if step not in (None, *steps):
        raise InputError(f"{run.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps))}")
    if step is not None:
        return step
    latest, logged = steps[-1], run.last_step()
    if latest < run.latest_checkpoint() or (logged and not latest):
        raise InputError(
            f"{run.path} has trained {logged} steps, but its checkpoints after step {latest} are gone or not yet "
            f"written; to use the weights of step {latest}{', from before RL' * (not latest)}, pass --step={latest}"
        )
    if latest < logged:
        log.warning("Using step %d, the latest checkpoint of a run that has trained %d steps.", latest, logged)
    return latest


def run_policy(run: RunFolder, config: ConfigDict, step: int | None = None) -> Policy:
    model, step = run.model(), chosen_step(run, step)
    if step == 0:
        return untrained_policy(config, model)
    spec, mesh = make_spec(config, model), host_mesh()
    with closing(Checkpoints(run.checkpoints)) as checkpoints:
        trained = checkpoints.restore_weights(step, trainable_shapes(spec, mesh))
        state = checkpoints.restore_method_state(step)
    return Policy(spec, (load_start(spec, model, mesh) if spec.lora_rank else {}) | trained, step, state)


def plain_weights(source: str, config: ConfigDict) -> Weights:
    """A run's latest weights with LoRA merged, or a Hugging Face model's."""
    run = RunFolder(source)
    policy = run_policy(run, run.config()) if _is_run(run) else untrained_policy(config, find_model(source))
    names = [name for name in policy.weights if not is_adapter(name)]
    return {name: merged_weight(policy.weights, name, policy.spec.lora_scale) for name in names}


def check_same_kind(source: str, model: Path) -> None:
    """Rollouts of the run or model `source` must be tokens of `model`, and one engine must serve both."""
    run = RunFolder(source)
    if _is_run(run) and jax.process_count() > 1:
        raise InputError(f"on several hosts frozen.model must be a Hugging Face folder; export {source} first")
    other = run.model() if _is_run(run) else find_model(source, weights=False)
    same_tokens = file_digest(other / "tokenizer.json") == file_digest(model / "tokenizer.json")
    if not same_tokens or declared_architecture(other) != declared_architecture(model):
        raise InputError(f"frozen.model {source} has another architecture or tokenizer than model.name")


def _is_run(run: RunFolder) -> bool:
    return run.start.is_dir()  # A model's folder has a config.json too.


def export(run: RunFolder, output: Path, step: int | None = None, dtype: str = "float32") -> int:
    """Writes a Hugging Face folder, with the prompts and limits in agent.json. Returns the step."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} already exists and is not an empty folder; choose another --output")
    config = run.config()
    policy = run_policy(run, config, step)
    agent: dict = {"format_version": FORMAT_VERSION, "step": policy.step}
    fields: tuple[str, ...] = EXPORTED_FIELDS
    if decisions := policy.state.get(DECISIONS):
        if type(make_method(config)).decider is not Counterfactual.decider:
            raise InputError(
                "an export holds no code, so it cannot carry this method's own decider; use the run's folder"
            )
        agent[DECISIONS], fields = decisions, fields + CRITIC_FIELDS
    for path in fields:
        section, name = path.split(".")
        agent.setdefault(section, {})[name] = config[path]
    with new_folder(output.resolve()) as folder:
        save_model(policy.weights, policy.spec, run.start, folder, dtype)
        save_seen(seen_by_run(run), folder)
        (folder / "agent.json").write_text(json.dumps(agent, indent=None if decisions else 2))
    return policy.step
