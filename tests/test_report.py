"""These tests cover a run's tables and what goes into its report. test_report_browser.py opens the page."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boundary_jax.analysis.curves import right_histogram, smooth
from boundary_jax.analysis.diagnosis import diagnose
from boundary_jax.analysis.format_rules import broken_rules
from boundary_jax.analysis.report import write_report
from boundary_jax.analysis.report.glossary import LABELS
from boundary_jax.analysis.report.headline import held_out_sets, score_lines
from boundary_jax.analysis.report.sample import sample_questions
from boundary_jax.analysis.runs import Run, open_runs
from boundary_jax.cli.main import run
from boundary_jax.errors import InputError
from boundary_jax.evaluation import confidence as calibration
from boundary_jax.protocol import PROTOCOLS
from boundary_jax.rewards.akbe import Category
from boundary_jax.rewards.saas import Label
from boundary_jax.trajectory import Action, Author, Span
from tests import quick, tiny


@pytest.fixture
def old(tmp_path):
    """This is a copy of the previous release's run, which needs no training."""
    return quick.format_1_copy(tmp_path / "old") / "run"


def edit_rows(path, change):
    tiny.write_jsonl(path, [row | change(row) for row in tiny.read_jsonl(path)])


def curves(**ends):
    """The table has 100 noisy steps of a healthy run, which in their second half move to `ends`."""
    start = {"reward": 0.5, "em": 0.5, "idk_rate": 0.05, "tool_calls": 2, "no_search_share": 0.1, "well_formed": 0.95}
    columns = {
        name: np.interp(range(100), [50, 80], [value, ends.get(name, value)])
        for name, value in (start | {"logprob_gap": 0.005}).items()
    }
    columns["em"] += np.random.default_rng(0).normal(0, 0.06, 100)
    return pd.DataFrame(columns, index=range(1, 101))


@pytest.mark.parametrize(
    ("ends", "names"),
    [
        ({}, []),
        ({"idk_rate": 0.25, "tool_calls": 0.6, "no_search_share": 0.65}, []),  # What the methods are for.
        ({"idk_rate": 0.55, "em": 0.3}, ["Abstention hacking"]),
        ({"tool_calls": 0.1, "no_search_share": 0.9, "em": 0.3}, ["Search collapse"]),
        ({"well_formed": 0.4}, ["Format collapse"]),
        ({"logprob_gap": 0.05}, ["Sampler drift"]),
    ],
)
def test_known_failures_are_named(ends, names):
    assert [finding.name for finding in diagnose(curves(**ends))] == names


def test_a_collapse_in_the_first_steps_is_named():
    metrics = curves().assign(tool_calls=0.0, no_search_share=1.0)
    metrics.loc[[1, 100], ["eval/em", "eval/tool_calls", "eval/idk_rate"]] = [[0.7, 1.3, 0], [0.5, 0, 0]]
    assert [finding.name for finding in diagnose(metrics)] == ["Search collapse"]


def test_visits_agree_with_the_rollouts_and_the_metrics(trained):
    found = Run(trained)
    visits, rollouts = found.visits.query("step == 3"), found.rollouts().query("search_enabled")
    assert visits.right.tolist() == rollouts.groupby("question_index").right.sum().tolist()
    assert visits.tool_calls.mean() == pytest.approx(found.metrics.tool_calls[3])
    for label, share in found.label_shares().loc[3].items():
        assert share == pytest.approx(found.metrics[f"label/{label}"].fillna(0)[3])
    assert found.label_moves().to_numpy().sum() == 10  # The third step starts the second epoch.
    assert found.switch_step == 3


def test_smoothing_stays_within_a_stage():
    penalty = pd.Series([0.0] * 30 + [-3.0, 0.0, -3.0] * 5, index=range(1, 46))  # The window is 3 steps.
    assert smooth(penalty, 31).loc[29:32].tolist() == pytest.approx([0, 0, -1.5, -2])
    assert smooth(penalty, None).loc[29:32].tolist() == pytest.approx([0, -1, -1, -2])


def test_a_histogram_counts_groups_of_one_size_and_takes_shares_of_others():
    steps = pd.Series([1, 1, 1, 1, 4, 4, 4])
    mixed = right_histogram(steps, pd.Series([2, 2, 0, 8, 1, 3, 0]), pd.Series([2, 4, 2, 8, 4, 4, 0]))
    assert mixed.index.tolist() == ["none", "under half", "half", "over half", "all"]
    assert mixed.to_numpy().T.tolist() == [[0.25, 0, 0.25, 0, 0.5], [0, 0.5, 0, 0.5, 0]]
    equal = right_histogram(steps[:4], pd.Series([2, 2, 0, 2]), pd.Series([2] * 4))
    assert equal.to_dict() == {"all steps": {"0 of 2": 0.25, "1 of 2": 0, "2 of 2": 0.75}}


def test_calibration_by_hand():
    curve = calibration.calibration_curve([0.1, 0.3, 0.5, 0.9, 1.0], [False, True, False, True, True], bins=2)
    np.testing.assert_allclose(curve[["confidence", "accuracy", "count"]], [[0.2, 0.5, 2], [0.8, 2 / 3, 3]])
    assert calibration.expected_calibration_error(curve) == pytest.approx((2 * 0.3 + 3 * (0.8 - 2 / 3)) / 5)


def test_risk_and_coverage_by_hand_with_a_tie():
    curve = calibration.risk_coverage_curve([0.5, 0.9, 0.2, 0.5], [True, True, False, False])
    expected = [[0.9, 0.25, 0], [0.5, 0.75, 1 / 3], [0.2, 1, 0.5]]
    np.testing.assert_allclose(curve[["threshold", "coverage", "risk"]], expected)
    assert calibration.area_under_risk_coverage(curve) == pytest.approx((0 + 1 / 3 + 1 / 3 + 0.5) / 4)


def test_confidence_is_about_the_draft_where_the_agent_stopped_even_if_it_abstained():
    actions = {"search": "Oslo", "abstain": "Paris", "answer": "Rome"}  # The last was only explored.
    decisions = [{"action": action, "draft": draft} for action, draft in actions.items()]
    rows = [{"confidence": 0.3, "decisions": decisions, "golden_answers": [gold]} for gold in actions.values()]
    found = calibration.drafts([*rows, {"confidence": None}, {}])
    assert found.to_dict("list") == {"confidence": [0.3] * 3, "right": [False, True, False]}


@pytest.mark.parametrize(
    ("protocol", "response", "rule"),
    [
        ("boxed", r"<answer>\boxed{a}</answer>", "no <think> block"),
        ("boxed", r"<think><answer>\boxed{a}</answer>", "1 <think> and 0 </think>"),
        ("boxed", "<think></think>", "no <answer> block"),
        ("boxed", r"<think></think><answer>\boxed{a}", "1 <answer> and 0 </answer>"),
        ("boxed", r"<think></think></answer><answer>\boxed{a}", "</answer> comes before"),
        ("boxed", "<think></think><answer>a</answer>", r"no complete \boxed{}"),
        ("boxed", r"<think></think><search>q</search><answer>\boxed{a}</answer>", "got no result"),
        ("plain", "<answer>a</answer>", "Turn 1 has <answer> </answer>, and needs exactly <think>"),
        ("plain", "<think></think>so<answer>a</answer>", "Turn 1 has text outside"),
    ],
)
def test_a_malformed_rollout_is_told_its_rule(protocol, response, rule):
    answer = PROTOCOLS[protocol].parse([Span(Author.POLICY, response)]).answer
    (found,) = broken_rules(protocol, [("policy", response)], answer)
    assert rule in found


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(sorted(PROTOCOLS)), st.integers(0, 2), st.booleans(), st.data())
def test_a_rule_is_named_just_when_the_parser_objects(protocol, searches, templated, data):
    """A well-formed rollout gets up to two pieces added, dropped or replaced."""
    turn = ["<think>", "a", "</think>", "<search>", "q", "</search>", "RESULT"]
    pieces = [*turn * searches, *turn[:3], "<answer>", r"\boxed{a}", "</answer>"]
    for _ in range(data.draw(st.integers(0, 2))):
        place = data.draw(st.integers(0, len(pieces) - 1))
        pieces[place : place + data.draw(st.integers(0, 1))] = [data.draw(st.sampled_from(["", *turn, *pieces[-3:]]))]
    spans = [Span(Author.SEARCH, "<answer>") if text == "RESULT" else Span(Author.POLICY, text) for text in pieces]
    if templated:
        spans[0] = Span(Author.TEMPLATE, spans[0].text)
    outcome = PROTOCOLS[protocol].parse(spans)
    assert bool(broken_rules(protocol, [(span.author, span.text) for span in spans], outcome.answer)) != outcome.valid


def test_every_label_of_the_packaged_methods_is_defined():
    assert {*Label, *Category, *(action.name.lower() for action in Action)} <= set(LABELS)


def test_the_headline_counts_questions_and_pairs_the_runs(old, tmp_path):
    worse, elsewhere, bare = (shutil.copytree(old, tmp_path / name) for name in ("worse", "elsewhere", "bare"))
    edit_rows(worse / "rollouts/eval-000002.jsonl", lambda row: {"tool_calls": row["tool_calls"] + 1})
    edit_rows(elsewhere / "rollouts/eval-000002.jsonl", lambda row: {"question": row["question"] + " now"})
    shutil.rmtree(bare / "rollouts")
    (passes,) = held_out_sets(open_runs([old, worse, elsewhere, bare])).values()
    first, _, _, logged, difference, unpaired = score_lines(passes)
    assert (first.step, first.questions, logged.questions) == (2, 5, None)
    assert [score.value for score in first.scores] == pytest.approx([score.value for score in logged.scores])
    assert first.scores[0].low < first.scores[0].value == 0.4 < first.scores[0].high
    assert (difference.scores[0], difference.scores[5]) == ((0, 0, 0), pytest.approx((1, 1, 1)))  # EM and searches.
    assert not unpaired.scores
    write_report([old, worse, elsewhere, bare], tmp_path / "page.html")
    assert "cannot be paired" in (tmp_path / "page.html").read_text()


def test_an_evaluation_becomes_the_test_of_its_own_run_only(old, tmp_path, capsys):
    output, evaluation = f"--output={tmp_path / 'page.html'}", f"--eval={old.parent / 'result.json'}"
    assert run(["report", str(old), output, evaluation]) == 0
    assert re.search(r"<h2>Test</h2>.*step 2, 4 questions", (tmp_path / "page.html").read_text(), re.DOTALL)
    assert run(["report", str(old), output, evaluation, evaluation]) == 1
    assert run(["report", str(shutil.copytree(old, tmp_path / "other")), output, evaluation]) == 1
    assert "not one of these runs" in capsys.readouterr().err


def test_a_sweeps_run_is_named_after_its_config(old, tmp_path):
    first, second, other = (shutil.copytree(old, tmp_path / name) for name in ("a/seed0", "a/seed1", "b/seed0"))
    names = [[run.name for run in open_runs(paths)] for paths in ([first], [first, second], [first, other])]
    assert names == [["a/seed0"], ["a/seed0", "a/seed1"], ["a", "b"]]


def test_a_sample_keeps_to_its_budget_with_every_visit_of_its_questions_in_all_runs(trained):
    runs = [Run(trained, "one"), Run(trained, "other")]
    whole = sample_questions(runs, 10**9)
    assert not whole.left_out
    groups = [group for question in whole.questions for group in question.entry["groups"]]
    assert sum(split == "train" for _, split, *_ in groups) == 2 * len(runs[0].visits)

    budget = sum(question.size() for question in whole.questions) // 2
    sample = sample_questions(runs, budget)
    assert budget / 2 < sum(question.size() for question in sample.questions) < budget
    assert all(question in whole.questions for question in sample.questions)
    assert all(0 < held <= saved for held, saved in sample.counts.values())
    assert len(sample.questions) + len(sample.left_out) == len(whole.questions)

    wanted = sample.left_out[-1]
    assert wanted not in sample_questions(runs, budget, [f" {wanted.upper()} "]).left_out
    for words, fault in {"colour": "do not fit", "flavour": "no saved question"}.items():
        with pytest.raises(InputError, match=fault):
            sample_questions(runs, budget, [words])


def test_a_file_that_training_deletes_meanwhile_is_passed_over_and_a_damaged_one_is_named(old):
    found = Run(old)
    assert set(found.visits.step) == {1, 2}
    (old / "rollouts/train-000001.jsonl").unlink()
    groups = [group for question in sample_questions([found], 10**9).questions for group in question.entry["groups"]]
    assert {step for _, split, step, *_ in groups if split == "train"} == {2}
    (old / "rollouts/train-000002.jsonl").write_text('{"question": ')
    with pytest.raises(InputError, match=r"train-000002\.jsonl is damaged"):
        Run(old).summaries("train")


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    assert run(["report", str(tmp_path), f"--output={tmp_path / 'page.html'}"]) == 1
