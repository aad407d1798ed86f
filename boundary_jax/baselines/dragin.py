"""DRAGIN (arXiv 2403.10081) searches when the model writes a word that is both uncertain and much attended to."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boundary_jax.engines.engine import Inspect
from boundary_jax.retrieval.bm25 import STOP_WORDS
from boundary_jax.rewards.baselines import EmGrpo
from boundary_jax.rewards.method import State
from boundary_jax.rollout.episode import THINK_END, Coroutine, Episode, Player
from boundary_jax.rollout.episode import State as RolloutState
from boundary_jax.rules import Count
from boundary_jax.trajectory import Tokens, Trajectory

_WORD = re.compile(r"</?\w+>|\w+(?:'\w+)?[.!?]?")
_FUNCTION_WORDS = STOP_WORDS | {"a", "i", "what", "which", "who", "when", "where", "how", "from", "has", "have", "did"}


class Word(NamedTuple):
    text: str
    tokens: list[int]  # These are its positions in the context.

    @property
    def is_content(self) -> bool:
        return self.text.strip(".!?").lower() not in _FUNCTION_WORDS


def scores(entropies: Sequence[float], attention: Sequence[float]) -> np.ndarray:
    """Returns n H_i a_i / sum(a) for the n words of a sentence."""
    return len(entropies) * np.multiply(entropies, attention) / np.sum(attention)


def query_words(earlier: Sequence[Word], paid: np.ndarray, count: int) -> list[str]:
    """Returns the most attended content words, in their order. `paid` has a row for each uncertain token."""
    weights = (paid / paid.sum(1, keepdims=True)).mean(0)
    ranked = sorted((word for word in earlier if word.is_content), key=lambda word: -weights[word.tokens].sum())
    return [word.text.strip(".!?") for word in sorted(ranked[:count], key=lambda word: word.tokens[0])]


def _words(episode: Episode, tokens: Tokens, start: int, wanted: str = "") -> list[Word]:
    """Returns the words of these tokens, which begin at `start` in the context, or only those of the text `wanted`."""
    decode, counts = episode.env.tokenizer.decode, range(len(tokens) + 1)
    text, ends = decode(tokens), [len(decode(tokens[:count])) for count in counts]
    first = text.rfind(wanted) if wanted and wanted in text else 0
    found = _WORD.finditer(text, first, first + len(wanted) if wanted and wanted in text else len(text))
    spans = ((m[0], bisect.bisect_right(ends, m.start()) - 1, bisect.bisect_left(ends, m.end())) for m in found)
    return [Word(word, list(range(start + low, start + high))) for word, low, high in spans if word[0] != "<"]


@dataclass(frozen=True, kw_only=True)
class Dragin(EmGrpo):
    theta: float = 1.0
    query_size: Count = 25

    def player(self, state: State, training: bool = False) -> Player:
        return lambda episode: self._play(episode) if episode.task.may_search else episode.play()

    def _play(self, episode: Episode) -> Coroutine[Trajectory]:
        state = episode.start()
        while not (thought := (yield from episode.think(state))).ending and state.turn < episode.env.max_searches:
            kept, query = yield from self._trigger(episode, thought)
            if not query:
                break
            state = yield from episode.search_for(episode.force(episode.open_thought(state), kept + THINK_END), query)
        return (yield from episode.answer(thought))

    def _trigger(self, episode: Episode, state: RolloutState) -> Coroutine[tuple[str, str]]:
        """Returns the text before the first sentence that triggers, and its query. The first after a search cannot."""
        new, context = state.spans[-1].tokens, state.context
        start, sentences = len(context) - len(new), [list[Word]()]
        for word in (words := _words(episode, new, start)):
            sentences[-1].append(word)
            sentences += [[]] * word.text.endswith((".", "!", "?"))
        if not (sentences := list(filter(None, sentences))[bool(state.turn) :]):
            return "", ""
        whole, alone = (yield Inspect(context, len(new))), (yield Inspect(new))
        for sentence in sentences:
            within = [np.array(word.tokens) - start for word in sentence]
            found = scores([whole.entropies[at].mean() for at in within], [alone.received[at].sum() for at in within])
            if hits := [word for word, score in zip(sentence, found, strict=True) if score > self.theta]:
                hits = [word for word in hits if word.is_content] or hits
                asked = _words(episode, state.prompt, 0, episode.task.question.text)
                earlier = [word for word in asked + words if word not in hits and word.tokens[0] < hits[-1].tokens[0]]
                paid = whole.attention[[position - 1 for word in hits for position in word.tokens]]
                kept = episode.env.tokenizer.decode(context[start : sentence[0].tokens[0]])
                return kept, " ".join(query_words(earlier, paid, self.query_size))
        return "", ""
