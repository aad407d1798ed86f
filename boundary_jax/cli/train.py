"""boundary-jax train --config=CONFIG --workdir=DIR [--config.FIELD=VALUE ...]

Trains a search agent. The same command resumes the run, as does --workdir alone.
--from=RUN[:STEP] starts it as a fork of another run, whose config is then the default."""

from absl import flags
from tabulate import tabulate

from boundary_jax.cli.arguments import define_config_flag, parse_config
from boundary_jax.config import check_trainable
from boundary_jax.data.corpus import read_passages
from boundary_jax.data.sources import source_files
from boundary_jax.runs.settings import resolve
from boundary_jax.schema import QUESTION_FIELDS

_SHOWN = ("reward", "em", "f1", "tool_calls", "idk_rate", "reliability", "well_formed")


def define_flags(values: flags.FlagValues) -> None:
    define_config_flag(values)
    flags.DEFINE_string("workdir", None, "The run's folder.", flag_values=values, required=True)
    fork = "RUN[:STEP] to fork, with its optimiser, method's state and place in the data. STEP may be `best`."
    flags.DEFINE_string("from", None, fork, flag_values=values)
    flags.DEFINE_string("coordinator", None, "For several hosts: HOST:PORT of process 0.", flag_values=values)
    flags.DEFINE_integer("processes", 1, "How many hosts run this command.", lower_bound=1, flag_values=values)
    flags.DEFINE_integer("process", 0, "Which of them this is. Process 0 samples and logs.", 0, flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    check_trainable(config := parse_config(values, arguments))
    if bool(values.coordinator) != (values.processes > 1) or values.process >= values.processes:
        raise flags.Error("several hosts need --coordinator, --processes above 1, and a --process below that")
    if values.processes == 1:  # Importing JAX takes seconds, which a mistyped path should not have to wait for.
        given = resolve(config).config
        for field, use in QUESTION_FIELDS.items():
            for source in given[field]:
                source_files(source, use)
        if given.retrieval.corpus:
            read_passages(given.retrieval.corpus)

    from boundary_jax.api import train
    from boundary_jax.runs.hosts import join

    if values.coordinator:
        join(values.coordinator, values.processes, values.process)
    folder = train(config, values.workdir, fork_from=values["from"].value)
    if values.process != 0:
        return
    validated = {row["step"]: row for row in folder.metrics() if "eval/em" in row}
    steps = {"before": 0, "best": folder.best_step(), "after": max(validated)}
    table = [(name, *(validated[step][f"eval/{name}"] for step in steps.values())) for name in _SHOWN]
    headers = ("validation, greedy", *(f"{name} (step {step})" for name, step in steps.items()))
    print(tabulate(table, headers, floatfmt=".3f"))
    print(f"The report is {folder.report}")
