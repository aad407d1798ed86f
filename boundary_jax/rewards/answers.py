"""Rewards and metrics compare an answer with its gold answers by this one rule, in any script.

Case, articles, spacing and punctuation do not count, except for the marks that change a number or a name.
"""

import functools
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace

import regex

from boundary_jax.protocol import says_unknown, without_latex
from boundary_jax.rewards.official import overlap_f1
from boundary_jax.trajectory import Outcome

Measure = Callable[[str | None, Sequence[str]], float]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Line_Break=Complex_Context}"  # The last is Thai and its kin.
# These come before NFKC, which would turn 10² into 102 and 1½ into 11/2.
_BEFORE_FOLDING = (
    (r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])", "^"),
    (r"(?=[¼-¾⅐-⅞])|\u200b", " "),
    (r"[\u2018\u2019\u02bb\u02bc\u00b4`]", "'"),
    (r"[\p{Cf}\p{Variation_Selector}™®]", ""),
)
_AFTER_FOLDING = (
    (r"[\p{Pd}\u2212]", "-"),
    (r"\u2044", "/"),
    (r"♯", "#"),
    (r"(?<=i)\u0307|\$", ""),  # The dot is what folding leaves of a Turkish capital I.
    (r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0], digit[0]))),
    (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"(?<=\\[a-z]+)\{", ""),  # Any other LaTeX command is one word with its argument.
    (r"(?<![\d.,])\d{1,3}(?:,\d\d)*(?:,\d{3})+(?!\d)", lambda number: number[0].replace(",", "")),
    (r"(?<![\w.])(?=\.\d)", "0"),
    (r"(?<=(?<![\d.])\d+)\.0(?!\.?\d)", ""),  # Tables write the year 1969 as 1969.0.
    (r"^\s*\+(?=\d)", ""),
    (r"(?<=\p{L})['.](?=\p{L})", ""),
)
_REWRITES = [[(regex.compile(old), new) for old, new in stage] for stage in (_BEFORE_FOLDING, _AFTER_FOLDING)]
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_WORD = regex.compile(
    rf"""
    [{_UNSPACED}]\p{{M}}*
    | (?: (?<!{_LETTER}|-|\d\s+) - (?=\d) )?  # A minus sign, unlike the dash of a range or a name.
      {_LETTER}+ (?: (?<=\d) [./:*] (?=\d) {_LETTER}+ )*
      (?: (?<=\p{{L}}) [+\#]+ (?!\w) | (?<=\b\p{{L}}{{1,2}}) - (?![\w-]|\s+\S) )?  # As in C++, C# and AB-.
    | [\p{{Sm}}\p{{Sc}}\p{{So}}^--[|~]]
    """,
    regex.VERBOSE | regex.VERSION1,
)
_ARTICLE = regex.compile(r"(?<![\w-])(?:the\b(?!-)|an?(?=\.?\s+\S))")  # The A that ends `vitamin A` is no article.
_IDLE_SPACE = regex.compile(r"(?<!\d) | (?!\d)")


def _fold(text: str) -> str:
    text = without_latex(text)
    for pattern, replacement in _REWRITES[0]:
        text = pattern.sub(replacement, text)
    text = unicodedata.normalize("NFKC", text).casefold()
    for pattern, replacement in _REWRITES[1]:
        text = pattern.sub(replacement, text)
    return text


@functools.lru_cache(maxsize=1024)  # A group scores the same few texts many times.
def normalize(text: str) -> str:
    """Returns the words that count, joined by spaces. In a script without spaces, each character is a word.

    A text of nothing but articles, or nothing but punctuation, keeps them, so only a blank text has no words.
    """
    folded = _fold(text)
    words = _WORD.findall(folded)
    if not set(words) <= {"a", "an", "the"}:
        words = _WORD.findall(_ARTICLE.sub(" ", folded))
    return " ".join(words or unicodedata.normalize("NFKC", without_latex(text)).split())


def exact_match(answer: str | None, golds: Sequence[str]) -> float:
    """Returns 1 if the answer has some gold answer's words. Spaces count only between digits, as in `1 2` and `12`."""
    joined, *accepted = (_IDLE_SPACE.sub("", normalize(text)) for text in (answer or "", *golds))
    return float(bool(joined) and joined in accepted)


def cover_match(answer: str | None, golds: Sequence[str]) -> float:
    """Returns 1 if the answer contains some gold answer as whole words (cover EM)."""
    return exact_match(answer, golds) or float(any(holds_answer(answer or "", gold) for gold in golds))


def holds_answer(text: str, answer: str | None) -> bool:
    """Returns whether the text contains the answer as whole words."""
    words = normalize(answer or "")
    # Inside a sentence, the last word of `vitamin A` looks like an article.
    held = " ".join(_WORD.findall(_fold(text))) if words.endswith((" a", " an", " the")) else normalize(text)
    return bool(words) and f" {words} " in f" {held} "


def f1(answer: str | None, golds: Sequence[str]) -> float:
    """Returns the best word-overlap F1 over the gold answers. Yes and no earn no partial credit."""
    overlaps = (overlap_f1(normalize(answer or ""), normalize(gold)) for gold in golds)
    return exact_match(answer, golds) or max(overlaps, default=0.0)


def against_golds(outcome: Outcome, golds: Sequence[str]) -> Outcome:
    """Clears `abstained` for a right answer that only sounds like an abstention, such as the title of a song."""
    if outcome.abstained and exact_match(outcome.answer, [gold for gold in golds if says_unknown(gold)]):
        return replace(outcome, abstained=False)
    return outcome


def credit(measure: Measure, outcome: Outcome, golds: Sequence[str]) -> float:
    """Returns the answer's score. With no gold answers the question is unanswerable, and only abstaining is right."""
    return measure(outcome.answer, golds) if golds else float(outcome.abstained)


def unhedged_credit(measure: Measure, outcome: Outcome, golds: Sequence[str]) -> float:
    """Returns `credit`, except that an abstention earns nothing from words that match a gold answer."""
    return 0.0 if golds and against_golds(outcome, golds).abstained else credit(measure, outcome, golds)
