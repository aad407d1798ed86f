"""This module reads questions, splits off a validation set, and gives the shuffled batch of each training step."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from boundary_jax.data.benchmarks import benchmark_in, benchmark_named
from boundary_jax.data.columns import Columns, clean
from boundary_jax.data.fields import ALIASES, Fields
from boundary_jax.data.files import RECORD_SUFFIXES, members, reading
from boundary_jax.data.instructions import bare_questions
from boundary_jax.data.jsonl import Row
from boundary_jax.data.rows import stream_rows
from boundary_jax.data.sources import Source, Use, file_name, parse_source, source_name
from boundary_jax.data.tfds import tfds_rows
from boundary_jax.errors import InputError
from boundary_jax.trajectory import Question

_MAX_HELD_OUT_SHARE = 0.2

log = logging.getLogger(__name__)


def read_questions(source: str | Path, use: Use = "test") -> list[Question]:
    """Reads a source. `use` chooses the split of a benchmark, a folder or a data set, unless the source names one."""
    parsed = parse_source(source, use)
    given, chosen = clean(parsed.choices.get("name", "")), parsed.columns
    # The files in a repository are named for their splits, and the repository for the benchmark.
    repository = benchmark_in(parsed.location.replace("/", " ")) if "://" in parsed.location else None
    questions, counts = list[Question](), Counter[str]()
    for name, rows in _parts(parsed):
        usual, prompts = benchmark_in(name) or repository or clean(name), {}
        for where, record in rows:
            with reading(where):
                fields = Fields(record, where, chosen)
                text, prompt_field = fields.question()
                benchmark = benchmark_named(given) or given or fields.benchmark() or usual
                identity = fields.id() or clean(f"{name}_{counts[name]}")
                questions.append(
                    Question(identity, text, fields.golds(), benchmark, fields.titles(), fields.evidence())
                )
            counts[name] += 1
            if prompt_field:
                prompts[len(questions) - 1], whole = text, f"#question={prompt_field}"
        try:
            for index, text in zip(prompts, bare_questions(list(prompts.values())), strict=True):
                questions[index] = replace(questions[index], text=text)
        except InputError as error:
            if "question" not in chosen:
                advice = f"put the bare question in a field named question, or add {whole} to keep the prompts whole"
                raise InputError(f"{source}: {error}; {advice}") from error
            log.warning("%s: %s; keeping the prompts whole.", source, error)
    if not questions:
        raise InputError(f"{source} holds no questions")
    return questions


def _parts(source: Source) -> Iterator[tuple[str, Iterator[Row]]]:
    """Yields each file's name and rows."""
    if source.is_tfds:
        yield source_name(source.location), tfds_rows(source.location, source.use, source.choices.get("split"))
        return
    columns = Columns(ALIASES, ("question", "answer"), source.columns)
    for path in source.files():
        for name, stream in members(path, RECORD_SUFFIXES):
            yield file_name(name), stream_rows(name, stream, columns)


def question_record(question: Question) -> dict[str, Any]:
    """Returns a row that reads back as the same question."""
    known = {
        "benchmark": question.source,
        "supporting_titles": list(question.supporting_titles),
        "evidence": [{"text": hop.text, "queries": list(hop.queries)} for hop in question.evidence],
        "unanswerable": not question.golds,
    }
    row = {"id": question.id, "question": question.text, "golden_answers": list(question.golds)}
    return row | {key: value for key, value in known.items() if value}


def _wording_hash(question: Question) -> bytes:
    return hashlib.sha256(" ".join(re.findall(r"\w+", question.text.casefold())).encode()).digest()


def wording_key(question: Question) -> str:
    """Returns a short hash of the question's words, to save where the question itself should not go."""
    return _wording_hash(question)[:8].hex()


def wordings(questions: Iterable[Question]) -> set[bytes]:
    """Returns the hashes by which questions overlap: they have the same words, whatever their case and punctuation."""
    return set(map(_wording_hash, questions))


def overlap(questions: Iterable[Question], others: set[bytes]) -> list[Question]:
    return [question for question in questions if _wording_hash(question) in others]


def split_questions(
    train_sources: Sequence[str],
    eval_sources: Sequence[str],
    held_out: int,
    test_sources: Sequence[str] = (),
    keep_tested: bool = False,
) -> tuple[list[Question], list[Question]]:
    """Returns training and validation questions, which share no wording with each other or with the test sets.

    Without `eval_sources`, up to `held_out` training questions are set aside. Their wording chooses them,
    so every seed and method validates on the same ones. `keep_tested` is for a run that began with those in training.
    """
    train = [question for source in train_sources for question in read_questions(source, "train")]
    tested = wordings(question for source in test_sources for question in read_questions(source, "test"))
    if (leaked := overlap(train, tested)) and keep_tested:
        log.warning("%d training questions are also in data.test, such as %r.", len(leaked), leaked[0].text)
    elif leaked:
        if not (train := [question for question in train if _wording_hash(question) not in tested]):
            raise InputError("every question of data.train is also in data.test; to train on them, unset data.test")
        log.warning("Leaving %d questions out of training: they are also in data.test.", len(leaked))
    trained = wordings(train)
    if eval_sources:
        validation = [question for source in eval_sources for question in read_questions(source, "validation")]
        for field, others in (("data.train", trained), ("data.test", tested)):
            kept = [question for question in validation if _wording_hash(question) not in others]
            if not kept:
                raise InputError(f"every question of data.eval is also in {field}")
            if dropped := len(validation) - len(kept):
                log.warning("Leaving %d questions out of validation: they are also in %s.", dropped, field)
            validation = kept
        return train, validation
    if len(trained - tested) < 2:
        raise InputError("data.train has too few questions to hold one out; add more, or set data.eval")
    count = max(1, min(held_out, int(len(trained) * _MAX_HELD_OUT_SHARE)))
    chosen = set(sorted(trained - tested)[:count])
    return [question for question in train if _wording_hash(question) not in chosen], overlap(train, chosen)


def batch_at(questions: Sequence[Question], size: int, seed: int, step: int, shift: int = 0) -> list[Question]:
    """Returns the questions of `step`, counted from 1. Epochs follow on with no gap, so resuming needs no state."""
    visits = [divmod(visit + shift, len(questions)) for visit in range((step - 1) * size, step * size)]
    orders = {epoch: np.random.default_rng([seed, epoch]).permutation(len(questions)) for epoch in dict(visits)}
    return [questions[int(orders[epoch][offset])] for epoch, offset in visits]
