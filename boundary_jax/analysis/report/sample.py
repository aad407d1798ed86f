"""The page holds as many questions as fit its budget, each with all of its groups in all runs."""

import base64
import gzip
import hashlib
import itertools
import json
import unicodedata
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from boundary_jax.analysis.report import rollouts
from boundary_jax.analysis.report.glossary import SPLITS
from boundary_jax.analysis.runs import Run
from boundary_jax.analysis.summaries import read_rows
from boundary_jax.errors import InputError

_NAMES_SHARE = 0.1  # This share of the budget is kept for naming the questions that are left out.


class Packed(NamedTuple):
    """The page reads a question's `entry` when it opens, and its `archive` only when the question is chosen."""

    entry: dict[str, Any]
    archive: str

    def size(self) -> int:
        return len(script_json(self.entry).encode()) + len(self.archive) + 2


@dataclass(frozen=True)
class Sample:
    questions: list[Packed]
    counts: dict[str, tuple[int, int]]  # Each split has this many questions in the page, and this many in all.
    left_out: list[str]  # These are as many of the other questions as there was room to name.
    unnamed: int


def script_json(value: object) -> str:
    """The JSON is safe inside a script element, since it holds no `<`."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def sample_questions(runs: Sequence[Run], budget: int, wanted: Sequence[str] = ()) -> Sample:
    """Questions that contain any of `wanted` come first. The splits share the rest of the `budget`, in bytes, evenly.

    Within a split the order is that of a hash of the text, so it does not depend on what any run did.
    """
    saved = _SavedQuestions(runs)
    held: dict[str, Packed] = {}
    room = budget * (1 - _NAMES_SHARE)

    def add(text: str) -> int:
        """The result is the bytes that the question took, or 0 if it does not fit."""
        nonlocal room
        packed = saved.pack(text)
        if (size := packed.size()) > room:
            return 0
        held[text], room = packed, room - size
        return size

    for words in wanted:
        if not (found := [text for text in saved.texts if _folded(words) in _folded(text)]):
            raise InputError(f"no saved question contains {words!r}")
        if not all(text in held or add(text) for text in found):
            raise InputError(f"the {len(found):,} questions that contain {words!r} do not fit the page; be more exact")
    queues = {split: deque(texts) for split, texts in saved.by_split.items()}
    spent = dict.fromkeys(queues, 0)
    while waiting := [split for split, queue in queues.items() if queue]:
        split = min(waiting, key=spent.__getitem__)
        if (text := queues[split].popleft()) not in held:
            spent[split] += (size := add(text))
            if not size:  # Filling up with smaller questions would favour short rollouts.
                queues[split].clear()

    others = [text for text in saved.texts if text not in held]
    sizes = itertools.accumulate(len(script_json(text).encode()) + 1 for text in others)
    named = sum(1 for _ in itertools.takewhile(lambda size: size <= room + budget * _NAMES_SHARE, sizes))
    counts = {split: (sum(text in held for text in texts), len(texts)) for split, texts in saved.by_split.items()}
    return Sample(list(held.values()), counts, others[:named], len(others) - named)


class _SavedQuestions:
    """This index locates each question's rollouts. Runs and splits share a question if its text is the same."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        sources = list(itertools.product(range(len(runs)), SPLITS))
        self._files = {(number, split): runs[number].rollout_files(SPLITS[split]) for number, split in sources}
        self._labels = [run.visits.set_index(["step", "question_index"]).label.to_dict() for run in runs]
        table = pd.concat(runs[n].summaries(SPLITS[split]).assign(run=n, split=split) for n, split in sources)
        self._locations = table[["run", "split", "step", "question_index", "offset"]].to_numpy()
        self._rows: Mapping[Any, Any] = table.groupby("question").indices
        by_split = {split: sorted(table.question[table.split == split].unique(), key=_identifier) for split in SPLITS}
        self.by_split: dict[str, list[str]] = {split: texts for split, texts in by_split.items() if texts}
        self.texts = list(dict.fromkeys(itertools.chain(*by_split.values())))

    def pack(self, text: str) -> Packed:
        """Texts and squares repeat often, so each is stored once and referred to by its number."""
        texts: dict[str, int] = {}
        squares: dict[rollouts.Square, int] = {}
        entries, groups = [], []
        for (number, split, step, index), rows in self._groups(text):
            label = self._labels[number].get((step, index), rows[0]["label"]) if split == "train" else None
            drawn = [squares.setdefault(square, len(squares)) for square in rollouts.squares(rows)]
            entries.append([number, split, step, index, label, drawn])
            described = [rollouts.describe(row, self._runs[number].config.prompt.protocol, texts) for row in rows]
            groups.append({"golds": rows[0]["golden_answers"], "reason": rows[0]["reason"], "rollouts": described})
        archive = gzip.compress(script_json({"texts": list(texts), "groups": groups}).encode(), 6, mtime=0)
        entry = {"id": _identifier(text), "text": text, "squares": list(squares), "groups": entries}
        return Packed(entry, base64.b64encode(archive).decode())

    def _groups(self, text: str) -> Iterator[tuple[tuple[int, str, int, int], list[dict[str, Any]]]]:
        offsets: dict[tuple[int, str, int, int], list[int]] = {}
        for number, split, step, index, offset in self._locations[self._rows[text]]:
            offsets.setdefault((number, split, step, index), []).append(offset)
        for (number, split, step, index), starts in offsets.items():
            if (path := self._files[number, split].get(step)) and (rows := read_rows(path, starts)):
                yield (number, split, step, index), rows


def _identifier(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())
