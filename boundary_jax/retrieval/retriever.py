"""This module holds the interface of a search tool, the base class of local indexes, and a cache for any of them."""

import abc
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from boundary_jax.errors import InputError
from boundary_jax.protocol import title_line
from boundary_jax.trajectory import Passage

KINDS = ("bm25", "flat", "ivf", "hnsw")
DEFAULT_ENCODER = "intfloat/e5-base-v2"  # Search-R1's e5_Flat.index was made with this encoder.
EXACT_VARIABLE = "BOUNDARY_JAX_EXACT_SEARCH"  # If it is 1, a CPU scans even a large flat index.
CACHED_QUERIES = 50_000
MAX_QUERY_CHARACTERS = 10_000  # A longer query is cut, not refused: a rambling policy must not end its run.


class Retriever(Protocol):
    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        """Returns, for each query, at most `top_k` passages, best first."""


class Hit(NamedTuple):
    row: int  # This is the passage's index in its corpus.
    score: float


class LocalIndex(abc.ABC):
    """A local index is a retriever in this process. One thread at a time may search it."""

    passages: Sequence[Passage]

    @abc.abstractmethod
    def _rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]: ...

    def rank(self, queries: Sequence[str], top_k: int) -> list[list[Hit]]:
        return self._rank([query[:MAX_QUERY_CHARACTERS] for query in queries], top_k)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return [[self.passages[hit.row] for hit in hits] for hits in self.rank(queries, top_k)]


def contents(passage: Passage) -> str:
    """Returns a passage as wiki-18 writes it, which is what Search-R1 embeds and its clients parse."""
    return f"{title_line(passage.title)}\n{passage.text}"


class CachedRetriever:
    """This LRU cache passes on, as one batch, only the distinct queries that it has not seen lately."""

    def __init__(self, retriever: Retriever, capacity: int = CACHED_QUERIES) -> None:
        self.retriever = retriever
        self._capacity = capacity
        self._found: OrderedDict[tuple[str, int], list[Passage]] = OrderedDict()

    @property
    def retries(self) -> int:
        """Returns how many requests have been retried so far. A local index retries none."""
        return self.retriever.retries.count if hasattr(self.retriever, "retries") else 0

    def clear(self) -> None:
        """Forgets what a server or a user's tool returned, which may change. A local index's results stay."""
        if not isinstance(self.retriever, LocalIndex):
            self._found.clear()

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        if new := [query for query in dict.fromkeys(queries) if (query, top_k) not in self._found]:
            found = list(self.retriever.search(new, top_k))
            if len(found) != len(new) or not all(isinstance(p, Passage) for passages in found for p in passages):
                raise InputError("a search tool must return, for each query, a list of trajectory.Passage")
            for query, passages in zip(new, found, strict=True):
                self._found[query, top_k] = list(passages)[:top_k]
        for query in queries:
            self._found.move_to_end((query, top_k))
        results = [self._found[query, top_k] for query in queries]
        while len(self._found) > self._capacity:
            self._found.popitem(last=False)
        return results
