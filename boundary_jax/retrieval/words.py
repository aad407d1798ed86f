"""This is BM25's tokeniser. Saved indexes depend on its rules, so each index format keeps its own."""

import re
import unicodedata
from collections.abc import Callable, Iterator

import regex
from icu4py.breakers import WordBreaker

_FORMAT_1_WORD = re.compile(r"\w\w+")
_UNSEEN = regex.compile(r"[\p{Cf}\p{Variation_Selector}--\u200b]", regex.VERSION1)
# The ending of `it's` or `don't` is matched and left out, since `s` and `t` are words in `vitamin S` and `T cell`.
_RUN = regex.compile(r"([\p{L}\p{M}\p{N}]+(?:(?<=\b[a-z])(?:\+\+|#))?)(?:['\u2019][st]\b)?")
_COMPOUND = regex.compile(r"[\p{Han}\p{Hangul}]{3,}")


def words(text: str) -> list[str]:
    """Splits text at spaces and punctuation. ICU finds the words of scripts that use neither."""
    if text.isascii():
        return _RUN.findall(text.lower())
    runs = _RUN.findall(unicodedata.normalize("NFC", _UNSEEN.sub("", text)).casefold())
    return [word for run in runs for word in ((run,) if run.isascii() else _segments(run))]


def _segments(run: str) -> Iterator[str]:
    for segment in WordBreaker(run, ""):
        # NFKC comes last, as it takes apart a Thai vowel that ICU's dictionary has whole.
        yield (word := unicodedata.normalize("NFKC", segment).casefold())
        if _COMPOUND.fullmatch(word):  # Its pairs let a query find a part, or a Korean noun without its particle.
            yield from map(str.__add__, word, word[1:], strict=False)


def format_1_words(text: str) -> list[str]:
    return _FORMAT_1_WORD.findall(text.lower())


Segmenter = Callable[[str], list[str]]
