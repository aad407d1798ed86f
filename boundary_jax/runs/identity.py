"""Work is reused only under one fingerprint of all that shapes it. This module makes them, and explains a difference.

A fingerprint is JSON. It holds settings by their dotted paths, and a digest for each named content.
A `file.py:name` is recorded without its folder, since the file may move.
"""

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from os.path import basename
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from boundary_jax import schema
from boundary_jax.cache import cache_folder
from boundary_jax.config import leaves, shareable
from boundary_jax.data.questions import question_record
from boundary_jax.data.sources import parse_source, source_files
from boundary_jax.digests import digest, file_digest, files_digest, package_digest
from boundary_jax.model.huggingface import find_model, model_files
from boundary_jax.model.weights import resolve_dtype
from boundary_jax.retrieval import sources
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rewards.method import Method, StagedMethod, shapes_rollouts
from boundary_jax.rules import Rule
from boundary_jax.runs.folder import RunFolder, read_json, run_with_weights
from boundary_jax.runs.policy import exported_state, model_folder
from boundary_jax.runs.settings import Settings
from boundary_jax.runs.user_code import source_digests
from boundary_jax.schema import CRITIC_FIELDS, QUESTION_FIELDS, START, fields_with
from boundary_jax.training.checkpoints import saved_steps
from boundary_jax.trajectory import Question

Fingerprint = dict[str, dict[str, Any]]
Inputs = Mapping[str, Sequence[Question]]

_PROBES = 64


def fingerprint(settings: Mapping[str, Any], contents: Mapping[str, Any]) -> Fingerprint:
    """Returns the fingerprint of these settings and contents, whose values must be JSON-serialisable."""
    return {
        "settings": {path: list(v) if isinstance(v, tuple) else v for path, v in sorted(settings.items())},
        "contents": {name: digest(content) for name, content in sorted(contents.items())},
    }


def differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Returns a phrase for each change. A content that only one of them has is not known to have changed."""
    was, now = old["settings"], new["settings"]
    changes = [
        f"{path} was {was.get(path)!r:.60} and is now {now.get(path)!r:.60}"
        for path in was | now
        if was.get(path) != now.get(path) and (path in was or now[path] != [])  # A later field may be empty.
    ]
    contents = new["contents"].items()
    return changes + [f"the content of {name} differs" for name, v in contents if old["contents"].get(name, v) != v]


def of_training(settings: Settings, questions: Inputs, retriever: Retriever) -> Fingerprint:
    """Returns the fingerprint of all that must stay the same when a run is resumed."""
    # An id may come from the name of its file, which may change.
    # Test questions shape training only by what they remove from the others.
    contents = {
        field: [(q.text, q.golds, q.supporting_titles, *map(astuple, q.evidence)) for q in questions[field]]
        for field in ("data.train", "data.eval")
    }
    searched = _searched(settings.retrieval, questions["data.train"], retriever)
    return fingerprint(_training_values(settings.config, settings.method), contents | searched | _code(settings.config))


def of_origins(settings: Settings) -> Fingerprint:
    """Fingerprints the weights that a run begins from. A run may outlive them, but a sweep must notice a change."""
    contents = {}
    for field in ("model.name", "frozen.model"):
        if settings.config[field] not in (None, "", START):
            if run := run_with_weights(settings[field]):
                contents[field] = weights_digest(run.start, run, max(saved_steps(run.checkpoints), default=0))
            else:
                contents[field] = weights_digest(find_model(settings[field]))
    return fingerprint({}, contents)


def of_evaluation(
    settings: Settings, run: RunFolder | None, step: int, weights: str, inputs: Inputs, retriever: Retriever
) -> Fingerprint:
    """Returns the fingerprint of all that decides an evaluation's rows. `weights` is the model's digest."""
    shaping = ("method.", *fields_with(Rule.EVALUATED, Rule.EXPORTED))
    values = {path: value for path, value in _values(settings.config).items() if path.startswith(shaping)}
    contents = {
        "the model": weights,
        "the method's state": _state(settings, run, step),
        "the questions": [[name, list(map(question_record, part))] for name, part in inputs.items()],
        "boundary_jax": package_digest(),
    }
    searched = _searched(settings.retrieval, [question for part in inputs.values() for question in part], retriever)
    values |= {"step": step, "model.dtype": resolve_dtype(settings.model.dtype)}
    return fingerprint(values, contents | searched | _code(settings.config))


def of_calibration(
    settings: Settings, run: RunFolder | None, step: int, probes: Sequence[str], retriever: Retriever | None
) -> Fingerprint:
    """Returns the fingerprint of what makes an agent answer as it does, apart from rounding."""
    method = settings.method if not run or run.shapes_rollouts() else None
    is_shaped = method is not None and shapes_rollouts(method)
    shaping = (*fields_with(Rule.EXPORTED), *CRITIC_FIELDS, "rollout.prefill", *["method."] * is_shaped)
    values = {path: value for path, value in _values(settings.config).items() if path.startswith(shaping)}
    contents = {
        "the model": model_digest(settings, run, step),
        "the method's state": _state(settings, run, step),
        **(_code(settings.config) if is_shaped else {}),
    }
    if retriever is not None:
        contents |= _searched(settings.retrieval, [Question("", text, ()) for text in probes], retriever)
    return fingerprint(values | {"step": step}, contents)


def model_digest(settings: Settings, run: RunFolder | None, step: int) -> str:
    """Identifies the weights. Those behind a chat endpoint are known only by its address and their name."""
    model = model_folder(settings, run)
    return weights_digest(model, run, step) if model else digest([settings.rollout.urls, settings.model.name])


def weights_digest(model: Path, run: RunFolder | None = None, step: int = 0) -> str:
    return files_digest([*model_files(model), *(_checkpoint_files(run, step, "weights") if run else ())])


def index_digest(where: schema.Retrieval) -> str | None:
    """Returns None for a server or a tool, whose passages cannot be listed."""
    if where.url or where.tool:
        return None
    return sources.fingerprint(corpus=where.corpus, index=where.index, cache=cache_folder())


def format_1_differences(run: RunFolder, settings: Settings) -> list[str]:
    """Compares with a run of format 1, which recorded the digests of whole files and nothing of servers or code."""

    def recorded(config: ConfigDict, digests: Mapping[str, list[str]]) -> Fingerprint:
        contents: dict[str, Any] = {"retrieval": list(map(basename, digests["retrieval"]))}
        for field, use in QUESTION_FIELDS.items():
            columns = [parse_source(source, use).columns for source in config[field]]
            listed = config[field] or use != "test"  # A world's test questions were not.
            contents[field] = [digests[field] if listed else [], list(filter(None, columns))]
        return fingerprint(_training_values(config, settings.method), contents)

    digests = {
        field: [file_digest(path) for source in settings[field] for path in source_files(source, use)]
        for field, use in QUESTION_FIELDS.items()
    }
    digests["retrieval"] = list(filter(None, [index_digest(settings.retrieval) or settings.retrieval.tool]))
    return differences(recorded(run.config(), read_json(run.path / "inputs.json")), recorded(settings.config, digests))


def _values(config: ConfigDict) -> dict[str, Any]:
    return dict(leaves(shareable(config))) | {"method.path": basename(config.method.path)}


def _training_values(config: ConfigDict, method: Method) -> dict[str, Any]:
    values, observe = _values(config), type(method).observe
    switches_on_time = observe is StagedMethod.observe and config.method.get("switch_step") is not None
    if observe is Method.observe or switches_on_time:
        del values["validation.every"]  # The method reads no validation score.
    free = [*fields_with(Rule.RESUMABLE, Rule.RETRIEVER), *QUESTION_FIELDS]  # Files are compared by their content.
    return {path: value for path, value in values.items() if path not in free}


def _code(config: ConfigDict) -> dict[str, Any]:
    contents: dict[str, Any] = {}
    for field in filter(config.__getitem__, fields_with(Rule.CODE)):
        own, packaged = source_digests(config[field])
        contents |= {f"{name} ({field})": value for name, value in own.items()}
        # With the version in its name, an edit to the rewards is a difference and an upgrade is not.
        version = importlib.metadata.version("boundary-jax")
        contents |= {f"{name} ({version})": value for name, value in packaged.items()}
    return contents


def _searched(retrieval: schema.Retrieval, questions: Sequence[Question], retriever: Retriever) -> dict[str, Any]:
    """Identifies an index by its passages, and a server or a tool by what it finds for some of the questions."""
    if index := index_digest(retrieval):
        return {"retrieval": [index, sources.has_old_words(retrieval.index)]}
    queries = [question.text for question in questions[:: -(-len(questions) // _PROBES) or 1]]
    found = [[(p.title, p.text) for p in hits] for hits in retriever.search(queries, retrieval.top_k)]
    return {"retrieval": [basename(retrieval.tool or ""), found]}


def _state(settings: Settings, run: RunFolder | None, step: int) -> object:
    return files_digest(_checkpoint_files(run, step, "method")) if run else exported_state(settings)


def _checkpoint_files(run: RunFolder, step: int, item: str) -> list[Path]:
    return sorted(path for path in (run.checkpoints / str(step) / item).rglob("*") if path.is_file())
