"""This module defines the world's words and sentences."""

import itertools
import random
from dataclasses import dataclass

_GIVEN_NAMES = """Aldo Brin Cato Dara Edric Fenna Galt Hesper Ilka Joren Kesh Lio Mira Nilo Orla Pell
    Quin Runa Soren Tamsin Ulric Vela Wynn Xara Yorick Zeva Anwen Borin Cyra Dov Elka Faro"""
_FAMILY_NAMES = """Ashgrim Belcor Corvath Drumm Eskell Farrok Gannick Holvar Iverak Jessock Korrin Lomrak Marrik
    Nesbek Orrick Pellam Quarn Rudvik Salk Thorvald Umbrek Voss Wexler Yarrok Zandt Arvik Brask Crell Dunmar
    Elvund Fask Grell"""
_TITLE_STARTS = """Amber Bitter Broken Crimson Distant Empty Frozen Gentle Golden Hidden Hollow Iron Last Lonely
    Narrow Pale Quiet Restless Secret Silver Stolen Sunken Wild Winter"""
_TITLE_ENDS = """Anchor Bell Bridge Candle Crown Feather Garden Gate Harbor Island Lantern Letter Meadow Mirror
    Orchard River Road Shadow Song Storm Tide Tower Valley Voyage"""
_TOWN_STARTS, _TOWN_ENDS = "Brav Cald Dorn Mor Tarn Wyl", "by ford holm wick"
_TRADES = """archer baker barber brewer carpenter clerk cobbler cook dyer farmer fisher glazier hunter judge mason
    merchant miller painter potter sailor scribe shepherd tailor weaver"""


def _pairs(firsts: str, seconds: str, between: str = " ") -> tuple[str, ...]:
    return tuple(map(between.join, itertools.product(firsts.split(), seconds.split())))


# A name has two words, so that a small vocabulary names many things and no one word identifies any.
PEOPLE = _pairs(_GIVEN_NAMES, _FAMILY_NAMES)
WORKS = _pairs(_TITLE_STARTS, _TITLE_ENDS)
TOWNS = _pairs(_TOWN_STARTS, _TOWN_ENDS, between="")
TRADES = tuple(_TRADES.split())
UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Relation:
    name: str
    subjects: tuple[str, ...]
    values: tuple[str, ...]


BIRTHPLACE, TRADE = Relation("birthplace", PEOPLE, TOWNS), Relation("trade", PEOPLE, TRADES)
SETTING = Relation("setting", WORKS, TOWNS)
OF_PEOPLE = (BIRTHPLACE, TRADE)
LINKS = (Relation("author", WORKS, PEOPLE), Relation("translator", WORKS, PEOPLE))  # A two-hop question starts here.
RELATIONS = (*OF_PEOPLE, SETTING, *LINKS)
HISTORY = Relation("history", PEOPLE + WORKS, ("obscure",))  # No question asks for it.


@dataclass(frozen=True)
class Fact:
    subject: str
    relation: Relation
    value: str

    @property
    def sentence(self) -> str:
        return f"{self.subject}'s {self.relation.name} is {self.value}."

    @property
    def query(self) -> str:
        return f"{self.subject} {self.relation.name}"


def made_up(subject: str, relation: Relation, rng: random.Random) -> Fact:
    return Fact(subject, relation, rng.choice(relation.values))


Chain = tuple[Fact, ...]  # A chain holds the one or two facts that lead to an answer.


def question_text(chain: Chain) -> str:
    return "What is " + "".join(f"the {fact.relation.name} of " for fact in reversed(chain)) + f"{chain[0].subject}?"
