"""This is the benchmarks' official scorer, which the papers' code uses. It serves comparisons with their figures only.

It deletes ASCII punctuation and knows no other, so `3.5` matches `35`. Rewards and metrics use `answers` instead.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_VERDICTS = frozenset({"yes", "no", "noanswer"})


def normalize(text: str) -> str:
    """Returns the text in lower case, with no ASCII punctuation, articles or extra whitespace."""
    return " ".join(_ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split())


def exact_match(answer: str | None, golds: Sequence[str]) -> float:
    return float(answer is not None and normalize(answer) in map(normalize, golds))


def f1(answer: str | None, golds: Sequence[str]) -> float:
    """Returns the best word-overlap F1 over the gold answers."""
    if answer is None:
        return 0.0
    return max((overlap_f1(normalize(answer), normalize(gold)) for gold in golds), default=0.0)


def overlap_f1(answer: str, gold: str) -> float:
    """Returns the F1 of two texts that are already normalised. Yes and no earn no partial credit."""
    if answer != gold and _VERDICTS & {answer, gold}:
        return 0.0
    answer_words, gold_words = answer.split(), gold.split()
    shared = (Counter(answer_words) & Counter(gold_words)).total()
    return 2 * shared / (len(answer_words) + len(gold_words)) if shared else 0.0
