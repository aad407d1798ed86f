"""boundary-jax draft --corpus=SOURCE --output=DIR [--writer_url=URL/v1] --writer_model=NAME --questions=N

A language model writes short-answer questions from documents, and checks remove the poor ones. It writes train.jsonl,
validation.jsonl and test.jsonl, and corpus.jsonl to train on. The same command resumes."""

from pathlib import Path

from absl import flags
from tabulate import tabulate

from boundary_jax.cli.arguments import parse_flags


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("corpus", None, "A folder of documents, or a passage file.", flag_values=values, required=True)
    flags.DEFINE_string("output", None, "The folder to write.", flag_values=values, required=True)
    url = "An OpenAI-compatible API, whose key goes in $WRITER_API_KEY. Without one, the model runs here."
    flags.DEFINE_string("writer_url", None, url, flag_values=values)
    model = "The model's name at that API, or else its Hugging Face name or folder."
    flags.DEFINE_string("writer_model", None, model, flag_values=values, required=True)
    flags.DEFINE_integer("questions", 1000, "How many to keep, over the three splits.", 1, flag_values=values)
    held = "The share of documents to hold out of the training corpus, for unanswerable questions."
    flags.DEFINE_float("unanswerable", 0.2, held, 0, 0.5, flag_values=values)
    hops = "The share of kept questions from which one of two hops is tried too."
    flags.DEFINE_float("two_hops", 0.5, hops, 0, 1, flag_values=values)
    flags.DEFINE_integer("seed", 0, "It chooses the splits and the order of passages.", 0, flag_values=values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    parse_flags(values, arguments)
    from boundary_jax.drafting.output import draft

    output, writer = Path(values.output).expanduser(), (values.writer_model, values.writer_url)
    report = draft(values.corpus, output, *writer, values.questions, values.unanswerable, values.two_hops, values.seed)
    print(tabulate(report["removed"].items(), (f"of {report['written']:,} written, removed as", "questions")))
    kept = ", ".join(f"{count:,} for {split}" for split, count in report["kept"].items())
    print(f"\nKept {kept}; {report['two_hops']:,} have two hops, and {report['unanswerable']:,} are unanswerable.")
    print(f"They are model-written. Train on them with --config.retrieval.corpus={output / 'corpus.jsonl'}")
