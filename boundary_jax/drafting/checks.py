"""These are the checks of a drafted question that need no model. Each returns the name of the fault that it finds."""

import re
from dataclasses import dataclass

import Stemmer

from boundary_jax.retrieval.bm25 import STOP_WORDS
from boundary_jax.rewards.answers import holds_answer, normalize
from boundary_jax.trajectory import Passage

_ANSWER_WORDS, _QUESTION_WORDS, _ALIKE = 5, range(4, 61), 0.7
# The briefs show the answer first, but a writer may use either order, and Markdown or JSON.
_QUESTION = re.compile(r'\bquestion\W*:[\s*"]*(.+?\?)', re.IGNORECASE)
_ANSWER = re.compile(r'\banswer\W*:[ \t*"]*(.+?)(?=[\s*",]*\bquestion\W*:|$)', re.IGNORECASE | re.MULTILINE)
_LEANING = re.compile(
    r"\b(?:(?:the|this|that|these|given|above|following) (?:passage|text|document|article|excerpt|context|section|page"
    r"|paragraph|table|example|figure|author|study|chapter)s?\b(?! of)|mentioned|described|above|below|following"
    r"|information (?:provided|given)|this|these|he|she|they)\b",
    re.IGNORECASE,
)
_SECOND_QUESTION = re.compile(r"\band (?:what|which|who|why|how|when|where)\b", re.IGNORECASE)
_ONE_OF_MANY = re.compile(r"\b(?:what|which) (?:is|are|was|were) (?:another|an example|one|some)\b", re.IGNORECASE)
_CROSS_REFERENCE = re.compile(r"(?:figure|table|section|chapter|equation) (?:\d|above|below)", re.IGNORECASE)
_STEMMER = Stemmer.Stemmer("english")


@dataclass(frozen=True)
class Candidate:
    question: str
    answer: str
    evidence: tuple[Passage, ...]  # There is one for each hop, and the last holds the answer.
    first_hop: Candidate | None = None


def read_reply(reply: str, evidence: tuple[Passage, ...], first_hop: Candidate | None = None) -> Candidate | None:
    said = reply.rpartition("</think>")[2]
    if not ((question := _QUESTION.search(said)) and (answer := _ANSWER.search(said))):
        return None
    return Candidate(question[1].strip(), answer[1].strip(' \t\r*".},'), evidence, first_hop)


def text_of(passage: Passage) -> str:
    return f"{passage.title} {passage.text}"


def _stems(text: str) -> set[str]:
    return set(_STEMMER.stemWords(list(set(normalize(text).split()) - STOP_WORDS)))


def fault_of(candidate: Candidate) -> str | None:
    answer, first = normalize(candidate.answer), candidate.first_hop
    if not 0 < len(answer.split()) <= _ANSWER_WORDS or answer in ("yes", "no"):
        return "no short answer"
    if _SECOND_QUESTION.search(candidate.question):
        return "asks two things"
    if _ONE_OF_MANY.search(candidate.question):
        return "has many answers"
    if not holds_answer(candidate.evidence[-1].text, candidate.answer):
        return "not grounded"
    # An answer that is mostly the question's own words says nothing new.
    telling = _stems(candidate.answer)
    is_echo = 2 * len(telling & _stems(candidate.question)) > len(telling)
    if is_echo or any(holds_answer(candidate.question, each.answer) for each in (candidate, first) if each):
        return "leaks the answer"
    leans = _LEANING.search(candidate.question) or _CROSS_REFERENCE.match(candidate.answer)
    if leans or len(normalize(candidate.question).split()) not in _QUESTION_WORDS:
        return "does not stand on its own"
    if first and holds_answer(text_of(candidate.evidence[0]), candidate.answer):
        return "needs only one hop"
    return None


class Duplicates:
    """A question repeats another if it has the same wording, or the same answer and mostly the same words."""

    def __init__(self) -> None:
        self._wordings: set[str] = set()
        self._by_answer: dict[str, list[frozenset[str]]] = {}

    def repeats(self, candidate: Candidate) -> bool:
        """It also remembers a question that is new."""
        wording = normalize(candidate.question)
        words = frozenset(wording.split()) - STOP_WORDS
        alike = self._by_answer.setdefault(normalize(candidate.answer), [])
        if wording in self._wordings or any(len(words & other) >= _ALIKE * len(words | other) for other in alike):
            return True
        self._wordings.add(wording)
        alike.append(words)
        return False
