"""boundary-jax sweep --output=DIR [--configs=A,B] [--seeds=1,2,3] [--config.FIELD=VALUE ...]

Trains each config's world variant on each seed's world, tests it, and writes its report, tables and plots.
The same command resumes. A config may have overrides of its own, as in "bapo method.alpha=0.2"."""

import io
import os
from pathlib import Path

from absl import flags

from boundary_jax.cli.arguments import override, parse_flags, split_overrides
from boundary_jax.config import load_config, packaged_configs
from boundary_jax.runs.outputs import adopt, check_by_receipt, write_with_receipt
from boundary_jax.runs.sweep import has_format_1, sweep

_WRITTEN = ("scores.csv", "tables.md", "training.png", "overview.png", "sensitivity.png")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The folder for runs, tables and plots.", flag_values=values, required=True)
    flags.DEFINE_list(
        "configs", None, "Names or files. Default: the papers', and their sensitivity sweeps.", flag_values=values
    )
    flags.DEFINE_list("seeds", "1,2,3", "Each makes a world, and seeds its runs.", flag_values=values)
    flags.DEFINE_integer("workers", os.cpu_count(), "Processes, of about 1.5 GB each.", 1, flag_values=values)
    flags.DEFINE_bool("examples", False, "Also print a few test rollouts.", flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    own, shared = split_overrides(values, arguments)
    parse_flags(values, own)
    if not values.seeds or not all(seed.isdecimal() for seed in values.seeds):
        raise flags.Error("--seeds takes whole numbers from 0, with commas")
    from boundary_jax.analysis import comparison, sweep_plots
    from boundary_jax.analysis.claims import SENSITIVITY
    from boundary_jax.analysis.report import write_report

    everything = [name for name in packaged_configs() if name not in ("joint", "counterfactual")]
    everything += [f"{name} {field}={value}" for name, field, others in SENSITIVITY for value in others]
    configs = {}
    for name in filter(None, values.configs or everything):
        source, *changes = name.split()
        configs[name] = load_config(f"{source.removesuffix(':world')}:world")
        override(configs[name], [*shared, *(f"--config.{change}" for change in changes)])

    output = Path(values.output).expanduser()
    for path in map(output.joinpath, _WRITTEN):
        if path.is_file() and has_format_1(output):  # Such a sweep left no receipts.
            adopt(path, "sweep")
        check_by_receipt(path, "sweep")
    runs = sweep(configs, sorted(set(map(int, values.seeds))), output, values.workers, write_report)
    scores = comparison.score_table(runs)
    contents: list[str | bytes] = [scores.round(3).to_csv(), comparison.document(runs, scores)]
    figures = sweep_plots.training_curves(runs), sweep_plots.overview(scores), sweep_plots.sensitivity(runs, scores)
    for figure in figures:
        figure.savefig(image := io.BytesIO(), format="png")
        contents.append(image.getvalue())
    for name, content in zip(_WRITTEN, contents, strict=True):
        write_with_receipt(output / name, "sweep", content)
    if values.examples:
        print(comparison.examples(runs), end="\n\n")
    print(comparison.overall(scores), comparison.by_class(scores), f"Tables and plots are in {output}.", sep="\n\n")
