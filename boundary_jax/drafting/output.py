"""This module runs `draft`, and writes its folder: three files of questions, the training corpus, and a report."""

import dataclasses
import itertools
import json
import logging
from pathlib import Path
from typing import Any

from tqdm import tqdm

from boundary_jax.cache import cache_folder
from boundary_jax.data.jsonl import records_text, sole_writer
from boundary_jax.drafting.checks import Candidate
from boundary_jax.drafting.drafter import Drafter
from boundary_jax.drafting.library import SPLITS, Library
from boundary_jax.drafting.writers import local_writer, remote_writer
from boundary_jax.errors import InputError
from boundary_jax.retrieval.sources import open_index
from boundary_jax.runs.outputs import check_by_receipt, write_with_receipt

_FILES = (*(f"{split}.jsonl" for split in SPLITS), "corpus.jsonl", "report.json")

log = logging.getLogger(__name__)


def draft(
    corpus: str, output: Path, model: str, url: str | None, count: int, unanswerable: float, two_hops: float, seed: int
) -> dict[str, Any]:
    """Writes up to `count` questions, and returns the report. With no `url`, the model runs on the JAX engine."""
    if output.resolve().is_relative_to(Path(corpus).expanduser().resolve()):
        raise InputError(f"{output} would be read as part of the corpus {corpus}; put it outside")
    for name in _FILES:
        check_by_receipt(output / name, "draft")
    library = Library(open_index(corpus, None, None, cache_folder()), unanswerable, seed)
    with sole_writer(output / ".lock", f"another process is drafting in {output}"):
        saved = output / ".replies.sqlite"
        drafter = Drafter(
            library, remote_writer(url, model, saved) if url else local_writer(model, saved), two_hops, seed
        )
        kept = list(tqdm(itertools.islice(drafter.questions(), count), "draft", count, unit="question"))
        rows = [_row(number, candidate, library, model) for number, candidate in enumerate(kept)]
        splits = {split: [row for row in rows if row["split"] == split] for split in SPLITS}
        report = {
            "written_by": model,
            "written": drafter.written,
            "removed": dict(drafter.removed.most_common()),
            "kept": {split: len(part) for split, part in splits.items()},
            "two_hops": sum(row["hops"] == 2 for row in rows),
            "unanswerable": sum(row["unanswerable"] for row in rows),
        }
        if not rows:
            raise InputError(f"no question passed the checks ({json.dumps(report['removed'])}); try a stronger writer")
        if len(rows) < count:
            log.warning("Every passage has been used, and %d of the %d questions were kept.", len(rows), count)
        training = (dataclasses.asdict(passage) for passage in library.passages if not library.is_held_out(passage))
        texts = [*map(records_text, splits.values()), records_text(training), json.dumps(report, indent=2) + "\n"]
        for name, text in zip(_FILES, texts, strict=True):
            write_with_receipt(output / name, "draft", text)
    return report


def _row(number: int, candidate: Candidate, library: Library, model: str) -> dict[str, Any]:
    is_unanswerable = library.is_held_out(candidate.evidence[-1])
    queries = [[candidate.first_hop.question], []] if candidate.first_hop else [[candidate.question]]
    evidence = [vars(passage) | {"queries": own} for passage, own in zip(candidate.evidence, queries, strict=True)]
    grounds: dict[str, Any] = {"golden_answers": [candidate.answer], "evidence": evidence}
    return {
        "id": f"drafted_{number}",
        "question": candidate.question,
        **({"golden_answers": [], "held_out": grounds} if is_unanswerable else grounds),
        "unanswerable": is_unanswerable,
        "hops": len(candidate.evidence),
        "split": library.split(candidate.evidence[-1]),
        "model_written": True,
        "written_by": model,
    }
