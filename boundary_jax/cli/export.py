"""boundary-jax export --workdir=DIR --output=OUT

Writes a run's weights, with LoRA merged, as a folder that transformers loads."""

from pathlib import Path

from absl import flags

from boundary_jax.cli.arguments import define_run_flags, parse_flags
from boundary_jax.runs.folder import RunFolder


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values, required=True)
    flags.DEFINE_string("output", None, "A new or empty folder.", flag_values=values, required=True)
    flags.DEFINE_enum(
        "dtype",
        "float32",
        ["float32", "bfloat16"],
        "bfloat16 is half the size, but rounds small updates away.",
        flag_values=values,
    )


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    parse_flags(values, arguments)
    from boundary_jax.runs.export import export

    step = export(RunFolder(values.workdir), Path(values.output).expanduser(), values.step, values.dtype)
    print(f"Wrote step {step} to {values.output}.")
