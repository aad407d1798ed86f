"""A citation quotes a passage that the agent read and that supports its answer. It is found by matching words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from boundary_jax.retrieval.bm25 import STOP_WORDS
from boundary_jax.rewards.answers import holds_answer, normalize
from boundary_jax.trajectory import Passage, Search

# A sentence ends at a line's end, or at a mark that follows no initial and precedes no lower-case word.
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)\s+(?![a-z\s])|(?<=[\u3002\uff01\uff1f])|\n")
_QUESTION_WORDS = {"what", "which", "who", "whom", "whose", "when", "where", "why", "how", "did", "does", "do", "s"}


@dataclass(frozen=True)
class Citation:
    source: str | None  # It is a path or a URL, or None if the retriever gave none.
    page: int | None
    title: str
    quote: str  # It stands in the passage's text, or else is its title, character for character.


def citations(question: str, answer: str, searches: Sequence[Search]) -> list[Citation]:
    """Returns the passages that hold the answer and best match their query, after any that led to that query."""
    found = [
        (len(_words(f"{passage.title} {passage.text}") & _words(search.query) - _words(answer)), number, passage)
        for number, search in enumerate(searches)
        for passage in search.passages
        if holds_answer(f"{passage.title} {passage.text}", answer)
    ]
    cited: list[Citation] = []
    for matched, number, passage in found:
        query = searches[number].query
        # A passage on another subject may hold the answer by chance.
        if matched == max(count for count, *_ in found) and 2 * matched >= max(1, len(_words(query) - _words(answer))):
            cited += _links(question, query, searches[:number])
            holding = [text for text in _sentences(passage.text) if holds_answer(text, answer)]
            whole = passage.text if holds_answer(passage.text, answer) else passage.title
            cited.append(
                _cite(passage, max(holding, key=lambda text: len(_words(text) & _words(query)), default=whole))
            )
    return list(dict.fromkeys(cited))


def _links(question: str, query: str, earlier: Sequence[Search]) -> list[Citation]:
    """Returns the earlier sentence that gave the query the words which the question lacks, as a first hop does."""
    new = _words(query) - _words(question)
    read = [(passage, text) for search in earlier for passage in search.passages for text in _sentences(passage.text)]
    return [_cite(passage, text) for passage, text in read if new and new <= _words(text)][:1]


def _cite(passage: Passage, quote: str) -> Citation:
    return Citation(passage.source or None, passage.page, passage.title, quote)


def _sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _words(text: str) -> set[str]:
    return set(normalize(re.sub(r"['\u2019]s\b", "", text)).split()) - STOP_WORDS - _QUESTION_WORDS
