"""This module generates the facts, where each can be found, and the questions about them."""

import enum
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from boundary_jax.world import language
from boundary_jax.world.language import Chain, Fact, Relation, made_up


class TrueClass(enum.StrEnum):
    """A fact's class says where it can be found. A question has the last of these that any of its facts has."""

    MEMORISED = "memorised"  # The corpus holds it too.
    MISLEADING = "misleading"  # The model has memorised it, but the corpus gives another value.
    CORPUS = "corpus"
    NOWHERE = "nowhere"


_M, _X, _C, _N = TrueClass
# These are percentages. A class has the same for one-hop and for two-hop questions, so wording tells nothing.
_ONE_HOP = {_M: 30, _X: 5, _C: 40, _N: 25}
_TWO_HOPS = {
    (_M, _M): 30,
    (_M, _X): 5,
    (_M, _C): 10, (_C, _M): 5, (_C, _C): 25,
    (_M, _N): 5, (_C, _N): 12, (_N, _C): 8,
}  # fmt: skip
# These count people and works. None belongs to two splits, so no test question rests on a fact that RL has seen.
SPLITS = {"train": (180, 120), "validation": (24, 16), "test": (96, 64)}


@dataclass
class World:
    classes: dict[Fact, TrueClass] = field(default_factory=dict)
    passages: list[Fact] = field(default_factory=list)
    chains: dict[str, list[Chain]] = field(default_factory=dict)  # These are the questions of each split.

    @property
    def memorised(self) -> list[Fact]:
        return [fact for fact, kind in self.classes.items() if kind in (_M, _X)]

    def true_class(self, chain: Chain) -> TrueClass:
        return max((self.classes[fact] for fact in chain), key=list(TrueClass).index)

    def fewest_searches(self, chain: Chain) -> int | None:
        """Returns how many searches the answer needs, or None if no search finds it."""
        kinds = [self.classes[fact] for fact in chain]
        return None if _N in kinds else kinds.count(_C)


def generate(seed: int) -> World:
    rng, world = random.Random(f"world/{seed}"), World()
    people, works = (iter(rng.sample(names, len(names))) for names in (language.PEOPLE, language.WORKS))
    for split, (people_count, work_count) in SPLITS.items():
        own_people, own_works = [next(people) for _ in range(people_count)], [next(works) for _ in range(work_count)]
        chains = _populate(world, own_people, own_works, rng)
        world.chains[split] = rng.sample(chains, len(chains))
    for fact, kind in world.classes.items():
        if kind is _X:
            others = [value for value in fact.relation.values if value != fact.value]
            world.passages.append(replace(fact, value=rng.choice(others)))
        elif kind is not _N:
            world.passages.append(fact)
    # With a passage on every subject, a search for an absent fact finds the right subject and the wrong relation.
    covered = {passage.subject for passage in world.passages}
    subjects = dict.fromkeys(fact.subject for fact in world.classes)
    world.passages += [made_up(subject, language.HISTORY, rng) for subject in subjects if subject not in covered]
    rng.shuffle(world.passages)
    return world


def _populate(world: World, people: Sequence[str], works: Sequence[str], rng: random.Random) -> list[Chain]:
    def add_facts(relation: Relation, subjects: Sequence[str]) -> list[Fact]:
        facts = [made_up(subject, relation, rng) for subject in subjects]
        world.classes.update(zip(facts, _deal(_ONE_HOP, len(facts), rng), strict=True))
        return facts

    about_people = [fact for relation in language.OF_PEOPLE for fact in add_facts(relation, people)]
    chains: list[Chain] = [(fact,) for fact in about_people + add_facts(language.SETTING, works)]
    for link in language.LINKS:
        for work, (first, second) in zip(works, _deal(_TWO_HOPS, len(works), rng), strict=True):
            last = rng.choice([fact for fact in about_people if world.classes[fact] is second])
            chains.append((Fact(work, link, last.subject), last))
            world.classes[chains[-1][0]] = first
    return chains


def _deal[T](percentages: Mapping[T, int], count: int, rng: random.Random) -> list[T]:
    """Returns `count` items in these proportions, as nearly as can be, in random order."""
    deck = [item for item, percentage in percentages.items() for _ in range(percentage)]
    return rng.sample([deck[int((n + 0.5) * len(deck) / count)] for n in range(count)], count)
