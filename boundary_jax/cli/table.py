"""boundary-jax table RESULT.json [RESULT.json ...] [--format=text|markdown|latex|csv]

Scores the rollouts that `eval` or `score` saved, with 95% intervals, and each later one's paired difference."""

from absl import flags

from boundary_jax.cli.arguments import parse_flags


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_enum("format", "text", ["text", "markdown", "latex", "csv"], "How to write it.", flag_values=values)
    flags.DEFINE_list("metrics", None, "Which to show. Default: the papers'.", flag_values=values)
    flags.DEFINE_bool("questions", False, "Show a row for each question instead.", flag_values=values)
    paper = "Set the results, GRPO's and then the method's, beside this paper's."
    flags.DEFINE_enum("paper", None, ["bapo", "saas", "akbe"], paper, flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    paths: list[str] = []
    parse_flags(values, arguments, paths)
    if not paths or (values.paper and len(paths) != 2):
        raise flags.Error("pass the files that `eval` wrote; with --paper, GRPO's and then the method's")
    from boundary_jax.analysis import tables
    from boundary_jax.analysis.names import short_names
    from boundary_jax.analysis.reproduction import reproduction
    from boundary_jax.evaluation.results import read_any_result, read_result

    results = dict(zip(short_names(paths), map(read_result if values.paper else read_any_result, paths), strict=True))
    if values.paper:
        grpo, method = results.values()
        print(reproduction(values.paper, grpo, method, values.format))
        return
    table = tables.question_table(results) if values.questions else tables.metric_table(results, values.metrics or ())
    print(tables.render(table, values.format))
