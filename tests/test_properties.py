"""What holds of the parser, the rewards and the packer for any input. The examples are the same in every run."""

import math
import random
from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boundary_jax.config import make_method, packaged_configs
from boundary_jax.configs import systems
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.rewards.advantages import standardize
from boundary_jax.rewards.akbe import Akbe
from boundary_jax.rewards.answers import exact_match, f1
from boundary_jax.rewards.bapo import Bapo
from boundary_jax.rewards.counterfactual import Counterfactual
from boundary_jax.rewards.joint import Joint
from boundary_jax.rewards.method import checked_signal
from boundary_jax.rewards.saas import Saas
from boundary_jax.rollout.collector import sample_groups
from boundary_jax.training.packing import Example, pack
from boundary_jax.trajectory import Author, Group, Outcome, Passage, Question, Span, Trajectory

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

TAGS = [f"<{slash}{tag}>" for tag in ("think", "search", "answer", "result", "information") for slash in ("", "/")]
soup = st.lists(st.sampled_from([*TAGS, "\\boxed{", "\\boxed ", "{", "}", " ", "\n", "a", "I don't know"])).map("".join)
words = st.text("abc é'", min_size=1).filter(str.strip)
protocols = st.sampled_from(list(PROTOCOLS.values()))


@given(protocols, soup)
def test_any_text_splits_without_loss_and_parses(protocol, text):
    spans = protocol.split(text)
    outcome = protocol.parse(spans)
    assert "".join(span.text for span in spans) == text
    assert outcome.searches <= sum(span.author is Author.SEARCH for span in spans) <= text.count("</search>")
    assert outcome.answer is not None or not outcome.valid


@given(protocols, st.lists(st.tuples(words, soup), max_size=4), words)
def test_no_passage_changes_what_a_well_formed_rollout_amounts_to(protocol, searches, answer):
    spans = []
    for query, passage in searches:
        spans.append(Span(Author.POLICY, f"<think>so</think>{protocol.write_search(query)}"))
        spans.append(Span(Author.SEARCH, "".join(protocol.result_parts([Passage("", passage)]))))
    outcome = protocol.parse([*spans, Span(Author.POLICY, f"<think>so</think>{protocol.write_answer(answer)}")])
    assert replace(outcome, answer=outcome.answer.strip()) == Outcome(answer.strip(), True, False, len(searches))


@given(st.text(), st.text())
def test_answer_scores(first, second):
    assert 0 <= f1(first, [second]) == pytest.approx(f1(second, [first]))
    assert f1(first, [second]) <= f1(first, [second, first]) <= 1
    assert exact_match(first, [second]) == exact_match(second, [first]) <= f1(first, [second])
    assert exact_match(first, [first]) == bool(first.strip())


@given(st.lists(st.sampled_from([-1, 0, 0.1, 0.35, 0.5, 0.95, 1]), min_size=2, max_size=16))
def test_advantages_sum_to_zero_and_keep_the_order(rewards):
    advantages = standardize(rewards)
    assert abs(sum(advantages)) < 1e-9
    assert any(advantages) == (len(set(rewards)) > 1)
    assert np.argsort(advantages, kind="stable").tolist() == np.argsort(rewards, kind="stable").tolist()


def play(method, seed, steps=4, stage=1):
    """Yields each step's groups and signals, for a random policy whose skill differs by question."""
    questions = [Question(str(n), f"q{n}", ("red fox",)) for n in range(12)]
    state, rng = {**method.initial_state(), "stage": stage}, random.Random(seed)

    def rollout(question, search):
        number = int(question.id)
        skill = (0, 0.1, 0.6, 0.97)[number % 4 if search else number // 3]
        wrong = ["I don't know"] * (number % 3 == 0) + ["cat", "dog", "owl", "hen", "ant"][: number + 1]
        answer = "red fox" if rng.random() < skill else rng.choice(wrong + ["fox"] * (skill > 0))
        outcome = Outcome(answer, rng.random() < 0.95, answer == "I don't know", rng.randrange(4) * search)
        return Trajectory(outcome, (Span(Author.POLICY, "x" * rng.randrange(1, 9)),), query_confidence=rng.random())

    for step in range(1, steps + 1):
        groups = sample_groups(
            lambda wanted: [rollout(q, d.variant == "search") for q, d in wanted], method, questions, state
        )
        groups += [
            Group(n, question, variant, tuple(rollout(question, variant == "search") for _ in range(size)), frozen=True)
            for n, question in enumerate(questions)
            for variant, size in method.frozen_sizes().items()
        ]
        yield groups, checked_signal(method, groups, state, random.Random(step))
        state = method.observe(method.remember(state, groups), step, score=0.5)


# Whole systems read turns, passages and entropies, which these rollouts lack. test_systems.py has their rules.
CONFIGS = [get() for name, get in packaged_configs().items() if name not in systems.CONFIGS]
METHODS = [kind() for kind in dict.fromkeys(type(make_method(config)) for config in CONFIGS)]
seeds, stages = st.integers(0, 2**32), st.sampled_from([1, 2])


@settings(max_examples=10)
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
@given(seed=seeds, stage=stages)
def test_every_method_is_pure_and_imitates_nothing_wrong(method, seed, stage):
    history = list(play(method, seed, 2, stage))
    assert history == list(play(method, seed, 2, stage))
    for groups, signals in history:
        for group, signal in zip(groups, signals, strict=True):
            assert all(-2 <= reward <= 1 for reward in signal.rewards)
            assert all(group.outcomes[t.rollout].answer in ("red fox", "I don't know") for t in signal.targets)


@settings(max_examples=20)
@pytest.mark.parametrize("method", [Bapo(), Saas(), Akbe(), Joint()], ids=lambda method: type(method).__name__)
@given(seed=seeds, stage=stages)
def test_a_right_answer_beats_any_abstention_in_its_group(method, seed, stage):
    for groups, signals in play(method, seed, 2, stage):
        for group, signal in zip(groups, signals, strict=True):
            pairs = [(o, reward) for o, reward in zip(group.outcomes, signal.rewards, strict=True) if o.valid]
            right = [reward for outcome, reward in pairs if outcome.answer == "red fox"]
            assert not right or all(reward <= 0 < min(right) for outcome, reward in pairs if outcome.abstained)


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, tuple):
        return [value[1:]]
    return [1] if value is None else [value + 1, max(1, value // 4)] if isinstance(value, int) else [value / 4, 0.3]


# These rollouts have no decisions. test_counterfactual.py does the same for the method that needs them.
@pytest.mark.parametrize("method", [m for m in METHODS if m != Counterfactual()], ids=lambda m: type(m).__name__)
def test_every_field_of_a_method_has_an_effect(method):
    def behaviour(method):
        return [*play(method, 0), *play(method, 1, stage=2)]

    usual = behaviour(method)
    for field in fields(method):
        changed = (replace(method, **{field.name: value}) for value in other_values(getattr(method, field.name)))
        assert any(behaviour(other) != usual for other in changed), field.name


sequences = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=20)


@given(sequences, st.integers(12, 40), st.integers(1, 3), st.booleans())
def test_packing_keeps_every_term_once_with_exactly_its_own_context(sequences, row_tokens, rows, spread):
    examples, expected, found = [], [], []
    for unit, tokens in enumerate(sequences, start=1):
        scored = np.arange(len(tokens) - 1, 0, -2)[::-1]
        examples.append(
            Example(
                np.array(tokens, np.int32),
                np.isin(range(len(tokens)), scored),
                np.full(len(scored), math.nan),
                sequence_id=unit,
            )
        )
        expected += [(unit, tokens[: place + 1]) for place in scored]
    for batch in pack(examples, row_tokens, rows, rows if spread else 1):
        for row, term in np.argwhere(batch.terms.sequence_id):
            prediction = batch.terms.label_index[row, term]
            source = batch.logit_indices[row, prediction]
            seen = [place for place in range(source + 1) if source < batch.ends[row, place]]
            assert prediction < batch.counts[row]
            assert batch.positions[row, seen].tolist() == list(range(len(seen)))
            found.append(
                (batch.terms.sequence_id[row, term], [*batch.tokens[row, seen], batch.labels[row, prediction]])
            )
    assert sorted(found) == sorted(expected)
