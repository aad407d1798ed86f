"""What release 0.1.0 wrote still opens and resumes."""

import json

import pytest

import boundary_jax
from boundary_jax.cli.main import run
from boundary_jax.data.questions import batch_at, split_questions
from boundary_jax.runs.folder import RunFolder
from tests import quick, tiny


@pytest.fixture
def old(tmp_path):
    return quick.format_1_copy(tmp_path)


def test_a_run_resumes_by_its_folder_and_by_its_command_on_the_questions_that_it_began_with(old, capsys):
    folder, command = RunFolder(old / "run"), ["train", f"--workdir={old / 'run'}"]
    before, sources = folder.metrics(), [[str(old / "questions.jsonl")], [], 300, [str(old / "test.jsonl")]]
    for flag in (f"--config.data.train={old / 'questions.jsonl'}#answer=other", "--config.seed=1"):
        assert run([*command, flag]) == 1
        assert "another experiment" in capsys.readouterr().err
    assert run([*command, *(old / "train.flags").read_text().splitlines(), "--config.steps=3"]) == 0
    assert run([*command, "--config.steps=4"]) == 0
    assert folder.metrics()[:3] == before
    questions, _ = split_questions(*sources, keep_tested=True)
    for step in (1, 2, 3, 4):
        visited = dict.fromkeys(row["question_id"] for row in tiny.read_jsonl(folder.rollouts("train", step)))
        assert list(visited) == [question.id for question in batch_at(questions, 2, 0, step)]
    assert "It trains on 4 of its test questions" in folder.report.read_text()


def test_an_evaluation_opens_but_is_not_reused_and_an_export_answers_as_its_run(old, capsys):
    assert run(["table", str(old / "result.json")]) == 0
    assert run(["report", str(old / "run"), f"--output={old / 'run/report.html'}"]) == 0
    rows = tiny.read_jsonl(old / "result.rollouts.jsonl")
    tiny.write_jsonl(old / "result.rollouts.jsonl", [row | {"response": "stale"} for row in rows])
    assert run(["eval", f"--workdir={old / 'run'}", f"--output={old / 'result.json'}"]) == 0
    assert "Sampling again" in capsys.readouterr().err
    responses = [row["response"] for row in rows]
    assert [row["response"] for row in tiny.read_jsonl(old / "result.rollouts.jsonl")] == responses
    assert json.loads((old / "result.json").read_text())["overlap"] == {"test": {"training": 4, "validation": 0}}

    overrides = {"retrieval.corpus": old / "corpus.jsonl", "model.dtype": "float32", "rollout.concurrency": 8}
    answers = boundary_jax.load(old / "export", overrides).ask_all([row["question"] for row in rows])
    assert [answer.trajectory.text for answer in answers] == responses
