"""A config is checked and resolved here, once, into the typed settings that the rest of a command reads."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from boundary_jax.config import FROM_EXPORT, leaves, make_method, unknown_field, with_overrides
from boundary_jax.configs import base
from boundary_jax.data.sources import absolute_source
from boundary_jax.errors import InputError
from boundary_jax.prompts import TEMPLATES, resolve_template
from boundary_jax.protocol import PROTOCOLS, TagProtocol
from boundary_jax.rewards.method import Method
from boundary_jax.rules import Rule, check_value
from boundary_jax.runs.folder import RunFolder
from boundary_jax.schema import FIELDS, QUESTION_FIELDS, START, Schema, fields_with
from boundary_jax.world.folder import world_folder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Schema):
    """In resolved settings, paths are absolute, prompts are text, and a generated world has supplied what was unset."""

    config: ConfigDict  # This is the same without the world's files, and is what a run saves.

    @functools.cached_property
    def method(self) -> Method:
        """Builds the method on first use, since an agent can answer without importing a user's code."""
        return make_method(self.config)

    @functools.cached_property
    def protocol(self) -> TagProtocol:
        """Returns the protocol, with the config's result format, hint and abstentions."""
        own = {name: getattr(self.prompt, name) for name in ("result", "passage", "hint", "abstentions")}
        changes: Any = {name: value for name, value in own.items() if value is not None}
        return dataclasses.replace(PROTOCOLS[self.prompt.protocol], **changes)

    def __getitem__(self, path: str) -> Any:
        return operator.attrgetter(path)(self)

    def require(self, *paths: str) -> None:
        for path in paths:
            if not self[path]:
                raise InputError(f"{path} is not set; pass --config.{path}=...")


def resolve(config: ConfigDict, run: RunFolder | None = None) -> Settings:
    """Checks a config and returns its settings, with no weights or JAX. A `run` supplies its copy of a world."""
    for path, value in leaves(config):
        if path in FIELDS:
            check_value(path, value, FIELDS[path])
        elif path != FROM_EXPORT and not path.startswith("method."):
            raise unknown_field(path, list(FIELDS))
    config = with_overrides(config, _portable(config))
    settings = _typed(config, config)
    _check_together(settings)
    return settings if settings.world.seed is None else _typed(with_overrides(config, _world(settings, run)), config)


def for_reading(saved: ConfigDict, overridden: Collection[str]) -> ConfigDict:
    """Returns a run's config without its servers, which are gone or busy, and without a retriever that is replaced."""
    replaced = set(overridden) & (set(fields_with(Rule.RETRIEVER)) - {"retrieval.encoder"})
    defaults, reset = base.defaults(), fields_with(Rule.SERVERS, *[Rule.RETRIEVER] * bool(replaced))
    return with_overrides(saved, {path: defaults[path] for path in reset})


def saved_settings(run: RunFolder) -> Settings:
    """Returns the settings of a run that is only read. What it searched, which may be gone, is left unset."""
    return resolve(for_reading(run.config(), fields_with(Rule.RETRIEVER)), run)


def _typed(filled: ConfigDict, given: ConfigDict) -> Settings:
    values: Any = {
        name: type(default)(**filled[name]) if isinstance(filled[name], ConfigDict) else filled[name]
        for name, default in vars(Schema()).items()
    }
    return Settings(**values, config=given)


def _portable(config: ConfigDict) -> dict[str, Any]:
    """Returns the values that make the config mean the same from any directory."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().resolve())

    changes: dict[str, Any] = {
        path: [absolute_source(str(source), use) for source in config[path]] for path, use in QUESTION_FIELDS.items()
    }
    if config.retrieval.corpus:
        changes["retrieval.corpus"] = absolute_source(config.retrieval.corpus, "corpus")
    if config.retrieval.index:
        changes["retrieval.index"] = absolute(config.retrieval.index)
    for path in ("model.name", "retrieval.encoder", "frozen.model"):  # Each is a folder, or else a name on the hub.
        is_served = path == "model.name" and config.rollout.engine == "openai"  # The endpoint knows it by this name.
        if not is_served and config[path] not in (None, "", START) and Path(config[path]).expanduser().is_dir():
            changes[path] = absolute(config[path])
    for path in fields_with(Rule.CODE):
        file, _, name = (config.get(path) or "").rpartition(":")
        if file.endswith(".py"):
            changes[path] = f"{absolute(file)}:{name}"
    for path in ("prompt.search", "prompt.no_search"):
        changes[path] = resolve_template(config[path])
        names = [name for name, text in TEMPLATES.items() if text == changes[path]]
        if names and not any(config.prompt.protocol in name for name in names):
            raise InputError(f"{path} is {names[0]!r}, which is not written for the {config.prompt.protocol} protocol")
    return changes


def _check_together(settings: Settings) -> None:
    rollout = settings.rollout
    settings.protocol  # noqa: B018 - Building it checks it.
    if rollout.engine != "jax":
        settings.require("rollout.urls")
    if rollout.overlap and rollout.engine != "sglang":
        raise InputError("rollout.overlap needs rollout.engine=sglang")
    if (settings.batching.row_tokens or math.inf) < rollout.context_tokens:
        raise InputError(f"batching.row_tokens must hold a whole rollout, of up to {rollout.context_tokens} tokens")
    if settings.config.method.get("path", "").startswith("boundary_jax."):
        make_method(settings.config)


def _world(settings: Settings, run: RunFolder | None) -> dict[str, Path]:
    """Returns where the world has, or will have, the questions, corpus and model that are unset."""
    assert settings.world.seed is not None
    data, model = (run.world, run.start) if run else (world_folder(settings.world.seed, p) for p in ("data", "model"))
    files = {path: data / f"{use}.jsonl" for path, use in QUESTION_FIELDS.items()} | {"model.name": model}
    files |= {} if settings.retrieval.is_set else {"retrieval.corpus": data / "corpus.jsonl"}
    return {path: file for path, file in files.items() if not settings[path]}
