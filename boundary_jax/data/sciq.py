"""This module locates SciQ on the Hugging Face hub, and makes a corpus of its support paragraphs."""

from collections.abc import Iterable, Iterator

from icu4py.breakers import SentenceBreaker

from boundary_jax.trajectory import Passage

REPOSITORY = "hf://datasets/allenai/sciq"
FILES = {split: f"{REPOSITORY}/data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test")}
_LOCALE = "en@ss=standard"  # With it, an abbreviation such as "Mr." ends no sentence.


def support_sentences(supports: Iterable[str | None]) -> Iterator[Passage]:
    """Yields each distinct sentence as a passage with no title, in the order of first appearance."""
    paragraphs = (" ".join(support.split()) for support in supports if support)
    sentences = (sentence.strip() for paragraph in paragraphs for sentence in SentenceBreaker(paragraph, _LOCALE))
    return (Passage("", sentence) for sentence in dict.fromkeys(sentences) if any(map(str.isalnum, sentence)))
