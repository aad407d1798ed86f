"""This BM25 handles any script, with English stop words and stemming. It scores by Lucene's formula, as bm25s does.

bm25s holds a whole corpus's tokens to build, and its vocabulary to search. Here both stay on disk.
"""

import bisect
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import Stemmer
from jaxtyping import Int
from tqdm.auto import tqdm

from boundary_jax.errors import InputError
from boundary_jax.retrieval.retriever import Hit, LocalIndex
from boundary_jax.retrieval.store import Strings, map_file, write_strings
from boundary_jax.retrieval.words import Segmenter, words
from boundary_jax.trajectory import Passage

# Saved indexes depend on all of these.
_K1, _B = 1.5, 0.75
STOP_WORDS = frozenset((
    "an", "and", "are", "as", "at", "be", "but", "by", "for", "if", "in", "into", "is", "it", "no", "not", "of", "on",
    "or", "such", "that", "the", "their", "then", "there", "these", "they", "this", "to", "was", "will", "with",
))  # fmt: skip
_TERMS, _SPANS, _ROWS, _SCORES = "terms", "terms.spans", "postings.rows", "postings.scores"

_RUN_PASSAGES = 16_384
_MERGE_POSTINGS = 1 << 22

Run = Int[np.ndarray, "3 postings"]  # A sorted run holds term, row and count, ordered by term and then row.


class Bm25(LocalIndex):
    def __init__(self, passages: Sequence[Passage], folder: Path, segmenter: Segmenter = words) -> None:
        """Opens the index that was written to `folder` with `segmenter`."""
        self.passages, self._words = passages, segmenter
        self._stemmer = Stemmer.Stemmer("english")
        self._terms = Strings(folder / _TERMS)
        self._spans = np.frombuffer(map_file(folder / _SPANS), "<i8").reshape(-1, 2)
        self._rows = np.frombuffer(map_file(folder / _ROWS), "<i4")
        self._scores = np.frombuffer(map_file(folder / _SCORES), "<f4")

    def _rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        return [self._best(query, top_k) for query in queries]

    def _best(self, query: str, top_k: int) -> list[Hit]:
        """Returns the best passages that have a term in common with the query. Ties go to the earlier passage."""
        scores = np.zeros(len(self.passages), np.float32)
        for term in self._stemmer.stemWords([word for word in self._words(query) if word not in STOP_WORDS]):
            index = bisect.bisect_left(self._terms, term, hi=len(self._terms) - 1)
            if self._terms[index] == term:
                span = slice(*self._spans[index])
                np.add.at(scores, self._rows[span], self._scores[span])
        rows = np.flatnonzero(scores > 0)
        if len(rows) > top_k:
            rows = rows[scores[rows] >= np.partition(scores[rows], -top_k)[-top_k]]
        return [Hit(int(row), float(scores[row])) for row in rows[np.argsort(-scores[rows], kind="stable")[:top_k]]]


class _Vocabulary(dict[str, int]):
    """A vocabulary maps each word to the number of its term, which is its stem. A stop word has -1."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(STOP_WORDS, -1))
        self.terms: dict[str, int] = {}
        self._stemmer = Stemmer.Stemmer("english", 0)

    def __missing__(self, word: str) -> int:
        self[word] = self.terms.setdefault(self._stemmer.stemWord(word), len(self.terms))
        return self[word]


def write_bm25(passages: Sequence[Passage], folder: Path) -> None:
    """Indexes by an external sort, so memory holds only the vocabulary, passage lengths and a piece of the postings."""
    vocabulary, lengths = _Vocabulary(), np.zeros(len(passages), np.int32)
    with tempfile.TemporaryFile(dir=folder) as spill:
        runs = []
        frequencies = np.zeros(0, np.int64)  # This counts the passages that hold each term.
        for run in _runs(passages, vocabulary, lengths):
            runs.append((spill.tell(), run.shape[1]))
            spill.write(run.tobytes())
            frequencies.resize(len(vocabulary.terms), refcheck=False)
            np.add.at(frequencies, run[0], 1)
        if not vocabulary.terms:
            raise InputError("the corpus has no words to search for")
        bounds = np.concatenate([[0], np.cumsum(frequencies)])
        idf = np.log(1 + (len(passages) - frequencies + 0.5) / (frequencies + 0.5)).astype(np.float32)
        damping = _K1 * (1 - _B + _B * lengths / lengths.mean())
        with (folder / _ROWS).open("wb") as rows_file, (folder / _SCORES).open("wb") as scores_file:
            for terms, rows, counts in _merge(spill, runs, bounds):
                rows_file.write(rows.astype("<i4").data)
                scores_file.write((idf[terms] * (counts / (damping[rows] + counts))).astype("<f4").data)
    ordered = sorted(vocabulary.terms)
    numbers = np.array([vocabulary.terms[term] for term in ordered])
    write_strings(ordered, folder / _TERMS)
    (folder / _SPANS).write_bytes(np.stack([bounds[numbers], bounds[numbers + 1]], 1).astype("<i8").data)


def _runs(passages: Sequence[Passage], vocabulary: _Vocabulary, lengths: Int[np.ndarray, " rows"]) -> Iterator[Run]:
    """Yields the postings as sorted runs, and fills in the vocabulary and the lengths."""
    remaining = iter(tqdm(passages, "Counting words", unit=" passages", delay=2))
    for first in range(0, len(passages), _RUN_PASSAGES):
        numbers: list[int] = []
        ends = []
        for passage in itertools.islice(remaining, _RUN_PASSAGES):
            numbers += map(vocabulary.__getitem__, words(f"{passage.title}\n{passage.text}"))
            ends.append(len(numbers))
        terms, rows = np.array(numbers, np.int64), np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        terms, rows = terms[terms >= 0], rows[terms >= 0]
        lengths[first : first + len(ends)] = np.bincount(rows, minlength=len(ends))
        pairs, counts = np.unique(terms * _RUN_PASSAGES + rows, return_counts=True)
        yield np.array([pairs // _RUN_PASSAGES, pairs % _RUN_PASSAGES + first, counts], np.int32)


def _merge(spill: BinaryIO, extents: list[tuple[int, int]], bounds: Int[np.ndarray, " bounds"]) -> Iterator[Run]:
    """Merges the runs, and yields a range of terms at a time. `extents` has each run's offset and size in the file."""
    spill.flush()
    whole = np.asarray(np.memmap(spill, np.uint8, "r"))
    runs = [np.frombuffer(whole, np.int32, 3 * size, offset).reshape(3, size) for offset, size in extents]
    cuts = np.unique([*np.searchsorted(bounds, range(0, bounds[-1], _MERGE_POSTINGS)), len(bounds) - 1])
    ends = [np.searchsorted(run[0], cuts.astype(np.int32)) for run in runs]
    for part in tqdm(range(len(cuts) - 1), "Merging postings", delay=2):
        merged = np.concatenate([run[:, end[part] : end[part + 1]] for run, end in zip(runs, ends, strict=True)], 1)
        yield merged[:, np.argsort(merged[0], kind="stable")]
