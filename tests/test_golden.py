"""The default expectation of every golden row."""

import random
from pathlib import Path

import pytest

from boundary_jax.protocol import PROTOCOLS
from boundary_jax.rewards import answers, official
from boundary_jax.rewards.akbe import Akbe
from boundary_jax.rewards.bapo import Bapo, distinct_answers
from boundary_jax.rewards.saas import Saas, search_boundary
from boundary_jax.trajectory import Author, Group, Question, Span, Trajectory
from tests.tiny import read_jsonl


def golden(name, keep=lambda row: True):
    rows = [row for row in read_jsonl(Path(__file__).parent / "golden" / f"{name}.jsonl") if keep(row)]
    assert rows
    return pytest.mark.parametrize("row", rows, ids=[row["id"] for row in rows])


def close(expected):
    return pytest.approx(expected, abs=1e-6)


def trajectory_of(rollout, protocol):
    """Writes an abstract rollout as text, so that the real parser reads it."""
    result = "".join(protocol.result_parts([]))
    text = f"<think>t</think><search>q</search>{result}" * rollout["tool_calls"]
    text += "<think>t</think>" if rollout["format_ok"] else "<think>t"
    text += "" if rollout["answer"] is None else protocol.write_answer(rollout["answer"])
    outcome = protocol.parse(protocol.split(text))
    assert (outcome.valid, outcome.searches) == (rollout["format_ok"], rollout["tool_calls"])
    return Trajectory(outcome, (Span(Author.POLICY, text, (0,) * rollout.get("n_tokens", 1)),))


def group_of(row, rollouts, protocol="boxed", search=True, index=0, redraws=0):
    trajectories = tuple(trajectory_of(rollout, PROTOCOLS[protocol]) for rollout in rollouts)
    return Group(index, Question("q", "?", tuple(row["golds"])), search, trajectories, redraws)


@golden("answer_scoring")
def test_answer_scoring(row):
    prediction, golds = row["prediction"], row["golds"]
    assert official.normalize(prediction) == row["normalized"]
    assert official.exact_match(prediction, golds) == row["em"]
    assert official.f1(prediction, golds) == close(row["f1"])


FORMAT_OVERRIDES = {
    # Only executed searches count.
    "format-024": {"tool_calls": 0},
    "format-025": {"tool_calls": 3},
    "format-026": {"tool_calls": 0},
    "format-028": {"tool_calls": 1},
    "format-030": {"tool_calls": 0},
    "format-053": {"tool_calls": 0},
    # A tag inside a passage counts for nothing.
    "format-029": {"valid": True, "bapo": {"is_idk": False, "reward": 1}, "akbe": {"reward": 1, "em_eval": 1}},
    # LaTeX that only styles an answer is no part of it.
    "format-019": {"answer": "Lisbon", "bapo": {"is_idk": False, "reward": 1}, "akbe": {"reward": 1, "em_eval": 1}},
    # An abstention counts however its apostrophe is typed.
    "format-035": {"bapo": {"is_idk": True, "reward": 0}},
    "format-036": {"bapo": {"is_idk": True, "reward": 0}},
    # An abstention earns no F1.
    "format-038": {"bapo": {"is_idk": True, "reward": 0}},
}


@golden("format")
def test_format(row):
    row = row | FORMAT_OVERRIDES.get(row["id"], {})
    protocol, golds = PROTOCOLS[row["protocol"]], row["golds"]
    outcome = protocol.parse(protocol.split(row["response"]))
    assert (outcome.valid, outcome.answer, outcome.searches) == (row["valid"], row["answer"], row["tool_calls"])
    if row["protocol"] == "boxed":
        assert outcome.abstained == row["bapo"]["is_idk"]
        assert Bapo().correctness(outcome, golds) == close(row["bapo"]["reward"])
        assert Akbe().correctness(outcome, golds) == row["akbe"]["reward"]
        assert answers.exact_match(outcome.answer, golds) == row["akbe"]["em_eval"]
    else:
        assert Saas().correctness(outcome, golds) == close(row["saas"]["reward_paper"])
        assert answers.exact_match(outcome.answer, golds) == row["search_r1"]["reward"]


# Two rows record that BAPO's code misses an abstention with a curly apostrophe. Here it counts, as in format-035.
@golden("bapo_groups", lambda row: row["note"] != "curly apostrophe is not IDK")
def test_bapo_rewards(row):
    method, group = Bapo(**row["params"]), group_of(row, row["rollouts"])
    assert [outcome.abstained for outcome in group.outcomes] == row["is_idk"]
    assert distinct_answers(group.outcomes) == row["code"]["distinct"]
    if row["stage"] == "validation":
        assert method.scores(group) == close(row["recommended"]["rewards"])
        return
    idk = row["batch_idk"] - sum(row["is_idk"])
    texts = ["I don't know"] * idk + ["other"] * (row["batch_rollouts"] - len(row["rollouts"]) - idk)
    rest = [{"answer": text, "format_ok": True, "tool_calls": 0} for text in texts]
    batch = [group, group_of(row, rest, index=1)] if rest else [group]
    signal = method.signal(batch, {"stage": 1 if row["stage"] == "exploration" else 2}, random.Random(0))[0]
    assert signal.rewards == close(row["recommended"]["rewards"])
    if row["recommended"]["rewards"] == row["code"]["rewards"]:
        assert signal.advantages == close(row["code"]["advantages"])


@golden("bapo_schedule", lambda row: row["kind"] == "plateau")
def test_plateau(row):
    method, plateau = Bapo(), []
    state = method.initial_state()
    for step, score in enumerate(row["val_scores"]):
        state = method.observe(state, step, score)
        plateau.append(state["stage"] == 2)
    assert plateau == row["paper"]["plateau"]


@golden("bapo_schedule", lambda row: row["kind"] == "resample")
def test_redraws(row):
    method = Bapo(redraws=row["params"]["k"])
    groups = [group_of(row, draw, redraws=number) for number, draw in enumerate(row["draws"])]
    wants_more = [bool(method.request([group.question], [group], {"stage": 2})) for group in groups]
    assert wants_more.index(False) == row["paper"]["kept_draw"]
    assert not method.request([groups[0].question], groups[:1], {"stage": 1})


@golden("saas_groups", lambda row: row["paper"])
def test_saas(row):
    expected = row["paper"]
    if row["id"] == "saas_groups-019":  # The yes/no guard is two-sided.
        high, low = 0.866023904, 0.499999
        expected = expected | {
            "rewards": [1, 0, 0, 0, 0, 1, 1, 0],
            "advantages": [3 * low, -low, -low, -low, -high, high, high, -high],
        }
    disabled, enabled = (
        group_of(row, [r for r in row["rollouts"] if r["search_enabled"] == search], "plain", search)
        for search in (False, True)
    )
    first, second = Saas(**row["params"]).signal([disabled, enabled], {"stage": row["stage"]}, random.Random(0))
    assert first.label == second.label == expected["label"]
    assert [*first.rewards, *second.rewards] == close(expected["rewards"])
    assert first.advantages + second.advantages == close(expected["advantages"])
    if expected["label"] == "need_search":
        assert search_boundary(enabled, disabled, row["params"]["delta"])[1] == expected["n_min"]


@golden("akbe_groups")
def test_akbe(row):
    categories = ("efficiency", "hallucination", *["tool_dependent"] * row["params"]["use_tool_dependent"])
    groups = [group_of(row, row["with_tool"]), group_of(row, row["no_tool"], search=False)]

    def chosen(seed, **options):
        with_tool, no_tool = Akbe(categories=categories, **options).signal(groups, {}, random.Random(seed))
        assert with_tool.label == no_tool.label == row["category"]
        assert (with_tool.rewards, no_tool.rewards) == (row["rewards_with_tool"], row["rewards_no_tool"])
        assert (with_tool.advantages, no_tool.advantages) == (close(row["advantages"]), None)
        paths = {"with_tool": with_tool.targets, "no_tool": no_tool.targets}
        targets = [(path, t.rollout, t.variant == "search") for path, held in paths.items() for t in held]
        assert len(targets) <= 1
        return set(targets)

    paper, code = row["paper"], row["code"]
    allowed = {(paper["path"], index, paper["path"] == "with_tool") for index in paper["allowed"]}
    assert set().union(*map(chosen, range(60))) == allowed
    authors = {(code["path"], code["index"], code["prompt"] == "with_tool")} if code["path"] else set()
    assert chosen(0, shortest_target=True) == authors
