"""The baselines' rewards, against numbers worked by hand, and their way through a run."""

import math
import random
import sqlite3
from dataclasses import replace

import pytest

from boundary_jax.cli.main import run
from boundary_jax.config import load_config, make_method, packaged_configs
from boundary_jax.errors import InputError
from boundary_jax.evaluation.metrics import answer_metrics
from boundary_jax.rewards import baselines, dapo
from boundary_jax.rewards.akbe import Akbe
from boundary_jax.rewards.bapo import Bapo
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.rewards.method import Signal, Target
from boundary_jax.rewards.rft import ReliableRft, Rft
from boundary_jax.rewards.saas import Saas
from boundary_jax.runs.settings import resolve
from boundary_jax.trajectory import Author, Group, Outcome, Question, Span, Trajectory
from tests import tiny
from tests.test_episode import ANSWER, SEARCH, batches, play, scripted
from tests.test_training import metrics, train, weights

QUESTION = Question("q", "Who?", ("Ada King",))


def rollout(answer, searches=0, valid=True, **fields):
    return Trajectory(Outcome(answer, valid, answer == "idk", searches), **fields)


def group(*rollouts, index=0, search=True, frozen=False, question=QUESTION):
    return Group(index, question, search, rollouts, frozen=frozen)


def signals(method, *groups, stage=2, state=None):
    return method.signal(groups, state or {**method.initial_state(), "stage": stage}, random.Random(0))


# Right, half right, wrong, an abstention, and right but malformed.
MIXED = group(
    rollout("Ada King", 2), rollout("Ada Byron", 1), rollout("Bob"), rollout("idk", 3), rollout("Ada King", 1, False)
)


@pytest.mark.parametrize(
    ("method", "stage", "expected"),
    [
        (baselines.EmGrpo(), 1, [1, 0, 0, 0, -1]),
        (baselines.SearchR1(), 1, [1, 0, 0, 0, 1]),
        (baselines.ReSearch(), 1, [1, 0.5, 0.1, 0.1, 0]),
        (baselines.R1Searcher(), 1, [1, 1, 0.5, 1, 0.5]),
        (baselines.R1Searcher(), 2, [1, 0.5, 0, 0, -1]),
        (baselines.FixedIdkBonus(), 1, [1, 0.5, 0, 0.5, -1]),
        (baselines.FixedSearchPenalty(), 1, [0.9, 0.45, 0, -0.15, 0.95]),
    ],
)
def test_rewards(method, stage, expected):
    assert signals(method, MIXED, stage=stage)[0].rewards == pytest.approx(expected)


def test_otc_po_measures_against_the_fewest_calls_ever_seen():
    method, later = baselines.OtcPo(budget=4), group(rollout("Ada King", 1), rollout("Ada King", 2), rollout("Bob"))
    assert signals(method, later)[0].rewards == pytest.approx([1, math.sqrt(3) / 2, 0])
    state = method.remember(method.initial_state(), [group(rollout("Ada King", 0), rollout("Bob"))])
    assert signals(method, later, state=state)[0].rewards == pytest.approx([math.sqrt(3) / 2, math.sqrt(0.5), 0])
    other = replace(later, question=replace(QUESTION, text="Who else?"))
    assert signals(method, other, state=state)[0].rewards[0] == pytest.approx(1)


def test_beta_grpo_needs_confident_queries():
    rollouts = [
        rollout("Ada King", 1, valid, query_confidence=c) for valid, c in ((True, 0.4), (True, 0.39), (False, 0))
    ]
    assert signals(baselines.BetaGrpo(), group(*rollouts))[0].rewards == [1, 0, -1]
    with pytest.raises(InputError, match="log-probs"):
        signals(baselines.BetaGrpo(), MIXED)


def test_query_confidence_comes_from_the_tokens_between_the_tags(qwen3):
    env = tiny.environment(qwen3)
    # The scripted log-prob of a token is -id / 1000, and the tags here have the highest ids.
    before, query, after = map(env.tokenizer.encode, ("<think>a</think><search>", "q!z", "</search>"))
    assert max(query) < min(max(before), max(after))
    trajectory = play(scripted(env, [before + query + after, ANSWER]))
    assert trajectory.query_confidence == pytest.approx(math.exp(-max(query) / 1000))
    assert play(scripted(env, [ANSWER])).query_confidence == 1


def test_rejection_fine_tuning_keeps_right_answers_or_else_abstentions():
    unsolved = group(rollout("Bob"), rollout("idk"), rollout("idk", valid=False), index=1)
    kept = [
        [t.rollout for t in s.targets] for method in (Rft(), ReliableRft()) for s in signals(method, MIXED, unsolved)
    ]
    assert kept == [[0], [], [0], [1]]
    assert signals(Rft(), replace(MIXED, variant="no_search")) == [
        Signal([1, 0, 0, 0, -1], reinforce=False, targets=[Target(0, 1.0, "search")])
    ]


def test_frozen_groups_give_the_labels_and_targets_and_stay_out_of_the_rl_loss():
    searched, known, unknown = group(rollout("Ada King", 1), rollout("Ada King", 2)), "Ada King", "Bob"
    now = group(rollout(unknown), rollout(unknown), search=False)
    then = [replace(searched, frozen=True), group(rollout(known), rollout(known), search=False, frozen=True)]
    assert signals(Saas(), searched, now)[0].rewards == pytest.approx([1, 0.95])
    saas = signals(Saas(frozen_labels=True), searched, now, *then)
    assert (saas[0].label, saas[0].rewards) == ("no_search", pytest.approx([0.95, 0.9]))
    assert [signal.reinforce for signal in saas] == [True, True, False, False]
    akbe = signals(Akbe(offline=True), searched, *then)
    assert [(s.label, s.reinforce, len(s.targets)) for s in akbe] == [
        ("efficiency", True, 0), ("efficiency", False, 0), ("efficiency", False, 1)
    ]  # fmt: skip
    with pytest.raises(InputError, match="no frozen rollouts"):
        signals(Akbe(offline=True), searched, now)


@pytest.mark.parametrize(
    ("others", "rejected"),
    [([("Bob", 0), ("Ada King", 3), ("Bob", 2)], 2), ([("Bob", 0), ("Ada King", 1)], 1), ([("Ada King", 1)], None)],
)
def test_the_rejected_rollout_is_wrong_or_wasteful_and_has_the_most_calls(others, rejected):
    searched = group(rollout("Ada King", 1), *(rollout(*other) for other in others))
    (target,) = signals(Akbe(), searched, group(rollout("Bob"), search=False))[0].targets
    assert target.rejected == rejected


def test_dapo_refills_with_whole_questions_that_have_a_gradient():
    flat, varied = (rollout("Bob"), rollout("Bob")), (rollout("Bob"), rollout("Ada King"))
    groups = [
        group(*rollouts, index=index, search=search, question=replace(QUESTION, id=str(index)))
        for index, pair in enumerate([(flat, varied), (flat, flat), (flat, flat), (varied, flat)])
        for search, rollouts in zip((True, False), pair, strict=True)
    ]
    informative = dapo.informative(groups, signals(Akbe(), *groups))
    kept = [(g.index, g.question.id, g.search_enabled) for g in dapo.refill(groups, informative, 2)]
    assert kept == [(0, "0", True), (0, "0", False), (1, "3", True), (1, "3", False)]


def test_dapo_samples_another_round_only_when_it_must(qwen3):
    class Split(Grpo):
        def signal(self, groups, state, rng):
            return [Signal([0] * 7 + [state["gap"]]) for _ in groups]

    agent = scripted(tiny.environment(qwen3), [SEARCH, ANSWER])
    sampler = replace(batches(agent, Split(), [QUESTION]), rounds=3)
    varied, flat = sampler.sample(1, {"stage": 1, "gap": 1}), sampler.sample(1, {"stage": 1, "gap": 0})
    assert (len(varied.groups), len(flat.groups), flat.sampled_tokens) == (1, 1, 3 * varied.sampled_tokens)
    (penalised,) = replace(sampler, overlong_share=1).sample(1, {"stage": 1, "gap": 0}).signals
    assert penalised.rewards == pytest.approx([-len(flat.groups[0].trajectories[0].response) / 512] * 8)


def test_dapo_length_penalty():
    rollouts = [rollout("Bob", spans=(Span(Author.POLICY, "", (0,) * length),)) for length in (10, 80, 90, 100)]
    assert dapo.penalize_length(group(*rollouts), Signal([1] * 4), 100, 0.2).rewards == pytest.approx([1, 1, 0.5, 0])


@pytest.mark.parametrize("method", [Grpo(), Bapo(), Saas(), Akbe()])
def test_only_abstaining_is_right_on_an_unanswerable_question(method):
    unanswerable = group(rollout("idk"), rollout("Bob"), question=Question("u", "Who?", ()))
    assert method.scores(unanswerable) == [1, 0]
    scores = answer_metrics([unanswerable], [Signal([0, 0])])
    assert (scores["em"], scores["reliability"]) == (0.5, 0.25)


@pytest.mark.parametrize("variant", ["", ":small", ":world"])
def test_every_packaged_config_is_valid_and_differs_from_the_others(variant):
    seen = set()
    for name in packaged_configs():
        config = resolve(load_config(name + variant)).config
        make_method(config)
        seen.add(config.to_json(sort_keys=True))
    # At the paper's size, `akbe` already makes several updates a step, and so equals `akbe_grpo`.
    assert len(seen) == len(packaged_configs()) - (variant == "")


def test_frozen_rollouts_are_sampled_once_and_a_longer_run_adds_the_rest(project, tmp_path, capsys):
    def stored(name):
        with sqlite3.connect(tmp_path / name / "frozen.sqlite") as store:
            return store.execute("SELECT * FROM groups").fetchall()

    assert train(project, tmp_path / "whole", "--config.steps=5", method="rft") == 0
    assert train(project, tmp_path / "parts", "--config.steps=2", method="rft") == 0
    assert (len(stored("parts")), len(stored("whole"))) == (10, 20)
    assert train(project, tmp_path / "parts", "--config.steps=5", method="rft") == 0
    last = metrics(tmp_path / "whole")[-1]
    assert (stored("parts"), metrics(tmp_path / "parts")[-1]) == (stored("whole"), last)
    assert (last["tokens/sampled"], last["policy_loss"], last["reward"]) == (0, 0, None)
    assert last["supervised_loss"] > 0 < last["frozen/em"]
    assert (weights(tmp_path / "whole")["norm.weight"] != weights(tmp_path / "whole", 0)["norm.weight"]).any()

    offline = (project, tmp_path / "offline", f"--config.frozen.model={tmp_path / 'parts'}")
    assert train(*offline, "--config.steps=1", method="akbe_offline") == 0
    assert metrics(tmp_path / "offline")[-1]["supervised_loss"] > 0
    assert train(project, tmp_path / "parts", "--config.steps=6", method="rft") == 0
    assert train(*offline, "--config.steps=2", method="akbe_offline") == 1
    assert "weights of frozen.model have changed" in capsys.readouterr().err


def test_a_frozen_model_must_be_named_and_of_the_same_kind(project, tmp_path, capsys):
    assert train(project, tmp_path / "run", method="akbe_offline") == 1
    assert "frozen.model is not set" in capsys.readouterr().err
    other = tiny.save_model(tmp_path / "other", "llama")
    assert train(project, tmp_path / "run", f"--config.frozen.model={other}", method="akbe_offline") == 1
    assert "another architecture or tokenizer" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_score_refuses_a_method_that_needs_log_probs(tmp_path, capsys):
    rows = tiny.write_jsonl(tmp_path / "in.jsonl", [{"question_id": 1, "golden_answers": ["red"], "response": ANSWER}])
    assert run(["score", "--config=beta_grpo", f"--input={rows}", f"--output={tmp_path / 'out.jsonl'}"]) == 1
    assert "log-probs" in capsys.readouterr().err
