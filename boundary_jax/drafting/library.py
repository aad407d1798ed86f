"""The library groups a corpus's passages into documents, and gives each document its split and its place."""

import functools
import logging
import random
from collections.abc import Sequence

from boundary_jax.data.files import DOCUMENT_SUFFIXES, suffix_of
from boundary_jax.errors import InputError
from boundary_jax.retrieval.retriever import LocalIndex
from boundary_jax.trajectory import Passage
from boundary_jax.urls import is_url

SPLITS = ("train", "validation", "test")
_LEAST_DOCUMENTS, _SEARCHES_KEPT = 10, 256
_SPLIT_CYCLE = ("test", "validation", *["train"] * 8)

log = logging.getLogger(__name__)


def _file_or_title(passage: Passage) -> str:
    is_document = suffix_of(passage.source) in DOCUMENT_SUFFIXES or is_url(passage.source)
    return passage.source if is_document else passage.title or passage.text


def _section(passage: Passage) -> str:
    return f"{passage.source}\n{passage.title or passage.text}"


class Library:
    def __init__(self, index: LocalIndex, held_out_share: float, seed: int) -> None:
        """About `held_out_share` of each split's documents are kept out of the training corpus."""
        self.passages = index.passages
        # Several checks search for the same question, within one lot.
        self._search = functools.lru_cache(_SEARCHES_KEPT)(lambda query, count: index.search([query], count)[0])
        for self.document_of in (_file_or_title, _section):
            if len(documents := sorted(set(map(self.document_of, self.passages)))) >= _LEAST_DOCUMENTS:
                break
            log.info("The corpus has only %d documents, so each section counts as one.", len(documents))
        else:
            raise InputError(
                f"the corpus has {len(documents)} documents or sections, and splits need {_LEAST_DOCUMENTS}"
            )
        random.Random(seed).shuffle(documents)
        self._splits = {name: _SPLIT_CYCLE[number % len(_SPLIT_CYCLE)] for number, name in enumerate(documents)}
        by_split = [[name for name in documents if self._splits[name] == split] for split in SPLITS]
        self._held_out = {name for names in by_split for name in names[: round(held_out_share * len(names))]}

    def split(self, passage: Passage) -> str:
        return self._splits[self.document_of(passage)]

    def is_held_out(self, passage: Passage) -> bool:
        return self.document_of(passage) in self._held_out

    def nearest(self, query: str, count: int) -> Sequence[Passage]:
        return self._search(query, count)
