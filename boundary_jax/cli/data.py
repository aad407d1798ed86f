"""boundary-jax data --input=SOURCE [--input=SOURCE ...] --output=OUT.jsonl

Writes questions as train and eval read them, and reports how the sources overlap. A source is a file, a
glob, a folder, hf://datasets/OWNER/NAME/PATH, tfds://NAME or a benchmark: nq, triviaqa, popqa, hotpotqa,
2wikimultihopqa, musique, bamboogle. It may end in choices, as in nq#split=train (the default is the test
set), mine.csv#question=Frage,answer=Antwort or, with no header, sheet.csv#question=1,answer=5+6."""

import itertools
from collections import Counter

from absl import flags
from tabulate import tabulate

from boundary_jax.cli.arguments import check_output, parse_flags
from boundary_jax.data.files import COMPRESSION_SUFFIXES, TABLE_SUFFIXES
from boundary_jax.data.jsonl import records_text
from boundary_jax.data.questions import overlap, question_record, read_questions, wordings
from boundary_jax.data.sources import source_files
from boundary_jax.errors import InputError
from boundary_jax.runs.outputs import write_with_receipt


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("input", None, "A source of questions", flag_values=values, required=True)
    flags.DEFINE_string("output", None, "The JSON Lines file to write.", flag_values=values, required=True)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    parse_flags(values, arguments)
    if values.output.lower().endswith((*COMPRESSION_SUFFIXES, *TABLE_SUFFIXES, ".parquet")):
        raise InputError(f"--output {values.output} would hold plain JSON Lines; end its name in .jsonl")
    inputs = [(source, read_questions(source)) for source in values.input]
    output = check_output(
        values.output, [str(path) for source in values.input for path in source_files(source, "test")]
    )
    records = (question_record(question) for _, questions in inputs for question in questions)
    write_with_receipt(output, "data", records_text(records))

    table = [
        {
            "input": source,
            "questions": len(questions),
            "repeated": len(questions) - len(wordings(questions)),
            "unanswerable": sum(not question.golds for question in questions),
            "with titles": sum(bool(question.supporting_titles) for question in questions),
            "benchmarks": ", ".join(f"{name} {n}" for name, n in Counter(q.source for q in questions).most_common(10)),
        }
        for source, questions in inputs
    ]
    print(tabulate(table, "keys"))
    overlaps = [
        f"Overlap: {len(shared)} of the questions of {later} are also in {earlier}, such as {shared[0].text!r}"
        for (earlier, others), (later, questions) in itertools.combinations(inputs, 2)
        if (shared := overlap(questions, wordings(others)))
    ]
    if len(inputs) > 1:
        print("\n".join(overlaps) or "No question is in two inputs.")
