"""Metrics against examples worked by hand, and `eval` and `table` on a real run."""

import csv
import io
import json
import math
import subprocess
import sys

import pytest

from boundary_jax.analysis.tables import Table, render
from boundary_jax.cli.main import run
from boundary_jax.digests import digest
from boundary_jax.errors import InputError
from boundary_jax.evaluation import evaluator
from boundary_jax.evaluation.judge import read_verdict
from boundary_jax.evaluation.results import Estimate, by_input, differences, estimates, read_result
from tests import tiny


def point_values(rows):
    return {name: estimate.value for name, estimate in estimates(rows).items()}


def search(title, text, own=None):
    return {"query": title, "passages": [{"title": title, "text": text}], "own_answer": own}


def row(number, gold, prediction, searches=(), own=None, titles=(), **more):
    return {
        "input": "set", "benchmark": "set", "question_id": str(number), "question": f"question {number}",
        "golden_answers": [gold] if gold else [], "prediction": prediction, "valid": True,
        "abstained": prediction == "I DON'T KNOW", "tool_calls": len(searches), "searches": list(searches),
        "own_answer": own, "supporting_titles": list(titles), "reward": 0.0, "tokens": 10, **more,
    }  # fmt: skip


def worked():
    paris, rome = search("France", "Its capital is Paris.", own="Paris"), search("Italy", "Romeo lived here.", "Rome")
    return [
        row(1, "Paris", "paris", [paris, paris], own="Paris"),  # Known, yet searched; the second search is redundant.
        row(2, "Oslo", "Oslo", own="Oslo"),
        row(3, "Rome", "ancient Rome", [rome, rome, paris], own="Milan", titles=["Italy", "France"]),
        row(4, "Bern", "I DON'T KNOW", [rome]),
        row(5, "Lima", "Quito", [rome, paris], titles=["Italy"]),  # Its one title was found by the first search.
    ]


def test_metrics_worked_by_hand():
    expected = {
        "em": 2 / 5, "accuracy": 2 / 5, "f1": (2 + 2 / 3) / 5, "cover_em": 3 / 5, "idk_rate": 1 / 5, "precision": 2 / 4,
        "reliability": 4 / 5 * 2 / 4 + 1 / 5 * 2 / 5, "tool_calls": 8 / 5, "tool_productivity": 2 / 8,
        "no_search_share": 1 / 5, "well_formed": 1, "reward": 0, "response_tokens": 10,
        "official/em": 2 / 5, "official/f1": (2 + 2 / 3) / 5,
        "answered": 4 / 5, "no_answer_rate": 0, "error_rate": 2 / 4,
        "proxy/question_over_search": 1 / 2, "proxy/step_over_search": 4 / 8, "proxy/redundant_search": 2 / 8,
    }  # fmt: skip
    assert point_values(worked()) == pytest.approx(expected)
    assert {name: found.value for name, found in estimates(worked()).items()} == pytest.approx(expected)


def test_judged_metrics_count_unreadable_verdicts_apart():
    nothing = {"em": [], "known": [], "known_queries": [], "redundant": []}
    verdicts = [
        {"known_queries": [True, None], "redundant": [True]},
        {},
        {"em": [True], "known": [True], "known_queries": [False, False, True], "redundant": [False, None]},
        {"known_queries": [False]},
        {"em": [None], "known_queries": [False, True], "redundant": [False]},
    ]
    values = point_values([one | {"verdicts": nothing | own} for one, own in zip(worked(), verdicts, strict=True)])
    assert {name[7:]: value for name, value in values.items() if name.startswith("judged/")} == pytest.approx(
        {
            "accuracy": 3 / 5, "precision": 3 / 4, "reliability": 3 / 5 * (1 + 1 / 5), "question_over_search": 2 / 3,
            "step_over_search": 3 / 7, "redundant_search": 1 / 7, "unreadable": 3 / 15,
        }
    )  # fmt: skip


def test_a_share_of_nothing_is_undefined_and_abstaining_on_the_unanswerable_is_right():
    values = point_values([row(1, None, "I DON'T KNOW")])
    assert (values["em"], values["reliability"], values["tool_productivity"]) == (1, 1, 0)
    assert all(math.isnan(values[name]) for name in ("precision", "proxy/question_over_search"))


def test_intervals_match_the_binomial_and_pairing_narrows_them():
    first = [row(n, "yes", "yes" if n % 2 else "no") for n in range(400)]
    second = [row(n, "yes", "yes" if n % 2 or n % 20 == 0 else "no") for n in reversed(range(400))]
    assert estimates(first)["em"] == pytest.approx((0.5, 0.5 - 0.049, 0.5 + 0.049), abs=0.005)
    assert differences(second, first)["em"] == pytest.approx((0.05, 0.05 - 0.021, 0.05 + 0.021), abs=0.004)
    with pytest.raises(InputError, match="cannot be paired"):
        differences(second[1:], first[1:])


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Yes.", True), ("**no**", False), ("<think>no, wait</think> YES", True), ("The verdict is: no", False),
        ("", None), ("Nothing", None), ("Yes or no", None), ("<think>yes", None), ("It has no known match.", None),
        ("Yes, both are cities. But no, they are two places.", None), ("Yes, it is close. Verdict: no.", False),
        ("Yes, I see. They are not the same.", None), ("No doubt about it", None), ("No, it is not.", False),
        ("Yes, there is no difference.", True),
    ],
)  # fmt: skip
def test_reading_a_verdict(reply, verdict):
    assert read_verdict(reply) is verdict


def test_markup_stays_text_in_every_format():
    texts = ['=HYPERLINK("x")', r"\input{a} 5% & $x_1$", "<b>a|b</b> [c](d)", "\x1b[2Jtwo\nlines"]
    table = Table(["text", "score"], [[text, Estimate(-0.5, -0.75, -0.25)] for text in texts])
    header, *cells = csv.reader(io.StringIO(render(table, "csv")))
    assert header == ["text", "score", "score low", "score high"]
    assert cells[0] == ["'" + texts[0], "-0.5", "-0.75", "-0.25"]
    assert r"\textbackslash{}input\{a\} 5\% \& \$x\_1\$" in render(table, "latex")
    assert r"\<b\>a\|b\</b\> \[c\](d)" in render(table, "markdown")
    assert "\n[2Jtwo lines " in render(table, "text")


@pytest.fixture
def evaluate(project, trained, tmp_path):
    """125 questions, in two benchmarks."""
    questions = tiny.read_jsonl(project / "questions.jsonl") * 5
    rows = [q | {"id": str(n), "benchmark": "ab"[n % 2]} for n, q in enumerate(questions)]
    source = tiny.write_jsonl(tmp_path / "mixed.jsonl", rows)

    def evaluate(name, *flags):
        output = tmp_path / f"{name}.json"
        flags = ("--config.eval.temperature=1", "--config.rollout.concurrency=7", *flags)
        return run(["eval", f"--workdir={trained}", f"--input={source}", f"--output={output}", *flags]), output

    return evaluate


def test_pitfalls_28_and_29_every_question_is_saved_with_its_setting_and_rescores_identically(
    evaluate, trained, tmp_path, capsys
):
    status, output = evaluate("out")
    result = read_result(output)
    assert status == 0
    assert "training questions" in capsys.readouterr().err
    assert {name: part["questions"] for name, part in result.summary["results"].items()} == {
        "mixed": 125, "mixed/a": 63, "mixed/b": 62,
    }  # fmt: skip
    assert all(len(one["searches"]) == one["tool_calls"] for one in result.rows)
    assert any(s["passages"][0]["text"] in one["response"] for one in result.rows for s in one["searches"])
    summary = result.summary
    assert (summary["step"], summary["decoding"]["temperature"], summary["decoding"]["max_searches"]) == (3, 1, 2)
    assert len(summary["model"]["sha256"]) == len(summary["index"]["sha256"]) == 64
    assert "{question}" in summary["prompt"]["search"]
    assert estimates(result.rows)["f1"] == (summary["results"]["mixed"]["f1"], *summary["intervals"]["mixed"]["f1"])

    saved, again = tmp_path / "out.rollouts.jsonl", tmp_path / "again.jsonl"
    assert run(["score", f"--config={trained.parent / 'tiny.py'}:grpo", f"--input={saved}", f"--output={again}"]) == 0
    assert point_values(tiny.read_jsonl(again)) == pytest.approx(point_values(result.rows), nan_ok=True)


def test_an_interrupted_evaluation_resumes_and_another_does_not_take_its_rows(evaluate, tmp_path, monkeypatch):
    batch, sizes = evaluator.Evaluator._sample, []

    def counted(self, numbered, bar):
        sizes.append(len(numbered))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return batch(self, numbered, bar)

    _, whole = evaluate("whole")
    monkeypatch.setattr(evaluator.Evaluator, "_sample", counted)
    assert evaluate("cut")[0] == 130
    (progress,) = tmp_path.glob(".cut.json.*.partial")
    progress.write_bytes(progress.read_bytes() + b'[{"input": "mi')
    _, resumed = evaluate("cut")
    assert read_result(resumed) == read_result(whole)
    assert evaluate("cut")[0] == 0
    assert sizes == [56, 56, 56, 13]
    assert not list(tmp_path.glob(".cut*"))
    assert read_result(evaluate("cut", "--step=0")[1]).rows != read_result(whole).rows


def test_table_pairs_two_results_without_jax(evaluate, capsys):
    paths = [str(evaluate(name, f"--step={step}", "--noover_search")[1]) for name, step in (("old", 0), ("new", 3))]
    program = "import sys; from boundary_jax.cli.main import run; run(sys.argv[1:]); assert 'jax' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", program, "table", *paths, "--format=csv"], text=True)
    line = next(line for line in csv.DictReader(io.StringIO(printed)) if line["metric"] == "tool_calls")
    assert float(line["new - old"]) == pytest.approx(float(line["new"]) - float(line["old"]), abs=1e-5)
    assert float(line["new"]) == pytest.approx(read_result(paths[1]).summary["results"]["mixed"]["tool_calls"], 1e-5)
    capsys.readouterr()
    assert run(["table", *paths, "--questions", "--format=latex"]) == 0
    assert capsys.readouterr().out.count("what colour is the big cat") >= 10
    assert run(["table", *paths, "--metrics=emm"]) == 1


def test_a_papers_table_averages_as_it_does_and_marks_what_is_not_comparable(evaluate, capsys):
    paths = [evaluate(name, f"--step={step}")[1] for name, step in (("grpo", 0), ("method", 3))]
    for path in paths:  # One right answer in one question, and none in three.
        rows = [row(n, "yes", "no" if n else "yes", benchmark="musique" if n else "hotpotqa") for n in range(4)]
        summary = json.loads(path.read_text())
        rows = [one | {"fingerprint": summary["fingerprint"][:16]} for one in rows]
        results = {name: {"questions": len(part)} for name, part in by_input(rows).items()}
        path.write_text(json.dumps(summary | {"results": results, "rollouts_sha256": digest(rows)}))
        tiny.write_jsonl(path.with_suffix(".rollouts.jsonl"), rows)
    capsys.readouterr()
    for paper, published, ours in (("akbe", "46.82", "25.00 ("), ("bapo", "56.7", "50.00 (")):
        assert run(["table", f"--paper={paper}", *map(str, paths)]) == 0
        printed = capsys.readouterr().out
        assert ours in next(line for line in printed.splitlines() if published in line)
        assert "the paper's model is Qwen" in printed
        assert ("LLM judge" in printed) == (paper == "bapo")
        assert "seconds per step" in printed


def test_a_result_never_overwrites_an_input(trained, project, tmp_path, capsys):
    source = tmp_path / "a.rollouts.jsonl"
    source.write_text((project / "questions.jsonl").read_text())
    assert run(["eval", f"--workdir={trained}", f"--input={source}", f"--output={tmp_path / 'a.json'}"]) == 1
    assert "overwrite" in capsys.readouterr().err
    assert json.loads(source.read_text().splitlines()[0])["id"] == "q0"
