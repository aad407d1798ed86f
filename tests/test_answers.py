"""The rule that compares answers, the reading of boxes and abstentions, and the official scorer beside them."""

import pytest

from boundary_jax.evaluation.results import estimates, official_values
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.rewards.answers import against_golds, cover_match, exact_match, f1, holds_answer
from boundary_jax.rewards.bapo import Bapo

SAME = [
    ("《青岚夜话》", "青岚夜话"), ("O'Brien", "O\u2019Brien"), ("1914\u20131918", "1914-1918"),
    ("The\u0301re\u0300se", "Thérèse"), ("\uff21\uff22\uff23", "abc"), ("STRASSE", "Straße"), ("\u221240", "-40"),
    ("1,000,000", "1000000"), ("1969.0", "1969"), ("U.S.", "US"), ("J. K. Rowling", "J.K. Rowling"), ("½", "1/2"),
    ("Spider-Man", "Spiderman"), ("Jean-Paul", "Jean Paul"), ("«Oui»", "oui"), ("The Beatles.", "beatles"),
    ("A", "(a)"), ("$", "$"), ("The The", "the the"), ("$5", "5"), ("F♯", "F#"), ("१९४७", "1947"), (".5", "0.5"),
    ("İstanbul", "Istanbul"), ("COVID-19", "covid 19"), ("May 18 , 2018", "May 18, 2018"), ("भारत।", "भारत"),
    ("1914 - 1918", "1914-1918"), ("James A Garfield", "James A. Garfield"),
]  # fmt: skip
DIFFERENT = [
    ("3.5", "35"), ("-40", "40"), ("1/2", "12"), ("C++", "C#"), ("C++", "C"), ("3.10", "3.1"), ("1-2", "12"),
    ("3,5", "35"), ("2:30", "230"), ("10²", "102"), ("1½", "11/2"), ("x<5", "x>5"), ("AB-", "AB+"), ("O-", "O"),
    ("Vitamin A", "Vitamin"), ("A-ha", "ha"), ("€5", "£5"), ("किला", "काला"), ("The", "The The"), ("$", "%"),
    (".5", "5"),
]  # fmt: skip


def outcome_of(block):
    protocol = PROTOCOLS["boxed"]
    return protocol.parse(protocol.split(f"<think>So.</think><answer>{block}</answer>"))


@pytest.mark.parametrize(("answer", "gold"), SAME)
def test_spellings_of_one_answer_match(answer, gold):
    assert [measure(answer, [gold]) for measure in (exact_match, f1, cover_match)] == [1, 1, 1]


@pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
def test_a_mark_that_changes_the_meaning_counts(answer, gold):
    assert exact_match(answer, [gold]) == 0
    assert f1(answer, [gold]) < 1


@pytest.mark.parametrize("gold", ["A", "$", "The The"])
@pytest.mark.parametrize("answer", ["", " ", "Crimson", "a red fox", "?", None])
def test_a_gold_of_articles_or_punctuation_accepts_no_other_answer(answer, gold):
    assert [measure(answer, [gold]) for measure in (exact_match, f1, cover_match)] == [0, 0, 0]


def test_unspaced_scripts_are_compared_by_character():
    assert f1("青岚", ["青岚夜话"]) == pytest.approx(2 / 3)
    assert holds_answer("他写了青岚夜话一书", "青岚夜话")
    assert holds_answer("Vitamin A is in carrots.", "vitamin A")
    assert not cover_match("Napoleon", ["pol"])


@pytest.mark.parametrize(
    "block",
    [
        r"\[ \boxed{\text{Kelder Sound}} \]",
        r"\boxed{\textbf{\text{Kelder}}\ \mathrm{Sound}}",
        r"In \boxed form, that is \boxed{Kelder Sound}",
        r"\boxed{Kelder Sound}, in \boxed form",
        r"\boxed {Kelder~Sound}",
    ],
)
def test_latex_round_an_answer_is_no_part_of_it(block):
    assert outcome_of(block).answer == "Kelder Sound"
    assert Bapo().correctness(outcome_of(block), ["Kelder Sound"]) == 1


@pytest.mark.parametrize(
    "text", ["I don\u2019t know", "I dont know", r"I\ DON'T\ KNOW", r"\text{I do  not}\,\text{know}"]
)
def test_an_abstention_counts_however_it_is_typed(text):
    assert outcome_of(rf"\boxed{{{text}}}").abstained


def test_a_right_answer_that_sounds_like_an_abstention_is_right():
    song = "I Don't Know How to Love Him"
    outcome = outcome_of(rf"\boxed{{{song}}}")
    assert Bapo().correctness(outcome, [song]) == 1
    assert not against_golds(outcome, [song]).abstained
    assert Bapo().correctness(outcome_of(r"\boxed{I don't know}"), [song]) == 0


def test_results_carry_the_official_scores_and_published_comparisons_use_them():
    row = {"golden_answers": ["3.5"], "prediction": "35", "valid": True, "abstained": False, "tool_calls": 2}
    rows = [row | {"searches": [], "reward": 0, "tokens": 1}]
    ours, theirs = {name: found.value for name, found in estimates(rows).items()}, official_values(rows)
    assert [ours[name] for name in ("em", "f1", "official/em", "official/f1")] == [0, 0, 1, 1]
    assert [theirs[name] for name in ("em", "reliability", "tool_productivity")] == [1, 1, 0.5]
