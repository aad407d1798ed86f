"""This module runs `calibrate`, and stores its result with a fingerprint of all that would void it."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from boundary_jax.config import FROM_EXPORT
from boundary_jax.data.jsonl import write_atomically
from boundary_jax.data.questions import wording_key
from boundary_jax.engines.engine import GREEDY
from boundary_jax.errors import InputError
from boundary_jax.evaluation import calibration as statistics
from boundary_jax.evaluation.calibration import Calibration, Point
from boundary_jax.evaluation.dials import UNCALIBRATED, Dials, check_dials
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rewards.critic import Record
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Task
from boundary_jax.runs import identity
from boundary_jax.runs.folder import RunFolder, Step, read_json
from boundary_jax.runs.outputs import check_by_opening
from boundary_jax.runs.policy import load_agent, model_folder
from boundary_jax.runs.seen import seen_by_model, seen_by_run
from boundary_jax.runs.settings import Settings
from boundary_jax.trajectory import SEARCH, Question

FORMAT_VERSION = 1
FILE = "calibration.json"
_PROBES = 16

log = logging.getLogger(__name__)


def calibration_file(settings: Settings, run: RunFolder | None, given: str | Path | None = None) -> Path | None:
    """Returns where the agent's calibration is or would be. Only a run and an export have a place for one."""
    if given:
        return Path(given).expanduser()
    return run.calibration if run else Path(settings["model.name"]) / FILE if FROM_EXPORT in settings.config else None


def calibrate(
    settings: Settings,
    run: RunFolder | None,
    step: Step,
    questions: Sequence[Question],
    file: Path,
    costs: Sequence[float] = statistics.SEARCH_COSTS,
    max_error: float | None = None,
) -> Calibration:
    """Calibrates the agent and writes `file`. With `max_error`, too few questions are refused before any is asked."""
    check_by_opening(file, "calibrate", rb'\{"calibration_format": ')
    for cost in costs:
        check_dials(max_error, cost)
    questions = _unseen(settings, run, questions)
    statistics.check_enough(len(questions), max_error)
    agent, step = load_agent(settings, run, step, questions)
    dials = Dials(agent)
    costs = [cost for cost in sorted(set(costs)) if dials.cost(cost) is not None]
    calibration = statistics.calibrate(explore(agent, questions, costs), dials.critic, costs)
    has_index = not (settings.retrieval.url or settings.retrieval.tool)
    probes = [] if has_index else [question.text for question in questions[:_PROBES]]
    fingerprint = identity.of_calibration(settings, run, step, probes, agent.retriever)
    saved = {"calibration_format": FORMAT_VERSION, "identity": fingerprint, "probes": probes}
    write_atomically(file, json.dumps(saved | dataclasses.asdict(calibration)))
    return calibration


def explore(agent: Agent, questions: Sequence[Question], costs: Sequence[float]) -> list[statistics.Path]:
    """Returns each question with every draft that the dials could stop at."""
    exploring = dataclasses.replace(agent, player=Dials(agent).explorer(costs))
    with tqdm(total=len(questions), desc="calibrate", unit="question", disable=None) as bar:
        tasks = [Task(question, SEARCH, (0, number)) for number, question in enumerate(questions)]
        rollouts = exploring.run(tasks, GREEDY, lambda _: bar.update())
    return [(question, rollout.decisions) for question, rollout in zip(questions, rollouts, strict=True)]


def _unseen(settings: Settings, run: RunFolder | None, questions: Sequence[Question]) -> list[Question]:
    """Leaves out repeats and what training saw, since either would make the bound look better than it is."""
    model = model_folder(settings, run, weights=False)
    seen = seen_by_run(run) if run else seen_by_model(model) if model else None
    distinct = list({wording_key(question): question for question in questions}.values())
    kept = [question for question in distinct if not (seen and seen.role(question))]
    if len(kept) < len(questions):
        counts = len(questions) - len(distinct), len(distinct) - len(kept)
        log.warning("Leaving out %d repeated questions, and %d that training or its validation saw.", *counts)
    return kept


def read_calibration(
    file: Path, settings: Settings, run: RunFolder | None, step: int, retriever: Retriever | None
) -> tuple[Calibration, list[str]]:
    """Returns the calibration, and the changes that void it. Without a retriever, what is searched is not compared."""
    saved = read_json(file)
    try:
        if saved["calibration_format"] > FORMAT_VERSION:
            raise InputError(f"{file} is from a newer boundary_jax; upgrade to open it")
        values = {field.name: saved[field.name] for field in dataclasses.fields(Calibration)}
        values["points"] = [Point(*point) for point in saved["points"]]
        values["records"] = [[Record(*record) for record in path] for path in saved["records"]]
        recorded, probes = {part: dict(saved["identity"][part]) for part in ("settings", "contents")}, saved["probes"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged, or was not written by `calibrate`: {error!r}") from error
    now = identity.of_calibration(settings, run, step, probes, retriever)
    return Calibration(**values), identity.differences(recorded, now)


def load_dials(
    agent: Agent, settings: Settings, run: RunFolder | None, step: int, given: str | Path | None = None
) -> Dials:
    """Returns the agent's dials. A calibration that is void is not used, and `max_error` then says why."""
    file = calibration_file(settings, run, given)
    if not (file and (given or file.exists())):
        return Dials(agent, None, UNCALIBRATED)
    calibration, changes = read_calibration(file, settings, run, step, agent.retriever)
    if not changes:
        return Dials(agent, calibration)
    void = f"{file} is void ({'; '.join(changes)}); run `boundary-jax calibrate` again"
    log.warning("Confidence is not calibrated: %s.", void)
    return Dials(agent, None, void)


def carry_calibration(run: RunFolder, settings: Settings, step: int, exported: Settings, folder: Path) -> None:
    """Copies a run's calibration into its export, if it holds for that step. The index must still be the same."""
    if not run.calibration.exists():
        return
    if changes := read_calibration(run.calibration, settings, run, step, None)[1]:
        log.warning("The run's calibration is void (%s), so the export has none.", "; ".join(changes))
        return
    saved, fingerprint = read_json(run.calibration), identity.of_calibration(exported, None, 0, [], None)
    fingerprint["contents"]["retrieval"] = saved["identity"]["contents"]["retrieval"]
    write_atomically(folder / FILE, json.dumps(saved | {"identity": fingerprint}))
