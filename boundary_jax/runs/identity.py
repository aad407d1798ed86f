"""Work is reused only under one fingerprint of all that shapes it. This module makes them, and explains a difference.

A fingerprint is JSON. It holds settings by their dotted paths, and a digest for each named content.
"""

import importlib.metadata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from boundary_jax.cache import cache_folder
from boundary_jax.config import (
    CODE_FIELDS,
    EXPORTED_FIELDS,
    QUESTION_FIELDS,
    RETRIEVER_FIELDS,
    START,
    exported_state,
    leaves,
    make_method,
    shareable,
)
from boundary_jax.data.questions import question_record
from boundary_jax.data.sources import parse_source, source_files
from boundary_jax.digests import digest, file_digest, files_digest, package_digest
from boundary_jax.model.huggingface import find_model, model_files
from boundary_jax.model.weights import resolve_dtype
from boundary_jax.retrieval import sources
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rewards.method import Method, StagedMethod
from boundary_jax.runs.folder import RunFolder
from boundary_jax.training.checkpoints import saved_steps
from boundary_jax.trajectory import Question
from boundary_jax.runs.user_code import source_digests

Fingerprint = dict[str, dict[str, Any]]
Inputs = Mapping[str, Sequence[Question]]

# These fields, or sections, say how long and where a run goes on, and leave the experiment as it is.
_FREE_TO_CHANGE = (
    "steps", "token_budget", "wandb.", "mesh.", "checkpoint.", "eval.", "model.remat", "rollout.concurrency",
    "rollout.urls", "rollout.weights_folder", "rollout.server_wait", "rollout.max_logprob_gap",
    "rollout.engine", "batching.row_tokens", "batching.rows_per_device", "batching.head_chunk", "model.fused_attention",
)  # fmt: skip
_LOCATIONS = (*QUESTION_FIELDS, *RETRIEVER_FIELDS)  # Files may move, so their content is compared and not their path.
_EVALUATED = (
    *EXPORTED_FIELDS, "seed", "eval.", "method.", "model.lora_", "rollout.engine", "rollout.cache_dtype",
)  # fmt: skip
_PROBES = 64


def fingerprint(settings: Mapping[str, Any], contents: Mapping[str, Any]) -> Fingerprint:
    """Every value must be fit for JSON."""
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
        if was.get(path) != now.get(path)
    ]
    contents = new["contents"].items()
    return changes + [f"the content of {name} differs" for name, v in contents if old["contents"].get(name, v) != v]


def of_training(given: ConfigDict, config: ConfigDict, questions: Inputs, retriever: Retriever) -> Fingerprint:
    """Returns what a resumed run must share with its beginning. `config` is `given` with a world's files filled in."""
    # An id may come from the name of its file, which may change.
    contents = {field: [(q.text, q.golds, q.supporting_titles) for q in part] for field, part in questions.items()}
    searched = _searched(config, questions["data.train"], retriever)
    return fingerprint(_training_settings(given, make_method(given)), contents | searched | _code(config))


def of_origins(config: ConfigDict) -> Fingerprint:
    """Returns the weights that a run begins from. It may outlive them, but in a sweep it stands for them."""
    contents = {}
    for field in ("model.name", "frozen.model"):
        if config[field] not in (None, "", START):
            run = RunFolder(config[field])
            if run.start.is_dir():
                contents[field] = weights_digest(run.start, run, max(saved_steps(run.checkpoints), default=0))
            else:
                contents[field] = weights_digest(find_model(config[field]))
    return fingerprint({}, contents)


def of_evaluation(
    config: ConfigDict, run: RunFolder | None, step: int, weights: str, inputs: Inputs, retriever: Retriever
) -> Fingerprint:
    """Returns all that decides an evaluation's rows. `weights` is their digest."""
    settings = {path: value for path, value in _settings(config).items() if path.startswith(_EVALUATED)}
    state = files_digest(_checkpoint_files(run, step, "method")) if run else exported_state(config)
    contents = {
        "the model": weights,
        "the method's state": state,
        "the questions": [[name, list(map(question_record, part))] for name, part in inputs.items()],
        "boundary_jax": package_digest(),
    }
    searched = _searched(config, [question for part in inputs.values() for question in part], retriever)
    settings |= {"step": step, "model.dtype": resolve_dtype(config.model.dtype)}
    return fingerprint(settings, contents | searched | _code(config))


def weights_digest(model: Path, run: RunFolder | None = None, step: int = 0) -> str:
    return files_digest([*model_files(model), *(_checkpoint_files(run, step, "weights") if run else ())])


def index_digest(config: ConfigDict) -> str | None:
    """Returns None for a server or a tool, whose passages cannot be listed."""
    where = config.retrieval
    if where.url or where.tool:
        return None
    return sources.fingerprint(corpus=where.corpus, index=where.index, cache=cache_folder())


def format_1_differences(run: RunFolder, given: ConfigDict, config: ConfigDict) -> list[str]:
    """Compares with a run of format 1, which recorded the digests of whole files and nothing of servers or code."""
    method = make_method(given)

    def recorded(settings: ConfigDict, digests: Mapping[str, list[str]]) -> Fingerprint:
        contents: dict[str, Any] = {"retrieval": list(map(_unplaced, digests["retrieval"]))}
        for field, use in QUESTION_FIELDS.items():
            columns = [parse_source(source, use).columns for source in settings[field]]
            listed = settings[field] or use != "test"  # A world's test questions were not.
            contents[field] = [digests[field] if listed else [], list(filter(None, columns))]
        return fingerprint(_training_settings(settings, method), contents)

    digests = {
        field: [file_digest(path) for source in config[field] for path in source_files(source, use)]
        for field, use in QUESTION_FIELDS.items()
    }
    digests["retrieval"] = list(filter(None, [index_digest(config) or config.retrieval.tool]))
    return differences(recorded(run.config(), run.format_1_inputs()), recorded(given, digests))


def _settings(config: ConfigDict) -> dict[str, Any]:
    return dict(leaves(shareable(config))) | {"method.path": _unplaced(config.method.path)}


def _training_settings(config: ConfigDict, method: Method) -> dict[str, Any]:
    settings, observe = _settings(config), type(method).observe
    switches_on_time = observe is StagedMethod.observe and config.method.get("switch_step") is not None
    if observe is Method.observe or switches_on_time:
        del settings["validation.every"]  # The method reads no validation score.
    return {path: value for path, value in settings.items() if not path.startswith(_FREE_TO_CHANGE + _LOCATIONS)}


def _unplaced(path: str) -> str:
    """Returns `file.py:name` without its folder, since the file may move."""
    return Path(path).name


def _code(config: ConfigDict) -> dict[str, Any]:
    contents: dict[str, Any] = {}
    for field in filter(config.__getitem__, CODE_FIELDS):
        own, packaged = source_digests(config[field])
        contents |= {f"{name} ({field})": value for name, value in own.items()}
        # With the version in its name, an edit to the rewards is a difference and an upgrade is not.
        version = importlib.metadata.version("boundary-jax")
        contents |= {f"{name} ({version})": value for name, value in packaged.items()}
    return contents


def _searched(config: ConfigDict, questions: Sequence[Question], retriever: Retriever) -> dict[str, Any]:
    """An index is known by its passages. A server or a tool is known by what it finds for some of the questions."""
    if index := index_digest(config):
        return {"retrieval": [index, sources.has_old_words(config.retrieval.index)]}
    queries = [question.text for question in questions[:: -(-len(questions) // _PROBES)]]
    found = [[(p.title, p.text) for p in hits] for hits in retriever.search(queries, config.retrieval.top_k)]
    return {"retrieval": [_unplaced(config.retrieval.tool or ""), found]}


def _checkpoint_files(run: RunFolder, step: int, item: str) -> list[Path]:
    return sorted(path for path in (run.checkpoints / str(step) / item).rglob("*") if path.is_file())
