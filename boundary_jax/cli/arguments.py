"""This module parses flags, and applies `--config.FIELD=VALUE` overrides to the config that the flags name."""

import re
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from boundary_jax.config import imported, leaves, load_config, unknown_field
from boundary_jax.errors import InputError
from boundary_jax.rules import marks_by_path
from boundary_jax.runs.folder import RunFolder, Step
from boundary_jax.runs.parent import Parent, parse_step
from boundary_jax.runs.settings import Settings, for_reading, resolve
from boundary_jax.schema import FIELDS

_OVERRIDE = re.compile(r"--?(no)?config\.(?P<path>[^=]*)(=(?P<value>.*))?", re.DOTALL)


def define_config_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "config",
        None,
        "A packaged name (grpo, bapo, saas, akbe, joint, or a baseline) or a Python file, with an optional variant, as "
        "in bapo:small; or an export's folder. Override its fields as in --config.steps=20.",
        flag_values=values,
    )


def define_run_flags(values: flags.FlagValues, required: bool = False) -> None:
    flags.DEFINE_string("workdir", None, "A run's folder.", flag_values=values, required=required)
    about = "A checkpoint's number, or `best` by validation. 0 is before RL. Default: the latest."
    flags.DEFINE(_StepParser(), "step", None, about, values, flags.ArgumentSerializer())


class _StepParser(flags.ArgumentParser):
    def parse(self, argument: str) -> Step:
        return parse_step(argument)


def define_calibration_flag(values: flags.FlagValues) -> None:
    about = "The calibration's file. Default: the run's or the export's own."
    flags.DEFINE_string("calibration", None, about, flag_values=values)


def define_dial_flags(values: flags.FlagValues) -> None:
    error = "Abstain so that at most this share of the given answers is wrong. It needs `calibrate`."
    flags.DEFINE_float("max_error", None, error, flag_values=values)
    flags.DEFINE_float("search_cost", None, "What one search costs, in right answers.", flag_values=values)
    define_calibration_flag(values)


def dials_of(values: flags.FlagValues) -> dict[str, Any]:
    return {name: values[name].value for name in ("max_error", "search_cost", "calibration")}


def check_output(output: str, inputs: Sequence[str]) -> Path:
    """Refuses, before the work is done, a file that could not or should not be written."""
    path = Path(output).expanduser().resolve()
    if path.is_dir():
        raise InputError(f"--output {output} is a folder; name a file")
    if path in (Path(name).expanduser().resolve() for name in inputs):
        raise InputError(f"--output {output} would overwrite the input")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def parse_flags(values: flags.FlagValues, arguments: Sequence[str], positional: list[str] | None = None) -> None:
    """Parses the flags. Other arguments go into `positional`, or are refused if that is None."""
    extra = values(["boundary-jax", *arguments])[1:]
    if positional is not None:
        positional += extra
    elif extra:
        raise flags.Error(f"unexpected argument {extra[0]!r}; flags are written --name=value")


def split_overrides(values: flags.FlagValues, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the command's own arguments, and the `--config.FIELD` ones."""
    own, overrides = list[str](), list[str]()
    remaining = values.read_flags_from_files(list(arguments))
    while remaining:
        argument = remaining.pop(0)
        field = _OVERRIDE.fullmatch(argument)
        if field and field["value"] is None and remaining and not remaining[0].startswith("--"):
            argument += f"={remaining.pop(0)}"
        (overrides if field else own).append(argument)
    return own, overrides


def parse_config(values: flags.FlagValues, arguments: Sequence[str], positional: list[str] | None = None) -> ConfigDict:
    """Parses the flags, and returns `--config`, or else the config saved in `--workdir`, with its overrides."""
    own, overrides = split_overrides(values, arguments)
    parse_flags(values, own, positional)
    if values.config:
        config = load_config(values.config)
    elif "from" in values and values["from"].value:
        config = Parent.named(values["from"].value).run.config()
    elif run := named_run(values):
        config = run.config()
        if "step" in values:  # The command only reads the run.
            config = for_reading(config, [field["path"] for field in map(_OVERRIDE.fullmatch, overrides) if field])
    else:
        raise flags.Error("pass --config" + (" or --workdir" if "workdir" in values else ""))
    override(config, overrides)
    return config


def named_run(values: flags.FlagValues) -> RunFolder | None:
    return RunFolder(values.workdir) if "workdir" in values and values.workdir else None


def parse_settings(values: flags.FlagValues, arguments: Sequence[str], positional: list[str] | None = None) -> Settings:
    """Parses the flags into resolved settings, for a command that does not train."""
    config = parse_config(values, arguments, positional)
    if "step" in values and values.step is not None and not values.workdir:
        raise flags.Error("--step needs --workdir")
    return resolve(config, named_run(values))


def override(config: ConfigDict, overrides: Sequence[str]) -> None:
    fields, argv = dict(leaves(config)), ["boundary-jax"]
    for field in filter(None, map(_OVERRIDE.fullmatch, overrides)):
        path, value = field["path"], field["value"]
        if path not in fields:
            raise unknown_field(path, list(fields))
        is_list = isinstance(fields[path], tuple)
        if (value == "None" and _is_optional(config, path)) or (value == "" and is_list):
            config.update_from_flattened_dict({path: () if is_list else None})
            continue
        # A list's items are read as Python literals, which would mangle a path with a space or a comma.
        quote = is_list and value and not value.startswith(("(", "["))
        argv.append(f"--config.{path}={value!r}" if quote else field[0])
    values = flags.FlagValues()
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
    except config_flags.config_flags.UnsupportedOperationError as error:
        raise flags.Error(error) from error
    values(argv)


def _is_optional(config: ConfigDict, path: str) -> bool:
    known = FIELDS if path in FIELDS else marks_by_path(imported("method.path", config.method.path), "method.")
    return NoneType in known.get(path, ())
