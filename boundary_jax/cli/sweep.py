"""boundary-jax sweep --output=DIR [--configs=A,B] [--seeds=1,2,3] [--config.FIELD=VALUE ...]

Trains each config with each seed, tests it, and writes its report, tables and plots. The same command resumes.
A config is [NAME=]CONFIG[:VARIANT] with any overrides of its own, as in "wary=bapo:small method.alpha=0.2".
The default variant is `world`, where each seed makes a world. Any other is tested on data.test."""

import io
import itertools
import os
from pathlib import Path

from absl import flags

from boundary_jax.cli.arguments import override, parse_flags, split_overrides
from boundary_jax.config import load_config, packaged_configs
from boundary_jax.configs import systems
from boundary_jax.runs.outputs import adopt, check_by_receipt, write_with_receipt
from boundary_jax.runs.sweep import has_format_1, is_on_world, sweep

_WRITTEN = ("scores.csv", "tables.md", "tables.tex")
_FIGURES, _IMAGE_FORMATS = ("training", "overview", "sensitivity"), ("png", "pdf")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The folder for runs, tables and plots.", flag_values=values, required=True)
    flags.DEFINE_list(
        "configs", None, "Names or files. Default: the papers', and their sensitivity sweeps.", flag_values=values
    )
    flags.DEFINE_list("seeds", "1,2,3", "Each seeds a run of every config.", flag_values=values)
    workers = "Processes, each on one CPU core. Default: all cores for worlds, and else one process on all devices."
    flags.DEFINE_integer("workers", None, workers, 1, flag_values=values)
    flags.DEFINE_bool("examples", False, "Also print a few test rollouts.", flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    own, shared = split_overrides(values, arguments)
    parse_flags(values, own)
    if not values.seeds or not all(seed.isdecimal() for seed in values.seeds):
        raise flags.Error("--seeds takes whole numbers from 0, with commas")
    from boundary_jax.analysis import comparison, sweep_plots
    from boundary_jax.analysis.claims import SENSITIVITY
    from boundary_jax.analysis.report import write_report

    everything = [name for name in packaged_configs() if name not in ("joint", "counterfactual", *systems.CONFIGS)]
    everything += [f"{name} {field}={value}" for name, field, others in SENSITIVITY for value in others]
    configs = {}
    for entry in filter(str.strip, values.configs or everything):
        first, *changes = entry.split()
        name, is_named, source = first.rpartition("=")
        if (name := name if is_named else " ".join(entry.split())) in configs:
            raise flags.Error(f"--configs has {name!r} twice")
        configs[name] = load_config(source := source if ":" in source else f"{source}:world")
        if source.endswith(":world"):
            configs[name].world.seed = 0  # A user's own `world` variant may leave it to the sweep.
        override(configs[name], [*shared, *(f"--config.{change}" for change in changes)])
    if len(on_world := set(map(is_on_world, configs.values()))) != 1:
        raise flags.Error("--configs must be all on generated worlds or all on real data, so that they can be compared")

    output = Path(values.output).expanduser()
    for path in map(output.joinpath, [*_WRITTEN, *(f"{name}.{kind}" for name in _FIGURES for kind in _IMAGE_FORMATS)]):
        if path.is_file() and has_format_1(output) and path.suffix not in (".tex", ".pdf"):  # It left no receipts.
            adopt(path, "sweep")
        check_by_receipt(path, "sweep")
    workers = values.workers or (os.process_cpu_count() or 1 if all(on_world) else 1)
    runs = sweep(configs, sorted(set(map(int, values.seeds))), output, workers, write_report)
    scores = comparison.score_table(runs)
    texts = scores.round(3).to_csv(), comparison.document(runs, scores), comparison.latex(scores)
    for name, text in zip(_WRITTEN, texts, strict=True):
        write_with_receipt(output / name, "sweep", text)
    figures = sweep_plots.training_curves(runs), sweep_plots.overview(scores), sweep_plots.sensitivity(runs, scores)
    for (name, figure), kind in itertools.product(zip(_FIGURES, figures, strict=True), _IMAGE_FORMATS):
        if figure:
            figure.savefig(image := io.BytesIO(), format=kind)
            write_with_receipt(output / f"{name}.{kind}", "sweep", image.getvalue())
        else:
            (output / f"{name}.{kind}").unlink(missing_ok=True)  # It would show an earlier sweep.
    shown = [comparison.overall(scores)]
    if comparison.has_truth(scores):
        shown = [*[comparison.examples(runs)] * values.examples, *shown, comparison.by_class(scores)]
    print(*shown, f"Tables and plots are in {output}.", sep="\n\n")
