"""boundary-jax calibrate (--workdir=DIR | --config=EXPORT) --input=SOURCE

From labelled questions that training never saw, it fits the agent's probability of being right, and certifies the
thresholds behind --max_error. It prints and plots the trade-off of error, share answered and searches."""

import io

from absl import flags

from boundary_jax.cli import arguments as common
from boundary_jax.data.questions import read_questions
from boundary_jax.runs.outputs import check_by_receipt, write_with_receipt


def define_flags(values: flags.FlagValues) -> None:
    common.define_config_flag(values)
    common.define_run_flags(values)
    common.define_calibration_flag(values)
    flags.DEFINE_multi_string("input", None, "A source of labelled questions.", flag_values=values, required=True)
    aim = "The error that you mean to certify. With too few questions for it, none is asked."
    flags.DEFINE_float("max_error", None, aim, flag_values=values)
    costs = "The values of --search_cost to certify, beside the agent's own. Default: 0.05,0.1,0.2,0.4."
    flags.DEFINE_list("search_costs", None, costs, flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    settings, folder = common.parse_settings(values, arguments), common.named_run(values)
    try:
        costs = None if values.search_costs is None else list(map(float, values.search_costs))
    except ValueError:
        raise flags.Error("--search_costs takes numbers, with commas") from None
    questions = [question for source in values.input for question in read_questions(source)]

    from boundary_jax.analysis import trade_off
    from boundary_jax.analysis.tables import render
    from boundary_jax.evaluation.calibration import FAILURE, SEARCH_COSTS
    from boundary_jax.runs.calibrate import calibrate, calibration_file

    if not (file := calibration_file(settings, folder, values.calibration)):
        raise flags.Error("only a run and an export keep a calibration; name a file for it with --calibration")
    check_by_receipt(plot := file.with_suffix(".svg"), "calibrate")
    chosen = SEARCH_COSTS if costs is None else costs
    calibration = calibrate(settings, folder, values.step, questions, file, chosen, values.max_error)
    trade_off.figure(calibration).savefig(image := io.BytesIO(), format="svg")
    write_with_receipt(plot, "calibrate", image.getvalue())
    print(f"Fitted on {calibration.fitted_on:,} questions, and certified on {calibration.certified_on:,} others.")
    print(f"With {1 - FAILURE:.0%} confidence all these bounds hold together, on questions like those.\n")
    print(render(trade_off.table(calibration, values.max_error)))
    print(f"\nThe calibration is {file}, and its plot {plot}")
