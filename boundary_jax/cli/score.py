"""boundary-jax score --config=CONFIG --input=IN.jsonl --output=OUT.jsonl [--stage=1|2]

Applies a method to rollouts saved by any framework, as one batch and with no model. A row needs
question_id, golden_answers and response, and may have search_enabled."""

import math
from dataclasses import replace

from absl import flags

from boundary_jax.cli.arguments import check_output, define_config_flag, parse_settings
from boundary_jax.data.jsonl import read_records, records_text
from boundary_jax.evaluation.records import score_file
from boundary_jax.runs.outputs import write_with_receipt
from boundary_jax.trajectory import SEARCH


def define_flags(values: flags.FlagValues) -> None:
    define_config_flag(values)
    flags.DEFINE_string("input", None, "The rollouts.", flag_values=values, required=True)
    flags.DEFINE_string("output", None, "The rows again, with their scores.", flag_values=values, required=True)
    flags.DEFINE_integer("stage", 1, "2 is BAPO's plateau and SAAS's second stage.", 1, 2, flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    settings = parse_settings(values, arguments)
    tools = (SEARCH, *(tool.name for tool in settings.method.tools()))
    output, protocol = check_output(values.output, [values.input]), replace(settings.protocol, tools=tools)
    overlong = settings.rollout.max_response_tokens, settings.dapo.overlong_share
    rows = score_file(values.input, settings.method, protocol, values.stage, settings.seed, overlong)
    before = [row.get("reward") for _, row in read_records(values.input)]
    write_with_receipt(output, "score", records_text(rows))
    print(f"Scored {len(rows)} rollouts, of which {sum(row['valid'] for row in rows)} are well formed.")
    pairs = [(old, row["reward"]) for old, row in zip(before, rows, strict=True) if isinstance(old, int | float)]
    if changed := sum(not math.isclose(*pair, abs_tol=1e-9) for pair in pairs):
        print(f"{changed} rewards differ from the input's. It had another method or stage, or a history of questions.")

    from boundary_jax.analysis.tables import metric_table, render
    from boundary_jax.evaluation.results import scored_result

    print(render(metric_table({"value [95% interval]": scored_result(rows)})))
