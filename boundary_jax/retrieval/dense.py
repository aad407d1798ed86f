"""Dense retrieval searches E5 embeddings in a FAISS index."""

import hashlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import faiss
import filelock
import numpy as np
from jaxtyping import Float

from boundary_jax.data.jsonl import write_atomically
from boundary_jax.errors import InputError
from boundary_jax.model.encoder import Advance, Encoder
from boundary_jax.model.huggingface import find_model
from boundary_jax.retrieval.retriever import EXACT_VARIABLE, Hit, LocalIndex, contents
from boundary_jax.retrieval.vectors import Embed, nearest, open_vectors, shard_over_gpus, write_approximate
from boundary_jax.trajectory import Passage

_QUERY_PREFIX, _PASSAGE_PREFIX = "query: ", "passage: "
_SAMPLES, _MISSES_ALLOWED = 16, 0.25  # An approximate index may miss a few.
# A related encoder can retrieve the right passage, but at a low cosine. Compression lowers it too.
_EXACT_COSINE, _COMPRESSED_COSINE = 0.9, 0.7
_RECALL_QUERIES, _RECALL_DEPTH, _QUERY_WORDS = 256, 3, 8

log = logging.getLogger(__name__)


class E5:
    def __init__(self, name: str) -> None:
        self._encoder = Encoder(find_model(name))
        self.name, self.width = name, self._encoder.width
        # Two encoders must agree in all of this for one to search the other's vectors.
        self.identity = {
            "sha256": self._encoder.digest,
            "query_prefix": _QUERY_PREFIX,
            "passage_prefix": _PASSAGE_PREFIX,
        }

    def queries(self, queries: Sequence[str]) -> Float[np.ndarray, "queries D"]:
        return self._encoder.embed([_QUERY_PREFIX + query for query in queries])

    def passages(self, passages: Sequence[Passage], advance: Advance | None = None) -> Float[np.ndarray, "passages D"]:
        return self._encoder.embed([_PASSAGE_PREFIX + contents(passage) for passage in passages], advance)


class Dense(LocalIndex):
    def __init__(self, passages: Sequence[Passage], path: Path, encoder: E5, gpu: bool = False) -> None:
        """With `gpu`, the vectors move to whatever GPUs FAISS sees."""
        self.passages, self._path, self._encoder = passages, path, encoder
        self.vectors: faiss.Index = open_vectors(path)
        if self.vectors.ntotal != len(passages):
            raise InputError(f"{path} has {self.vectors.ntotal:,} vectors, but the corpus {len(passages):,} passages")
        if self.vectors.d != encoder.width:
            raise InputError(
                f"{path} has vectors of {self.vectors.d} numbers, but the encoder {encoder.name} gives {encoder.width}"
            )
        exact = isinstance(self.vectors, faiss.IndexFlat | faiss.IndexHNSWFlat | faiss.IndexIVFFlat)
        self._least_cosine = _EXACT_COSINE if exact else _COMPRESSED_COSINE
        self._gives_distances = self.vectors.metric_type == faiss.METRIC_L2
        if gpu:
            self.vectors = shard_over_gpus(self.vectors)

    def _rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        return self._nearest(self._encoder.queries(queries), top_k)

    def _nearest(self, vectors: Float[np.ndarray, "queries D"], top_k: int) -> list[list[Hit]]:
        scores, rows = nearest(self.vectors, vectors, min(top_k, len(self.passages)))
        if self._gives_distances:
            scores = 1 - scores / 2  # This is the cosine, since the vectors have unit length.
        if rows.max(initial=0) >= len(self.passages):
            raise InputError(f"{self._path} has ids of its own; they must be the passages' row numbers, from 0")
        return [
            [Hit(row, score) for row, score in zip(*pair, strict=True) if row >= 0]  # FAISS pads with -1.
            for pair in zip(rows.tolist(), scores.tolist(), strict=True)
        ]

    def check(self) -> None:
        """Checks that sample passages retrieve themselves, which they do not under another encoder, corpus or order."""
        samples = self._samples(_SAMPLES)
        depth = max(1, min(100, len(self.passages) // 20))  # This passes near copies, but is too shallow for luck.
        ranked = self._nearest(self._encoder.passages(samples), depth)
        found = [[self.passages[hit.row] for hit in hits if hit.score > self._least_cosine] for hits in ranked]
        misses = sum(sample not in passages for sample, passages in zip(samples, found, strict=True))
        if misses > _MISSES_ALLOWED * len(samples):
            raise InputError(
                f"{self._path} was not made from this corpus, in this order, by the encoder {self._encoder.name}: "
                f"{misses} of {len(samples)} sample passages do not retrieve themselves"
            )

    def through_ivf(self, path: Path) -> Self:
        """Returns an IVF copy of this flat index, which is made at `path` once, and logs its measured recall."""
        partial, recall = path.with_suffix(".partial"), path.with_suffix(".recall")
        advice = f"Set {EXACT_VARIABLE}=1 to scan every vector instead."
        with filelock.FileLock(path.with_suffix(".lock")):  # Runs that start together wait for one build.
            if not (path.exists() and recall.exists()):
                log.info("%s is slow to scan on a CPU, so an IVF copy is made, once: %s. %s", self._path, path, advice)
                try:
                    write_approximate(partial, "ivf", self.vectors)
                    copy = type(self)(self.passages, partial, self._encoder)
                    copy.check()
                    write_atomically(recall, str(copy._recall(self)))
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
        found = f"{float(recall.read_text()):.1%} of the exact top {_RECALL_DEPTH} for sample passages' first words"
        log.warning("Searching an IVF copy of %s, which finds %s. %s", self._path, found, advice)
        return type(self)(self.passages, path, self._encoder)

    def _recall(self, exact: Self) -> float:
        """Returns the share of the exact hits that this index finds too. Its queries are short, as a policy's are."""
        texts = [" ".join(f"{p.title} {p.text}".split()[:_QUERY_WORDS]) for p in self._samples(_RECALL_QUERIES)]
        queries = self._encoder.queries(texts)
        found, wanted = (
            {(number, hit.row) for number, hits in enumerate(index._nearest(queries, _RECALL_DEPTH)) for hit in hits}
            for index in (self, exact)
        )
        return len(found & wanted) / len(wanted)

    def _samples(self, count: int) -> list[Passage]:
        return [self.passages[row] for row in np.unique(np.linspace(0, len(self.passages) - 1, count).astype(int))]


def embedder(passages: Sequence[Passage], encoder: E5, earlier: Dense | None) -> Embed:
    """Returns what embeds rows of the passages. It copies the vector of any passage that `earlier` holds exactly."""
    is_exact = earlier and isinstance(earlier.vectors, faiss.IndexFlat | faiss.IndexHNSWFlat)
    known = {_key(passage): row for row, passage in enumerate(earlier.passages)} if earlier and is_exact else {}

    def embed(rows: slice, advance: Advance) -> Float[np.ndarray, "rows D"]:
        wanted = passages[rows]
        old_rows = np.array([known.get(_key(passage), -1) for passage in wanted] if known else [-1] * len(wanted))
        vectors, is_new = np.zeros((len(wanted), encoder.width), np.float32), old_rows < 0
        if is_new.any():
            vectors[is_new] = encoder.passages(list(itertools.compress(wanted, is_new)), advance)
        if earlier and not is_new.all():
            vectors[~is_new] = earlier.vectors.reconstruct_batch(old_rows[~is_new])
            advance(int((~is_new).sum()))
        return vectors

    return embed


def _key(passage: Passage) -> bytes:
    return hashlib.blake2b(contents(passage).encode(), digest_size=16).digest()
