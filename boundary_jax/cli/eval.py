"""boundary-jax eval (--workdir=DIR | --config=CONFIG) --input=SOURCE --output=OUT.json

Scores a run's weights, an export, or the config's Hugging Face model as it is, decoding as config.eval says.
Every rollout goes in OUT.rollouts.jsonl. The same command resumes."""

from absl import flags

from boundary_jax.cli.arguments import (
    check_output,
    define_config_flag,
    define_dial_flags,
    define_run_flags,
    dials_of,
    named_run,
    parse_settings,
)
from boundary_jax.data.questions import read_questions
from boundary_jax.data.sources import source_files, source_name
from boundary_jax.errors import InputError


def define_flags(values: flags.FlagValues) -> None:
    define_config_flag(values)
    define_run_flags(values)
    define_dial_flags(values)
    flags.DEFINE_multi_string("input", None, "A source of questions, by default data.test", flag_values=values)
    flags.DEFINE_string("output", None, "The JSON file to write.", flag_values=values, required=True)
    over_search = "Also answer each question and query from memory. --noover_search saves that time."
    flags.DEFINE_bool("over_search", True, over_search, flag_values=values)
    judge = "An OpenAI-compatible API, as in http://HOST:PORT/v1. Its key goes in $JUDGE_API_KEY."
    flags.DEFINE_string("judge_url", None, judge, flag_values=values)
    flags.DEFINE_string("judge_model", None, "The model that judges.", flag_values=values)
    flags.DEFINE_integer("judge_tokens", 1024, "The longest reply that it may give.", 1, flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    settings, folder = parse_settings(values, arguments), named_run(values)
    if bool(values.judge_url) != bool(values.judge_model):
        raise flags.Error("a judge needs both --judge_url and --judge_model")
    if not (sources := values.input or (settings if folder else settings.config).data.test):
        raise flags.Error("pass --input, since the config has no data.test")
    inputs = {source_name(source): read_questions(source) for source in sources}
    if len(inputs) < len(sources):
        raise InputError("two sources have the same name, which results are listed under; add #name=NAME to one")

    from boundary_jax.analysis.tables import metric_table, render
    from boundary_jax.evaluation.judge import Judge
    from boundary_jax.evaluation.results import read_result, transcripts_of

    files = [str(path) for source in sources for path in source_files(source, "test")]
    output, judge = check_output(values.output, files), None
    check_output(str(transcripts_of(output)), files)
    if values.judge_url:
        judge = Judge(values.judge_url, values.judge_model, max_tokens=values.judge_tokens)
        judge.check()

    from boundary_jax.runs.evaluate import evaluate

    evaluate(settings, folder, values.step, inputs, output, values.over_search, judge, **dials_of(values))
    print(render(metric_table({"value [95% interval]": read_result(output)})))
