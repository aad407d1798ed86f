"""Forks, `--step=best`, and sweeps on real data."""

import json

import numpy as np
import pytest

import boundary_jax
from boundary_jax.analysis.sweep_plots import families
from boundary_jax.cli.main import run
from boundary_jax.data.questions import batch_at, split_questions
from boundary_jax.errors import InputError
from boundary_jax.runs.folder import RunFolder
from tests import quick, tiny
from tests.test_training import metrics, rollouts, weights


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Its method has a state, and its learning rate is still warming up."""
    workdir = tmp_path_factory.mktemp("parent")
    flags = [
        "--config.steps=4",
        "--config.checkpoint.every=1",
        "--config.checkpoint.keep=9",
        "--config.validation.every=1",
    ]
    flags += ["--config.optimizer.warmup_steps=9", "--config.optimizer.learning_rate=3e-3"]
    assert quick.train(workdir, *flags, config="counterfactual:small") == 0
    return workdir


def test_a_fork_with_no_overrides_goes_on_exactly_as_its_parent_did(parent, tmp_path, capsys):
    before, command = quick.contents(parent), ["train", f"--from={parent}:2", f"--workdir={tmp_path / 'fork'}"]
    assert run([*command, "--config.steps=3"]) == run(command) == 0  # The second resumes.
    assert (metrics(tmp_path / "fork"), rollouts(tmp_path / "fork")) == (metrics(parent), rollouts(parent))
    np.testing.assert_equal(weights(tmp_path / "fork"), weights(parent))
    assert json.loads((tmp_path / "fork/parent.json").read_text()).items() >= {"run": str(parent), "step": 2}.items()
    assert quick.contents(parent) == before
    assert f"best (step {RunFolder(parent).best_step()})" in capsys.readouterr().out
    assert run([*command, "--config.seed=1"]) == 1
    assert "seed was 0" in capsys.readouterr().err


def test_a_fork_takes_another_method_and_batch_size_from_its_place_in_the_data(parent, tmp_path):
    flags = [f"--from={parent}:2", "--config.steps=3", "--config.data.questions_per_step=3"]
    assert quick.train(tmp_path / "fork", *flags, "--config.retrieval.top_k=0", config="otc_po:small") == 1
    assert quick.train(tmp_path / "fork", *flags, config="otc_po:small") == 0
    train, _ = split_questions([quick.SOURCE / "questions.jsonl"], [], 300)
    asked = [row["question"] for row in tiny.read_jsonl(tmp_path / "fork/rollouts/train-000003.jsonl")]
    assert list(dict.fromkeys(asked)) == [question.text for question in batch_at(train, 7, 0, 1)[4:]]


def test_a_fork_that_cannot_be_is_refused_and_leaves_nothing(parent, tmp_path):
    cases = [
        (f"{parent}:9", {}, "no checkpoint of step 9"),
        (f"{parent}:worst", {}, "a whole number or `best`"),
        (f"{parent}:2", {"model.lora_rank": 2}, "model.lora_rank must stay 0"),
        (parent, {}, "raise steps"),
        (tmp_path / "absent", {}, "not a run folder"),
    ]
    for source, overrides, cause in cases:
        with pytest.raises(InputError, match=cause):
            boundary_jax.train(None, tmp_path / "fork", overrides, fork_from=source)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="is not empty"):
        boundary_jax.train(None, parent, fork_from=f"{parent}:2")


def test_best_is_a_step_wherever_one_is_taken(parent, tmp_path):
    scores = [row["eval/reward"] for row in RunFolder(parent).metrics()]
    best = scores.index(max(scores))
    assert boundary_jax.load(parent, step="best").step == best
    assert quick.evaluate(tmp_path / "out.json", f"--workdir={parent}", "--step=best")["step"] == best
    assert run(["export", f"--workdir={parent}", "--step=best", f"--output={tmp_path / 'export'}"]) == 0
    assert json.loads((tmp_path / "export/agent.json").read_text())["step"] == best
    assert run(["ask", f"--workdir={parent}", "--step=worst", "why"]) == 2
    fork = boundary_jax.train(None, tmp_path / "fork", {"steps": best + 1}, fork_from=f"{parent}:best")
    assert json.loads(fork.parent.read_text())["step"] == best


def test_test_questions_may_be_added_on_resume(tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"question": "why", "golden_answers": ["so"]}])
    assert quick.train(tmp_path / "run") == quick.train(tmp_path / "run", f"--config.data.test={other}") == 0
    assert (
        quick.train(tmp_path / "run", f"--config.data.test={quick.SOURCE / 'test.jsonl'}") == 1
    )  # It trained on them.


@pytest.mark.slow
def test_a_sweep_on_real_data_names_its_rows_and_plots_the_users_parameter(tmp_path, capsys):
    configs = (
        "--configs=plain_$1=fixed_search_penalty:small method.alpha=0,dear=fixed_search_penalty:small method.alpha=0.5"
    )
    flags = [configs, "--seeds=0,1", f"--output={tmp_path}", *quick.FLAGS, quick.QUESTIONS, quick.CORPUS]
    assert run(["sweep", *flags]) == 1
    assert "data.test is not set" in capsys.readouterr().err
    assert run(["sweep", *flags, f"--config.data.test={quick.SOURCE / 'test.jsonl'}"]) == 0
    assert "config, less plain" in (tmp_path / "tables.md").read_text()
    assert r"plain\_\$1" in (latex := (tmp_path / "tables.tex").read_text())
    assert r"$\pm$" in latex
    assert (tmp_path / "sensitivity.pdf").read_bytes().startswith(b"%PDF")

    runs = {(name, 0): RunFolder(tmp_path / folder / "seed0") for name, folder in (("a", "plain_-1"), ("b", "dear"))}
    assert families(runs) == [("method.alpha", {0: "a", 0.5: "b"})]
