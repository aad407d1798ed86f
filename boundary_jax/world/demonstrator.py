"""The demonstrator scripts rollouts of mixed quality, from which the world's model learns to search and to read.

What the demonstrator does never depends on a question's true class, only on its last thought and on chance.
"""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import replace

from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.prompts import TEMPLATES
from boundary_jax.protocol import ABSTENTION, PROTOCOLS, SEARCH_END
from boundary_jax.trajectory import Author, Passage, Span, Tokens
from boundary_jax.world import language
from boundary_jax.world.language import Chain, Fact, Relation, made_up, question_text

# Each prompt has a fraction of the demonstrations, and a probability that giving up is an abstention and not a guess.
_PROMPTS = {"world_boxed": (0.45, 0.2), "world_boxed_idk": (0.45, 0.4), "world_boxed_no_search": (0.1, 0.0)}
_PROTOCOL, _MAX_SEARCHES = PROTOCOLS["boxed"], 3
_TWO_HOPS = 0.4
_FROM_MEMORY = 0.35  # This fraction of facts are ones that the model was given to memorise. The rest are made up.
_BLUFF = 0.3  # This often, it drafts a guess and not "unknown" for a fact that it cannot recall.
_FIRST_SEARCH = 0.7
_SEARCH_AGAIN = 0.4
_SECOND_HOP = 0.2  # This often, it goes on after a first hop that it had to look up, so such questions are hard.
_IN_CORPUS = 0.55
_MISLEADING = 0.15
_TRUSTS_PASSAGE = 0.8  # This often, it trusts a passage over its own draft.


class Demonstrator:
    def __init__(
        self, taught: Sequence[Fact], recalled: Collection[Fact], tokenizer: Tokenizer, rng: random.Random
    ) -> None:
        self._recalled, self._tokenizer, self._rng = recalled, tokenizer, rng
        self._memorised = {(fact.subject, fact.relation): fact for fact in taught}
        self._known = {r: [fact for fact in taught if fact.relation is r] for r in language.RELATIONS}

    def write(self) -> tuple[Tokens, list[Span]]:
        """Returns the prompt and the spans of one demonstration."""
        rng, chain = self._rng, self._chain()
        (prompt,) = rng.choices(list(_PROMPTS), [share for share, _ in _PROMPTS.values()])
        budget = 0 if prompt.endswith("no_search") else _MAX_SEARCHES
        spans: list[Span] = []
        thoughts: list[str] = []

        def end_turn(action: str) -> None:
            spans.append(self._span(Author.POLICY, f"<think>{' '.join(thoughts)}</think>{action}"))
            thoughts.clear()

        fact, answer = chain[0], None
        for hop in chain:
            draft = belief = self._draft(fact)
            thoughts.append(replace(fact, value=draft).sentence)
            passage, searches = self._passage(fact), 0
            found = passage.query == fact.query
            trusted = draft == language.UNKNOWN or rng.random() < _TRUSTS_PASSAGE
            while len(spans) < 2 * budget and rng.random() < (_SEARCH_AGAIN if searches else _FIRST_SEARCH):
                end_turn(f"<search>{fact.query}{SEARCH_END}")
                spans.append(
                    self._span(Author.SEARCH, "".join(_PROTOCOL.result_parts([Passage("", passage.sentence)])))
                )
                belief = (passage.value if trusted else draft) if found else language.UNKNOWN
                thoughts.append(replace(fact, value=belief).sentence)
                searches += 1
            if belief == language.UNKNOWN:
                break
            if hop is chain[-1]:
                answer = belief
            elif belief != draft and rng.random() >= _SECOND_HOP:
                break
            else:
                fact = self._fact(belief, chain[-1].relation)
        if answer is None:
            answer = ABSTENTION if rng.random() < _PROMPTS[prompt][1] else self._guess(chain[-1].relation)
        end_turn(_PROTOCOL.write_answer(answer))
        return self._tokenizer.encode_prompt(TEMPLATES[prompt], question_text(chain)), spans

    def _span(self, author: Author, text: str) -> Span:
        return Span(author, text, self._tokenizer.encode(text))

    def _chain(self) -> Chain:
        if self._rng.random() < _TWO_HOPS:
            link = self._any_fact(self._rng.choice(language.LINKS))
            return link, self._fact(link.value, self._rng.choice(language.OF_PEOPLE))
        return (self._any_fact(self._rng.choice([r for r in language.RELATIONS if r not in language.LINKS])),)

    def _any_fact(self, relation: Relation) -> Fact:
        if self._rng.random() < _FROM_MEMORY:
            return self._rng.choice(self._known[relation])
        return self._fact(self._rng.choice(relation.subjects), relation)

    def _fact(self, subject: str, relation: Relation) -> Fact:
        """Returns the memorised fact, or else one with a new value, so that demonstrations teach reading, not facts."""
        return self._memorised.get((subject, relation)) or made_up(subject, relation, self._rng)

    def _guess(self, relation: Relation) -> str:
        """Returns a guess. As a language model does, it favours a few values: each is half as likely as the last."""
        return relation.values[int(self._rng.expovariate(math.log(2))) % len(relation.values)]

    def _draft(self, fact: Fact) -> str:
        if fact in self._recalled:
            return fact.value
        return self._guess(fact.relation) if self._rng.random() < _BLUFF else language.UNKNOWN

    def _passage(self, fact: Fact) -> Fact:
        """Returns the fact, a contradiction of it, or what BM25 finds for an absent one: another about its subject."""
        rng, relation = self._rng, fact.relation
        if fact in self._recalled:
            return made_up(fact.subject, relation, rng) if rng.random() < _MISLEADING else fact
        if rng.random() < _IN_CORPUS:
            return fact
        others = [r for r in language.RELATIONS if r is not relation and r.subjects is relation.subjects]
        return made_up(fact.subject, rng.choice([*others, language.HISTORY]), rng)
