"""The drafter writes questions a lot at a time, and keeps those that pass every check.

An unanswerable question is written like any other, by a writer that is not told, from a document that the training
corpus lacks. So its wording cannot give it away.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from boundary_jax.drafting.briefs import ONE_HOP, READER, TWO_HOPS
from boundary_jax.drafting.checks import Candidate, Duplicates, fault_of, read_reply, text_of
from boundary_jax.drafting.library import Library
from boundary_jax.drafting.writers import Writer
from boundary_jax.rewards.answers import f1, holds_answer, normalize
from boundary_jax.trajectory import Passage

_LOT, _DISTRACTORS, _DEPTH, _LEAST_WORDS, _LEAST_F1 = 64, 4, 20, 5, 0.8


class Drafter:
    def __init__(self, library: Library, writer: Writer, two_hop_share: float, seed: int) -> None:
        self._library, self._writer, self._two_hop_share = library, writer, two_hop_share
        self._seed, self._duplicates = seed, Duplicates()
        self.written, self.removed = 0, Counter[str]()

    def questions(self) -> Iterator[Candidate]:
        """Yields the kept questions, until every passage has had one written about it."""
        passages, rng = self._library.passages, random.Random(self._seed)
        shuffled = (passages[row] for row in rng.sample(range(len(passages)), len(passages)))
        usable = (passage for passage in shuffled if len(normalize(passage.text).split()) >= _LEAST_WORDS)
        for lot in itertools.batched(usable, _LOT, strict=False):
            replies = self._writer(ONE_HOP, [{"title": passage.title, "passage": passage.text} for passage in lot])
            kept = self._checked([read_reply(reply, (passage,)) for reply, passage in zip(replies, lot, strict=True)])
            kept += self._two_hops(kept)
            rng.shuffle(kept)
            yield from kept

    def _two_hops(self, first_hops: Sequence[Candidate]) -> list[Candidate]:
        tried = [first for first in first_hops if self._rng(first, "hops").random() < self._two_hop_share]
        pairs = [(first, second) for first in tried if (second := self._second_passage(first))]
        materials = [{"subject": first.answer, "clue": first.question, "passage": p.text} for first, p in pairs]
        replies = zip(self._writer(TWO_HOPS, materials), pairs, strict=True)
        return self._checked([read_reply(reply, (*first.evidence, p), first) for reply, (first, p) in replies])

    def _second_passage(self, first: Candidate) -> Passage | None:
        """Returns a passage that also names the first answer. It is another document's, of the same split and place."""
        library, (own,) = self._library, first.evidence
        for passage in library.nearest(first.answer, _DEPTH):
            is_alike = (library.split(passage), library.is_held_out(passage)) == (
                library.split(own),
                library.is_held_out(own),
            )
            is_other = library.document_of(passage) != library.document_of(own)
            if is_alike and is_other and holds_answer(passage.text, first.answer):
                return passage
        return None

    def _checked(self, candidates: Sequence[Candidate | None]) -> list[Candidate]:
        """The checks run from the cheapest to the dearest, and a question counts against the first that it fails."""
        self.written += len(candidates)
        sound = []
        for candidate in candidates:
            if fault := self._fault(candidate) if candidate else "no question written":
                self.removed[fault] += 1
            elif candidate:
                sound.append(candidate)
        read = self._writer(READER, [{"passages": self._shown(each), "question": each.question} for each in sound])
        kept = [each for each, reply in zip(sound, read, strict=True) if _recovers(reply, each.answer)]
        self.removed["not recovered by a reader"] += len(sound) - len(kept)
        return kept

    def _fault(self, candidate: Candidate) -> str | None:
        library = self._library
        if fault := fault_of(candidate):
            return fault
        if not set(candidate.evidence) & set(library.nearest(candidate.question, _DEPTH)):
            return "too vague to find its passage"
        if library.is_held_out(candidate.evidence[-1]):
            found = (
                p
                for query in (candidate.question, f"{candidate.question} {candidate.answer}")
                for p in library.nearest(query, _DEPTH)
            )
            if any(holds_answer(text_of(p), candidate.answer) for p in found if not library.is_held_out(p)):
                return "held out, yet another passage may answer it"
        return "duplicate" if self._duplicates.repeats(candidate) else None

    def _shown(self, candidate: Candidate) -> list[str]:
        """Returns the evidence, shuffled among the passages that a search would confuse it with."""
        others = [p for p in self._library.nearest(candidate.question, _DEPTH) if p not in candidate.evidence]
        distractors = [p for p in others if not holds_answer(text_of(p), candidate.answer)][:_DISTRACTORS]
        shown = [text_of(passage).strip() for passage in (*candidate.evidence, *distractors)]
        return self._rng(candidate, "order").sample(shown, len(shown))

    def _rng(self, candidate: Candidate, use: str) -> random.Random:
        """A question's draws depend on no other question, so its saved replies outlast a change to the others."""
        return random.Random(f"{self._seed} {use} {candidate.question}")


def _recovers(reply: str, answer: str) -> bool:
    """A reader may wrap its answer in a short sentence, but one that copies a passage has not chosen."""
    said = reply.rpartition("</think>")[2].strip()
    return f1(said, [answer]) >= _LEAST_F1 or (holds_answer(said, answer) and len(said.split()) <= 20)
