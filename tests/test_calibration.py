"""The certified bound, on made-up drafts whose true error is known, and on real agents of the generated world."""

import json
import math
import shutil

import numpy as np
import pytest
from scipy import special, stats

import boundary_jax
from boundary_jax.cli.main import run
from boundary_jax.data.questions import read_questions
from boundary_jax.engines.engine import Sampling
from boundary_jax.errors import InputError
from boundary_jax.evaluation import calibration as statistics
from boundary_jax.evaluation.calibration import calibrate, least_questions, upper_bound
from boundary_jax.evaluation.citations import Citation, citations
from boundary_jax.rewards.answers import exact_match
from boundary_jax.rewards.critic import fit_logistic
from boundary_jax.runs.calibrate import explore
from boundary_jax.trajectory import Decision, Outcome, Passage, Question, Search, Trajectory
from tests import quick, tiny


def test_the_bound_is_clopper_and_pearsons():
    assert upper_bound(0, 59, 0.05) < 0.05 < upper_bound(0, 58, 0.05)
    assert stats.binom.cdf(7, 200, upper_bound(7, 200, 0.01)) == pytest.approx(0.01)
    assert upper_bound(0, 0, 0.05) == upper_bound(3, 3, 0.05) == 1
    assert least_questions(0.05) == 187
    assert upper_bound(0.02 * 490, 490, 0.05 / 40) <= 0.05  # These are the manual's 1,000 questions.


def test_a_fit_corrects_an_agent_that_is_sure_and_often_wrong():
    inputs, right = np.tile([1.0, 6.0], (200, 1)), np.arange(200) < 160
    weights = fit_logistic(inputs, right, [1] * 200, 3.0, inputs[:, 1])
    assert special.expit(inputs[0] @ weights + 6) == pytest.approx(0.8, abs=0.01)


def made_up(rng, count):
    """Each draft is right with the probability that its second feature gives."""

    def draft(searches):
        chance = rng.beta(2 + 6 * searches, 1)
        outcome = Outcome("right" if rng.random() < chance else "wrong", True, False, searches)
        features = (searches, chance, math.log1p(-math.log(chance)), *[0] * 7)
        return Decision((), Trajectory(outcome), may_search=not searches, features=features)

    return [(Question("q", "why", ("right",)), (draft(0), draft(1))) for _ in range(count)]


def broken_share(trials):
    """Returns how often any bound of a calibration is below the error on a large fresh sample."""
    rng, broken = np.random.default_rng(0), 0
    population = made_up(rng, 2500)
    for _ in range(trials):
        calibration = calibrate([population[n] for n in rng.integers(len(population), size=200)], None, [])
        truth = statistics.replay(calibration, population, None, [point[:2] for point in calibration.points])
        broken += any(t.wrong > p.bound * t.answered for p, t in zip(calibration.points, truth, strict=True))
    return broken / trials


def test_all_the_bounds_hold_together_and_would_not_if_each_took_the_whole_chance(monkeypatch):
    assert broken_share(30) <= 0.05
    monkeypatch.setattr(statistics, "FAILURE", statistics.FAILURE * statistics.THRESHOLDS * 3)
    assert broken_share(30) > 0.15


def test_the_fit_never_sees_a_certifying_question():
    paths = made_up(np.random.default_rng(1), 400)
    calibration = calibrate(paths, None, [0.1])
    assert (calibration.fitted_on, calibration.certified_on, len(calibration.records)) == (120, 280, 120)
    assert sum(point.failure for point in calibration.points) == pytest.approx(0.05)
    assert calibration.best_point(0.02, None) is None
    assert calibration.best_point(0.25, 0.1).searches < calibration.best_point(0.25, None).searches == 1
    lowest = min(point.bound for point in calibration.points if point.search_cost is None)
    assert calibration.questions_needed(lowest, None) == 400 < calibration.questions_needed(0.9 * lowest, None)


def test_an_answer_cites_its_own_subject_and_the_hop_that_led_there():
    author = Passage("Amber Bell", "A novel. Amber Bell's author is Mira Voss.", "books.pdf", 3)
    other = Passage("Dov Salk", "Dov Salk works as a glazier.", "people.md")
    trade = Passage("", "She was born in 1901. Mira Voss's trade is glazier! It paid well.", "https://example.org/mira")
    searches = [Search("Amber Bell author", (author,)), Search("Mira Voss trade", (other, trade))]
    assert citations("What is the trade of the author of Amber Bell?", "Glazier", searches) == [
        Citation("books.pdf", 3, "Amber Bell", "Amber Bell's author is Mira Voss."),
        Citation("https://example.org/mira", None, "", "Mira Voss's trade is glazier!"),
    ]
    assert citations("What is the trade of Mira Voss?", "glazier", [Search("Mira Voss trade", (other,))]) == []
    assert citations("What is the trade of Mira Voss?", "judge", searches) == []


def test_too_few_questions_and_a_dial_with_no_calibration_are_refused(quick_run, capsys):
    workdir = f"--workdir={quick_run}"
    assert run(["calibrate", workdir, f"--input={quick.SOURCE / 'questions.jsonl'}", "--max_error=0.05"]) == 1
    printed = capsys.readouterr().err
    assert "21 that training or its validation saw" in printed
    assert "4 questions are too few: even an agent that is never wrong needs 187" in printed
    for flag, cause in (
        ("max_error=0.1", "needs a calibration"),
        ("search_cost=0.1", "needs a"),
        ("max_error=5", "below 1"),
    ):
        assert run(["ask", workdir, f"--{flag}", "why"]) == 1
        assert cause in capsys.readouterr().err
    answer = boundary_jax.load(quick_run).ask("what colour is the big cat")
    assert answer.status == "abstained" or 0 < answer.confidence <= 1


@pytest.fixture(scope="module", params=["counterfactual", "react"])
def calibrated(request, tmp_path_factory):
    """One agent has a critic, and the other has none."""
    steps = {"steps": 12 * (request.param == "counterfactual"), "rollout.cache_dtype": "float32"}
    folder = boundary_jax.train(f"{request.param}:world", tmp_path_factory.mktemp("run"), steps)
    return folder, boundary_jax.calibrate(folder.path, folder.world / "test.jsonl")


@pytest.mark.slow
def test_the_agent_does_what_its_certificate_counted(calibrated):
    folder, calibration = calibrated
    agent, questions = boundary_jax.load(folder.path), read_questions(folder.world / "test.jsonl")
    paths = explore(agent.agent, questions, statistics.SEARCH_COSTS)
    for max_error, cost in ((0.25, None), (0.3, 0.4), (0.5, 0.1)):
        (expected,) = statistics.replay(
            calibration, paths, agent.dials.critic, [calibration.best_point(max_error, cost)[:2]]
        )
        answers = agent.ask_all([q.text for q in questions], max_error=max_error, search_cost=cost)
        given = [
            exact_match(a.text, q.golds) for a, q in zip(answers, questions, strict=True) if a.status == "answered"
        ]
        found = len(given), given.count(0), sum(len(answer.searches) for answer in answers)
        assert found == pytest.approx((expected.answered, expected.wrong, expected.searches * len(questions)), abs=2)
        assert len(given) / len(questions) > 0.3
        assert given.count(0) < max_error * len(given)
    with pytest.raises(InputError, match=r"not certified: the lowest is 0\.\d+, and (about|more)"):
        agent.ask("why", max_error=0.01)
    with pytest.raises(InputError, match="calibrate again with --search_costs"):
        agent.ask("why", max_error=0.3, search_cost=0.123)
    with pytest.raises(InputError, match="greedy decoding only"):
        agent.ask_all(["why"], Sampling(), max_error=0.3)


@pytest.mark.slow
def test_the_commands_and_an_export_use_it_and_a_change_voids_it(calibrated, tmp_path, capsys):
    folder = shutil.copytree(calibrated[0].path, tmp_path / "run")
    workdir, test, corpus = f"--workdir={folder}", folder / "world/test.jsonl", folder / "world/corpus.jsonl"
    assert run(["calibrate", workdir, f"--input={test}", "--search_costs=0.3", "--max_error=0.25"]) == 0
    assert "not certified" in capsys.readouterr().out
    assert "Questions answered" in (folder / "calibration.svg").read_text()

    plain = quick.evaluate(tmp_path / "out.json", workdir, source=test)
    careful = quick.evaluate(tmp_path / "out.json", workdir, "--max_error=0.25", source=test)["results"]["test"]
    assert careful["error_rate"] < min(0.25, plain["results"]["test"]["error_rate"] + 1e-9)
    assert careful["answered"] + careful["idk_rate"] + careful["no_answer_rate"] == pytest.approx(1)
    assert careful["calibration_error"] < 0.12
    assert plain["risk_coverage"]["test"]["coverage"][-1] == 1

    assert run(["export", workdir, f"--output={tmp_path / 'export'}"]) == 0
    same = {"retrieval.corpus": corpus, "model.dtype": "float32", "rollout.cache_dtype": "float32"}
    question = json.loads(test.read_text().splitlines()[0])["question"]
    answers = [boundary_jax.load(path, same, max_error=0.25).ask(question) for path in (folder, tmp_path / "export")]
    assert answers[0].confidence == pytest.approx(answers[1].confidence, abs=1e-3)

    fewer = tiny.write_jsonl(tmp_path / "fewer.jsonl", tiny.read_jsonl(corpus)[1:])
    for changes, cause in (
        ({"retrieval.corpus": fewer}, "retrieval"),
        ({"prompt.search": "Search. {question}."}, "prompt"),
    ):
        for path in (folder, tmp_path / "export"):
            with pytest.raises(InputError, match=f"is void .*{cause}"):
                boundary_jax.load(path, same | changes, max_error=0.25)
    assert run(["train", workdir, "--config.steps=13" if calibrated[0].last_step() else "--config.steps=1"]) == 0
    with pytest.raises(InputError, match=r"is void .*the model"):
        boundary_jax.load(folder, max_error=0.25)
    assert boundary_jax.load(folder, step=calibrated[0].last_step(), max_error=0.25).dials.calibration
    assert boundary_jax.load(folder).dials.calibration is None
