"""Scores an agent that was trained on drafted questions on real ones, beside one trained on as many real questions.

    python benchmarks/drafted.py --drafted=FOLDER --train=QUESTIONS --test=QUESTIONS --corpus=CORPUS --output=FOLDER \\
      --runs=naive_rag:0,drafted:0,real:0

`naive_rag` is the untrained model, shown the best passage for the question under the prompt of `draft`'s reader.
The same command resumes, and the tables cover every finished run in the folder. Tests search the whole corpus.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags, logging

import boundary_jax
from boundary_jax.cache import cache_folder
from boundary_jax.config import load_config
from boundary_jax.data.jsonl import write_records
from boundary_jax.data.questions import read_questions
from boundary_jax.drafting.briefs import READER
from boundary_jax.drafting.checks import text_of
from boundary_jax.drafting.writers import local_writer
from boundary_jax.retrieval.sources import open_index
from boundary_jax.rewards.answers import exact_match
from boundary_jax.runs.allocator import keep_freed_memory
from boundary_jax.trajectory import Question

from agents import FEW, train_once
from intervals import RESAMPLES, cell, metrics, print_scores, read_answers, table

DRAFTED = flags.DEFINE_string("drafted", None, "The folder that `draft` wrote.", required=True)
TRAIN = flags.DEFINE_string("train", None, "A source of real training questions.", required=True)
TEST = flags.DEFINE_string("test", None, "A source of real test questions.", required=True)
CORPUS = flags.DEFINE_string("corpus", None, "The passages that `draft` was given.", required=True)
OUTPUT = flags.DEFINE_string("output", None, "The folder for the runs and their answers.", required=True)
RUNS = flags.DEFINE_list("runs", [], "Each is naive_rag, drafted or real, a colon and a seed.")
OVERRIDES = flags.DEFINE_string("overrides", "{}", "Config fields for every run, as JSON.")

CONFIG, NAIVE = "counterfactual:small", "naive_rag"


def row(question: Question, text: str | None, abstained: bool, searches: int) -> dict:
    right = exact_match(text, question.golds)
    return {"id": question.id, "answer": text, "right": right, "abstained": abstained, "searches": searches}


def naive_rag(test: Sequence[Question], output: Path) -> list[dict]:
    config = load_config(CONFIG)
    index = open_index(CORPUS.value, None, None, cache_folder())
    found = index.search([question.text for question in test], config.retrieval.top_k)
    materials = [
        {"passages": [text_of(passage).strip() for passage in passages], "question": question.text}
        for question, passages in zip(test, found, strict=True)
    ]
    model = json.loads(OVERRIDES.value).get("model.name", config.model.name)
    replies = local_writer(model, output / "replies.sqlite")(READER, materials)
    return [row(question, reply, False, 1) for question, reply in zip(test, replies, strict=True)]


def trained(name: str, seed: int, test: Sequence[Question], output: Path) -> list[dict]:
    folder, run = Path(DRAFTED.value), output / f"{name}-{seed}"
    train, corpus = read_questions(folder / "train.jsonl", "train"), str(folder / "corpus.jsonl")
    validation = read_questions(folder / "validation.jsonl", "train")
    if name == "real":
        real = read_questions(TRAIN.value, "train")
        if len(real) < len(train) + FEW:
            raise app.UsageError(f"--train has {len(real)} questions, and {len(train) + FEW} are needed")
        train, validation, corpus = real[: len(train)], real[-FEW:], CORPUS.value
    train_once(CONFIG, run, train, validation, {"retrieval.corpus": corpus, "seed": seed} | json.loads(OVERRIDES.value))
    asked = boundary_jax.load(run, overrides={"retrieval.corpus": CORPUS.value}).ask_all([q.text for q in test])
    return [row(q, a.text, a.abstained, len(a.searches)) for q, a in zip(test, asked, strict=True)]


def main(_: list[str]) -> None:
    keep_freed_memory()
    logging.set_verbosity(logging.WARNING)
    output, test = Path(OUTPUT.value), read_questions(TEST.value)
    for name, seed in (run.split(":") for run in RUNS.value):
        if not (path := output / f"{name}.{seed}.test.jsonl").exists():
            write_records(path, naive_rag(test, output) if name == NAIVE else trained(name, int(seed), test, output))

    print_scores(tests := read_answers(output, "test"))
    if tests.keys() == {NAIVE, "drafted", "real"}:
        naive, drafted, real = (metrics(list(tests[name].values()), RESAMPLES) for name in (NAIVE, "drafted", "real"))
        table(
            [
                {
                    "gain in": metric,
                    "drafted": cell(ours := drafted[metric] - naive[metric], sign="+"),
                    "real": cell(theirs := real[metric] - naive[metric], sign="+"),
                    "drafted less real": cell(ours - theirs, sign="+"),
                    "% of the real gain": cell(100 * ours / theirs, 0),
                }
                for metric in ("accuracy", "reliability")
            ]
        )


if __name__ == "__main__":
    app.run(main)
