"""A command replaces only what it wrote, and a failure loses no finished step."""

import shutil

import pytest

from boundary_jax.cli.main import run
from boundary_jax.runs.folder import RunFolder
from boundary_jax.training.checkpoints import saved_steps
from tests import quick, tiny

QUESTIONS = quick.SOURCE / "questions.jsonl"
FAILING = """
import dataclasses, os, pathlib
from boundary_jax.configs import grpo
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.runs.folder import RunFolder
from boundary_jax.trajectory import Passage

def fail(part):
    if os.environ.get("FAILING") == part and RunFolder("run").last_step():
        raise KeyError(part)

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(Grpo):
    def correctness(self, outcome, golds):
        fail("method")
        return super().correctness(outcome, golds)

class Tool:
    calls = 0

    def search(self, queries, top_k):
        fail("tool")
        self.calls += 1
        if self.calls % 2:
            raise TimeoutError("every other call")
        return [[Passage("it", "It is red.")] for _ in queries]

def get_config():
    return grpo.get_config("small", Mine)
"""


def test_eval_replaces_no_corpus_config_or_questions(quick_run, tmp_path, capsys):
    workdir = shutil.copytree(quick_run, tmp_path / "run")
    corpus = shutil.copy(quick.SOURCE / "corpus.jsonl", tmp_path)
    shutil.copy(QUESTIONS, tmp_path / "test.json")
    (tmp_path / "mine.rollouts.jsonl").write_text('{"input": "why", "answer": "so"}\n')
    before = quick.contents(tmp_path)
    for name in ("corpus.jsonl", "run/config.json", "run/metrics.jsonl", "test.json", "mine.json"):
        assert quick.evaluate(tmp_path / name, f"--workdir={workdir}", f"--config.retrieval.corpus={corpus}") is None
        assert "would overwrite" in capsys.readouterr().err
    assert quick.contents(tmp_path) == before


@pytest.mark.parametrize("command", ["data", "score"])
def test_data_and_score_replace_their_own_output_and_no_lookalike(tmp_path, command):
    def write(rows, name):
        source = tiny.write_jsonl(tmp_path / "in.jsonl", rows)
        return run(
            [command, f"--input={source}", f"--output={tmp_path / name}", *["--config=grpo"] * (command == "score")]
        )

    rows = tiny.read_jsonl(QUESTIONS if command == "data" else quick.SOURCE / "run/rollouts/train-000001.jsonl")
    assert write(rows, "out.jsonl") == write(rows[:4], "out.jsonl") == 0
    assert len(tiny.read_jsonl(tmp_path / "out.jsonl")) == 4
    shutil.copy(tmp_path / "out.jsonl", tmp_path / "theirs.jsonl")
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write('{"note": "added by hand"}\n')
    assert write(rows, "theirs.jsonl") == write(rows, "out.jsonl") == 1
    assert [len(tiny.read_jsonl(tmp_path / name)) for name in ("theirs.jsonl", "out.jsonl")] == [4, 5]


@pytest.mark.parametrize("name", ["scores.csv", "tables.md", "overview.png"])
def test_sweep_refuses_a_strangers_file_before_it_trains(tmp_path, monkeypatch, name):
    monkeypatch.setattr("boundary_jax.cli.sweep.sweep", lambda *_: pytest.fail("it trained"))
    (tmp_path / name).write_text("precious")
    assert run(["sweep", f"--output={tmp_path}", "--configs=grpo"]) == 1
    assert (tmp_path / name).read_text() == "precious"


def test_train_and_report_keep_a_users_files(quick_run, tmp_path):
    page = tmp_path / "report.html"
    page.write_text("<!doctype html><title>Mine</title>")
    (tmp_path / "inputs.json").write_text("precious")
    assert quick.train(tmp_path, "--config.steps=0") == run(["report", str(quick_run), f"--output={page}"]) == 1
    assert page.read_text() == "<!doctype html><title>Mine</title>"
    page.unlink()
    assert quick.train(tmp_path, "--config.steps=0") == 0
    assert (tmp_path / "inputs.json").read_text() == "precious"


def test_a_tool_is_retried_and_no_failure_of_a_users_code_loses_a_step(tmp_path, monkeypatch, capsys, no_waits):
    def train():
        flags = ["--config.steps=3", "--config.checkpoint.every=50", "--config.data.questions_per_step=4"]
        return quick.train("run", *flags, config="mine.py", searched="--config.retrieval.tool=mine.py:Tool")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FAILING)
    monkeypatch.setenv("FAILING", "method")
    with pytest.raises(KeyError, match="method"):
        train()
    assert saved_steps(tmp_path / "run/checkpoints") == [1]
    assert RunFolder("run").metrics()[1]["search_retries"] > 0

    shutil.rmtree("run")
    monkeypatch.setenv("FAILING", "tool")
    assert train() == 1
    assert "the search tool Tool stayed unavailable through 13 tries: KeyError: 'tool'" in capsys.readouterr().err
    assert saved_steps(tmp_path / "run/checkpoints") == [1]
    monkeypatch.delenv("FAILING")
    assert train() == 0
    assert [row["step"] for row in RunFolder("run").metrics()] == [0, 1, 2, 3]
