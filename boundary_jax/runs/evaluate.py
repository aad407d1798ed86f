"""This module runs `eval`: it samples or resumes the rollouts, has them judged, and records what was measured."""

import dataclasses
import importlib.metadata
import json
import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boundary_jax.cache import cache_folder
from boundary_jax.config import shareable, with_overrides
from boundary_jax.data.jsonl import sole_writer, write_atomically, write_records
from boundary_jax.digests import digest, file_digest
from boundary_jax.engines.engine import GREEDY
from boundary_jax.errors import InputError
from boundary_jax.evaluation.confidence import area_under_risk_coverage, drafts, risk_coverage_curve
from boundary_jax.evaluation.dials import Dials
from boundary_jax.evaluation.evaluator import Evaluator, Row, saved_rows
from boundary_jax.evaluation.judge import Judge
from boundary_jax.evaluation.results import by_input, estimates, read_result, transcripts_of
from boundary_jax.model.weights import resolve_dtype
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rules import Rule
from boundary_jax.runs import assembly, identity
from boundary_jax.runs.calibrate import calibration_file, load_dials
from boundary_jax.runs.folder import FORMAT_VERSION, RunFolder, Step
from boundary_jax.runs.identity import Fingerprint, Inputs
from boundary_jax.runs.outputs import check_by_opening
from boundary_jax.runs.policy import chosen_step, load_agent, model_folder
from boundary_jax.runs.seen import Seen, seen_by_model, seen_by_run
from boundary_jax.runs.settings import Settings, resolve
from boundary_jax.schema import fields_with
from boundary_jax.urls import hide_keys

# The two files begin like this in every format.
_SUMMARY_OPENING = rb'\{\s*"format_version": ?\d+,\s*"results": ?\{'
_ROWS_OPENING = rb'\{"input": "[^\n]*", "benchmark": "[^\n]*", "supporting_titles": \[[^\n]*\], "question_id": '
_CURVE_POINTS = 100

log = logging.getLogger(__name__)


def evaluate(
    settings: Settings,
    run: RunFolder | None,
    step: Step,
    inputs: Inputs,
    output: Path,
    over_search: bool = True,
    judge: Judge | None = None,
    max_error: float | None = None,
    search_cost: float | None = None,
    calibration: str | Path | None = None,
) -> dict[str, Any]:
    """Writes `output` and its rollouts, and returns the summary. Rollouts that are already sampled are kept."""
    check_by_opening(output, "eval", _SUMMARY_OPENING)
    check_by_opening(transcripts_of(output), "eval", _ROWS_OPENING)
    if (max_error or search_cost is not None) and settings.eval != GREEDY:
        log.info("Decoding greedily, since the dials are calibrated for that.")
        settings = resolve(with_overrides(settings.config, {f"eval.{k}": v for k, v in vars(GREEDY).items()}), run)
    model, step = model_folder(settings, run), chosen_step(run, step) if run else 0
    retriever = assembly.make_retriever(settings.retrieval)
    questions = [question for part in inputs.values() for question in part]
    weights = identity.model_digest(settings, run, step)
    fingerprint = identity.of_evaluation(settings, run, step, weights, inputs, retriever)
    dials = {"max_error": max_error, "search_cost": search_cost}
    fingerprint["settings"] |= {"over_search": over_search, **dials}
    if (file := calibration_file(settings, run, calibration)) and file.is_file():
        fingerprint["contents"]["the calibration"] = file_digest(file)
    mark = digest(fingerprint)[:16]
    seen = seen_by_run(run) if run else seen_by_model(model) if model else None
    overlap = _overlap(seen, inputs)

    progress = output.with_name(f".{output.name}.{mark}.partial")
    lock = cache_folder() / "locks" / digest(str(output.resolve()))[:32]  # Deleting a lock's file would let two in.
    with sole_writer(lock, f"another process is writing {output}"):
        rows = _finished_rows(output, fingerprint)
        if not _finds_the_same(rows or saved_rows(progress), settings, model, retriever):
            log.info("Sampling again: a search now finds other passages.")
            progress.unlink(missing_ok=True)
            rows = []
        if rows:
            log.info("Using the rollouts in %s.", transcripts_of(output))
        else:
            agent, _ = load_agent(settings, run, step, questions, retriever)
            # A calibration says nothing of sampled answers.
            steering = load_dials(agent, settings, run, step, calibration) if settings.eval == GREEDY else Dials(agent)
            agent = dataclasses.replace(agent, player=steering.player(max_error, search_cost))
            evaluator = Evaluator(agent, settings.method, settings.seed, settings.eval)
            rows = evaluator.transcripts(inputs, progress, over_search)
        if judge:
            judge.add_verdicts(rows)
        for row, question in zip(rows, questions, strict=True):
            row |= ({"seen": seen.role(question)} if seen else {}) | {"fingerprint": mark}

        summary: dict[str, Any] = {"format_version": FORMAT_VERSION, **_results(rows), "overlap": overlap, "step": step}
        summary |= _measured(settings, weights) | {"over_search": over_search, "judge": judge and judge.model, **dials}
        summary |= {"run": run and str(run.path), "fingerprint": digest(fingerprint), "identity": fingerprint}
        summary["rollouts_sha256"] = digest(rows)
        write_records(transcripts_of(output), rows)
        write_atomically(output, json.dumps(summary | {"config": shareable(settings.config).to_dict()}, indent=2))
        progress.unlink(missing_ok=True)
    return summary


def _finished_rows(output: Path, fingerprint: Fingerprint) -> list[Row]:
    """Returns the saved rows of the very same evaluation, so that adding a judge samples nothing again."""
    if not output.exists():
        return []
    try:
        result = read_result(output)
    except InputError as error:
        log.info("Sampling again: %s.", error)
        return []
    if result.summary["fingerprint"] != digest(fingerprint):
        changes = identity.differences(result.summary.get("identity", fingerprint), fingerprint)
        log.info("Sampling again: %s.", "; ".join(changes) or f"{output} was made by other code")
        return []
    added = ("verdicts", "seen", "fingerprint")
    return [{key: value for key, value in row.items() if key not in added} for row in result.rows]


def _finds_the_same(rows: Sequence[Row], settings: Settings, model: Path | None, retriever: Retriever) -> bool:
    """Returns whether the rows' searches still find the same. A fingerprint only spot-checks a server or a tool."""
    searches = [search for row in rows for search in row["searches"]]
    if not (searches and (settings.retrieval.url or settings.retrieval.tool)):
        return True
    env = assembly.make_environment(settings, model)
    found = retriever.search([search["query"] for search in searches], env.top_k)
    shown = (env.result(passages, search["query"]).search for passages, search in zip(found, searches, strict=True))
    return all(
        new and list(map(dataclasses.asdict, new.passages)) == list(old["passages"])
        for new, old in zip(shown, searches, strict=True)
    )


def _overlap(seen: Seen | None, inputs: Inputs) -> dict[str, dict[str, int]] | None:
    """Counts each input's training and validation questions. It returns None if the model has no record of them."""
    if seen is None:
        log.info("This model has no record of its training questions, so overlap with them is not checked.")
        return None
    counts = {}
    for name, questions in inputs.items():
        roles = Counter(map(seen.role, questions))
        counts[name] = {role: roles[role] for role in ("training", "validation")}
        for role in filter(roles.get, counts[name]):
            log.warning("%d of the %d questions of %s are %s questions.", roles[role], len(questions), name, role)
    return counts


def _measured(settings: Settings, weights: str) -> dict[str, Any]:
    """Returns what was measured, for the reader of a result."""
    retrieval = vars(settings.retrieval) | {"url": settings.retrieval.url and hide_keys(settings.retrieval.url)}
    limits = {path[len("rollout.") :]: settings[path] for path in fields_with(Rule.EXPORTED) if "rollout." in path}
    precision = {"dtype": resolve_dtype(settings.model.dtype), "cache_dtype": settings.rollout.cache_dtype}
    return {
        "model": {"name": settings.model.name, "sha256": weights, **precision},
        "prompt": vars(settings.prompt),
        "index": retrieval | {"sha256": identity.index_digest(settings.retrieval)},
        "decoding": {**vars(settings.eval), "seed": settings.seed, "engine": settings.rollout.engine, **limits},
        "version": importlib.metadata.version("boundary-jax"),
    }


def _results(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    results, intervals, curves = {}, {}, {}
    for name, part in by_input(rows).items():
        found = estimates(part)
        values = {metric: None if math.isnan(e.value) else e.value for metric, e in found.items()}
        results[name] = {"questions": len(part), **values}
        intervals[name] = {metric: None if math.isnan(e.low) else [e.low, e.high] for metric, e in found.items()}
        if len(known := drafts(part)):
            curve = risk_coverage_curve(known.confidence, known.right)
            shown = curve.groupby(np.ceil(curve.coverage * _CURVE_POINTS)).last()
            curves[name] = {"area": area_under_risk_coverage(curve), **shown.to_dict("list")}
    return {"results": results, "intervals": intervals, "risk_coverage": curves}
