"""boundary-jax sweep --output=DIR [--configs=A,B] [--seeds=1,2,3] [--config.FIELD=VALUE ...]

Trains each config's world variant on each seed's world, tests it, and writes tables and plots.
The same command resumes. A config may have overrides of its own, as in "bapo method.alpha=0.2"."""

import os
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from boundary_jax.cli.arguments import override, parse_flags, split_overrides
from boundary_jax.config import load_config, packaged_configs
from boundary_jax.data.jsonl import write_atomically
from boundary_jax.world.sweep import sweep


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The folder for runs, tables and plots.", flag_values=values, required=True)
    flags.DEFINE_list(
        "configs", None, "Names or files. Default: the papers', and their sensitivity sweeps.", flag_values=values
    )
    flags.DEFINE_list("seeds", "1,2,3", "Each makes a world, and seeds its runs.", flag_values=values)
    flags.DEFINE_integer("workers", os.cpu_count(), "Processes, of about 1.5 GB each.", 1, flag_values=values)
    flags.DEFINE_bool("examples", False, "Also print a few test rollouts.", flag_values=values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    own, shared = split_overrides(values, arguments)
    parse_flags(values, own)
    if not values.seeds or not all(seed.isdecimal() for seed in values.seeds):
        raise flags.Error("--seeds takes whole numbers from 0, with commas")
    from boundary_jax.analysis import comparison, sweep_plots
    from boundary_jax.analysis.claims import SENSITIVITY

    everything = [name for name in packaged_configs() if name not in ("joint", "counterfactual")]
    everything += [f"{name} {field}={value}" for name, field, others in SENSITIVITY for value in others]
    configs = {}
    for name in filter(None, values.configs or everything):
        source, *changes = name.split()
        configs[name] = load_config(f"{source.removesuffix(':world')}:world")
        override(configs[name], [*shared, *(f"--config.{change}" for change in changes)])

    output = Path(values.output).expanduser()
    runs = sweep(configs, sorted(set(map(int, values.seeds))), output, values.workers)
    scores = comparison.score_table(runs)
    write_atomically(output / "scores.csv", scores.round(3).to_csv())
    write_atomically(output / "tables.md", comparison.document(runs, scores))
    sweep_plots.training_curves(runs).savefig(output / "training.png")
    sweep_plots.overview(scores).savefig(output / "overview.png")
    sweep_plots.sensitivity(runs, scores).savefig(output / "sensitivity.png")
    if values.examples:
        print(comparison.examples(runs), end="\n\n")
    print(comparison.overall(scores), comparison.by_class(scores), f"Tables and plots are in {output}.", sep="\n\n")
