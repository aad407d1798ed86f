"""The generated world: what is true of it, and that the methods learn their boundaries in it."""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import transformers

from boundary_jax.analysis import truth
from boundary_jax.analysis.claims import Claim, verdict
from boundary_jax.analysis.intervals import Interval, over_seeds
from boundary_jax.cli.main import run
from boundary_jax.retrieval.sources import open_index
from boundary_jax.runs.folder import RunFolder
from boundary_jax.world.facts import TrueClass, generate
from boundary_jax.world.folder import VERSION, world_data, world_model


@pytest.fixture(scope="module")
def world():
    return generate(0)


def test_a_seed_gives_the_same_world_in_every_release():
    files = sorted(world_data(0).iterdir())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    assert (VERSION, digest[:16]) == (2, "f31ad133a6cb3c93")
    assert generate(1).passages != generate(0).passages


def test_each_class_is_what_it_says_under_the_real_retriever(world, tmp_path):
    index = open_index(corpus=str(world_data(0) / "corpus.jsonl"), index=None, encoder=None, cache=tmp_path)
    facts = list(world.classes)
    for fact, (passage,) in zip(facts, index.search([fact.query for fact in facts], 1), strict=True):
        kind = world.classes[fact]
        assert (passage.text == fact.sentence) == (kind in (TrueClass.MEMORISED, TrueClass.CORPUS))
        assert (f"{fact.subject}'s {fact.relation.name} " in passage.text) == (kind is not TrueClass.NOWHERE)


def test_wording_does_not_give_the_class_away(world):
    chains = world.chains["train"] + world.chains["test"]
    overall = Counter(map(world.true_class, chains))
    for form in {tuple(fact.relation for fact in chain) for chain in chains}:
        alike = [chain for chain in chains if tuple(fact.relation for fact in chain) == form]
        for kind, count in Counter(map(world.true_class, alike)).items():
            assert count / len(alike) == pytest.approx(overall[kind] / len(chains), abs=0.1)


def test_no_test_question_rests_on_a_fact_of_training(world):
    train, test = ({fact.subject for chain in world.chains[name] for fact in chain} for name in ("train", "test"))
    assert not train & test
    kinds = {(len(chain), world.fewest_searches(chain)) for chain in world.chains["test"]}
    assert kinds == {(1, 0), (1, 1), (1, None), (2, 0), (2, 1), (2, 2), (2, None)}


def test_intervals_and_verdicts():
    assert over_seeds(pd.Series([1.0, 2.0, 3.0])) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
    more, fewer = Claim("a", "accuracy", 1, "b"), Claim("a", "searches", -1, "b")
    close = Claim("a", "accuracy", 1, "b", slack=3)
    cases = [
        (more, 3, 2),
        (more, 3, 4),
        (more, 0.1, 0.5),
        (fewer, -1, 0.5),
        (fewer, 1, 0.5),
        (close, -1, 1),
        (close, -6, 1),
    ]
    assert [verdict(claim, Interval(mean, margin)) for claim, mean, margin in cases] == [
        "reproduced", "inconclusive", "not reproduced", "reproduced", "not reproduced", "reproduced", "not reproduced",
    ]  # fmt: skip


CONFIGS = ("grpo_idk", "bapo", "saas", "akbe", "joint")
SEED = 1  # The world was shaped on seed 0, so learning there would show little.


def sweep(output):
    return run(
        [
            "sweep",
            f"--output={output}",
            f"--configs={','.join(CONFIGS)}",
            f"--seeds={SEED}",
            "--workers=2",
            "--examples",
        ]
    )


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    output = tmp_path_factory.mktemp("sweep")
    assert sweep(output) == 0
    return output


@pytest.fixture(scope="module")
def scores(swept):
    return {name: truth.scores(RunFolder(swept / name / f"seed{SEED}")) for name in CONFIGS}


@pytest.mark.slow
def test_grpo_learns_to_answer_and_shows_its_faults(swept, scores):
    before = RunFolder(swept / f"grpo_idk/seed{SEED}").metrics()[0]
    assert scores["grpo_idk"]["accuracy"] > 100 * before["eval/em"] + 5
    assert scores["grpo_idk"]["searches"] > 1.5 * before["eval/tool_calls"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bapo", "joint"])
def test_the_idk_bonus_teaches_when_to_abstain(scores, name):
    assert scores[name]["reliability"] > scores["grpo_idk"]["reliability"] + 8
    assert scores[name]["abstentions on nowhere"] > 80


@pytest.mark.slow
@pytest.mark.parametrize("name", ["saas", "akbe", "joint"])
def test_the_search_boundary_saves_searches_and_keeps_accuracy(scores, name):
    assert scores[name]["searches"] < min(1.4, 0.6 * scores["grpo_idk"]["searches"])
    assert scores[name]["accuracy"] > scores["grpo_idk"]["accuracy"] - 5


@pytest.mark.slow
def test_a_sweep_resumes_without_training_again(swept, capsys):
    written = {path: path.stat().st_mtime_ns for path in swept.glob("*/seed*/metrics.jsonl")}
    assert sweep(swept) == 0
    assert written == {path: path.stat().st_mtime_ns for path in swept.glob("*/seed*/metrics.jsonl")}
    assert re.search(r"\(nowhere; the answer is \w+\)\n  grpo_idk: <think>", capsys.readouterr().out)
    assert "`bapo`: reliability above `grpo_idk`" in (swept / "tables.md").read_text()
    assert f"<h1>bapo/seed{SEED}</h1>" in (swept / f"bapo/seed{SEED}/report.html").read_text()


@pytest.mark.slow
def test_transformers_loads_the_model_and_ask_uses_it(swept, capsys):
    assert type(transformers.AutoModelForCausalLM.from_pretrained(world_model(SEED))).__name__ == "Qwen3ForCausalLM"
    folder = RunFolder(swept / f"joint/seed{SEED}")
    row = truth.tested(folder).query("right and tool_calls == 2").iloc[0]
    assert run(["ask", f"--workdir={folder.path}", row.question, "What is the trade of Zorro?"]) == 0
    printed = capsys.readouterr().out
    assert f"Answer, after 2 searches: {row.golden_answers[0]}" in printed
    assert "no token for Zorro" in printed
    assert run(["eval", f"--workdir={folder.path}", f"--output={swept / 'test.json'}"]) == 0
    em = json.loads((swept / "test.json").read_text())["results"]["test"]["em"]
    assert 100 * em == pytest.approx(truth.scores(folder)["accuracy"], abs=1)


@pytest.mark.slow
def test_the_python_page_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = Path(__file__).parents[1] / "docs/python.md"
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if file := re.match(r"# (\w+\.py);", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, {})
    flags = ["--config.steps=3", "--config.retrieval.tool=tool.py:Almanac", "--config.method.cost=0.2"]
    assert run(["train", "--config=frugal.py:world", "--workdir=frugal", *flags]) == 0
    assert min(row.get("part/search_penalty", 0) for row in RunFolder("frugal").metrics()) < 0
    assert "glazier" in RunFolder("frugal").rollouts("train", 1).read_text()
