"""boundary-jax report DIR [DIR ...] --output=OUT.html [--eval=RESULT.json ...] [--question=WORDS ...]

The command writes one page that needs no network, for one run or several. A run may still be training."""

from collections.abc import Sequence

from absl import flags

from boundary_jax.cli.arguments import check_output, parse_flags


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The HTML file to write.", flag_values=values, required=True)
    flags.DEFINE_multi_string("eval", [], "An output of eval, to show as the test of its run.", flag_values=values)
    flags.DEFINE_multi_string(
        "question", [], "Questions that contain these words are never left out of the page.", flag_values=values
    )


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    folders: list[str] = []
    parse_flags(values, arguments, folders)
    if not folders:
        raise flags.Error("pass the folder of at least one run")
    if not values.output.lower().endswith((".html", ".htm")):
        raise flags.Error("--output must end in .html")
    from boundary_jax.analysis.report import write_report

    write_report(folders, check_output(values.output, []), values.eval, values.question)
    print(f"Wrote {values.output}.")
