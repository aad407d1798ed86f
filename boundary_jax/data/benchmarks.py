"""This module gives short names and splits to the papers' seven benchmarks and to SciQ."""

import functools
import re

from boundary_jax.data import sciq
from boundary_jax.errors import InputError

_REPOSITORY = "hf://datasets/RUC-NLPIR/FlashRAG_datasets"
# Where a test set has no public answers, the papers test on dev, which then cannot be validation data.
_SPLITS = {
    "nq": {"train": "train", "validation": "dev", "test": "test"},
    "triviaqa": {"train": "train", "validation": "dev", "test": "test"},
    "popqa": {"test": "test"},
    "hotpotqa": {"train": "train", "test": "dev"},
    "2wikimultihopqa": {"train": "train", "test": "dev"},
    "musique": {"train": "train", "test": "dev"},
    "bamboogle": {"test": "test"},
}
BENCHMARKS = tuple(_SPLITS)  # These are the papers' seven.
_SPLITS["sciq"] = {split: split for split in sciq.FILES}
_SPELLINGS = {name: name for name in _SPLITS} | {
    "nqopen": "nq", "naturalquestions": "nq", "naturalquestionsopen": "nq", "tq": "triviaqa", "tqa": "triviaqa",
    "hotpot": "hotpotqa", "2wiki": "2wikimultihopqa", "2wikimultihop": "2wikimultihopqa",
}  # fmt: skip


def benchmark_named(name: str) -> str | None:
    """Returns a benchmark's standard name, such as `2wikimultihopqa` for `2Wiki`."""
    return _SPELLINGS.get(re.sub(r"[ _-]", "", name.lower()))


@functools.lru_cache(maxsize=1024)
def benchmark_in(path: str) -> str | None:
    """Returns the one benchmark that the last part of a path mentions: `hotpotqa` for `sets/hotpot_qa_500.jsonl`."""
    words = re.findall(r"[^\W_]+", path.rpartition("/")[2])
    found = set(filter(None, map(benchmark_named, [*words, *map(str.__add__, words, words[1:], strict=False)])))
    return found.pop() if len(found) == 1 else None


def benchmark_file(benchmark: str, use: str, split: str | None) -> str:
    splits = _SPLITS[benchmark]
    if split is None and use not in splits:
        raise InputError(
            f"{benchmark} has no {use} split, and the papers test on its {splits['test']}; "
            f"to use that all the same, write {benchmark}#split={splits['test']}"
        )
    if split is not None and split not in splits.values():
        raise InputError(f"{benchmark} has no split {split!r}; choose from {', '.join(splits.values())}")
    split = split or splits[use]
    return sciq.FILES[split] if benchmark == "sciq" else f"{_REPOSITORY}/{benchmark}/{split}.jsonl"
