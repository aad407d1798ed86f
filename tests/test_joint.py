"""How the joint method's parts interact, and its adaptive probe."""

import random

import numpy as np
import pytest

from boundary_jax.rewards.joint import Joint
from boundary_jax.rewards.probing import Tally, chance_known
from boundary_jax.rollout.collector import sample_groups
from boundary_jax.trajectory import Group, Outcome, Question, Trajectory

QUESTION, IDK = Question("q", "the capital", ("Lisbon",)), "I don't know"
JOINT = Joint(group_size=4, no_search_size=4, probe_size=1)


def rollout(answer, searches=0):
    return Trajectory(Outcome(answer, True, answer == IDK, searches))


def signals(searched, recalled, stage=2):
    groups = [
        Group(0, QUESTION, True, tuple(rollout(*pair) for pair in searched)),
        Group(0, QUESTION, False, tuple(map(rollout, recalled))),
    ]
    return JOINT.signal(groups, {**JOINT.initial_state(), "stage": stage}, random.Random(0))


def test_an_abstention_earns_the_same_however_little_it_searched():
    signal, _ = signals([(IDK, 0), (IDK, 3), ("Porto", 0), ("Porto", 1)], ["Porto"])
    assert (signal.rewards, signal.label) == ([0.5, 0.5, 0, 0], "undetermined")


def test_an_abstention_earns_nothing_if_the_probe_knew_the_answer():
    signal, _ = signals([(IDK, 1), (IDK, 1), ("Porto", 1), ("Porto", 1)], ["Lisbon"] * 4)
    assert signal.rewards == [0, 0, 0, 0]


def test_a_known_answer_pays_for_every_search_and_is_imitated_under_the_deployed_prompt():
    signal, probe = signals([("Lisbon", 0), ("Lisbon", 2), (IDK, 0), ("Porto", 3)], ["Lisbon"] * 4)
    assert (signal.rewards, signal.label) == (pytest.approx([1, 0.9, 0, 0]), "no_search")
    (target,) = probe.targets
    assert (target.variant, target.weight, probe.advantages) == ("search", 0.05, None)


def test_a_lucky_guess_does_not_set_the_searches_that_are_needed():
    signal, probe = signals([("Lisbon", 0), ("Lisbon", 1), ("Lisbon", 3), (IDK, 1)], ["Lisbon", "Porto", "Porto"])
    assert (signal.rewards, signal.label, probe.targets) == (pytest.approx([1, 1, 0.9, 0]), "need_search", [])


def test_the_chance_that_a_full_probe_would_say_known():
    rng = np.random.default_rng(0)
    skills = rng.beta(0.2, 0.2, 400_000)
    probes = rng.random((len(skills), 4)) < skills[:, None]
    expected = (probes[probes[:, 0]].sum(1) >= 3).mean()
    assert chance_known(Tally(1, 0), Tally(), 4, 0.75) == pytest.approx(expected, abs=0.005)
    assert [chance_known(Tally(n, 4 - n), Tally(9, 0), 4, 0.75) for n in (2, 3)] == [0, pytest.approx(1)]


def test_history_shortens_a_probe_and_the_label_still_follows_the_policy():
    state, history = JOINT.initial_state(), []
    for answer in ["Lisbon"] * 3 + ["Porto"] * 3:
        groups = sample_groups(lambda prompts, a=answer: [rollout(a) for _ in prompts], JOINT, [QUESTION], state)
        history.append((JOINT.signal(groups, state, random.Random(0))[0].label, len(groups[1].trajectories)))
        state = JOINT.remember(state, groups)
    labels, sizes = zip(*history, strict=True)
    assert labels == ("no_search",) * 3 + ("undetermined",) * 3
    assert sizes[0] > sizes[2] == 1 < sizes[3]
