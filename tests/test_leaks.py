"""No key is saved or shown, and no score on training questions goes unsaid."""

import json

import pytest

from boundary_jax.cli.main import run
from boundary_jax.data.questions import read_questions
from boundary_jax.errors import InputError
from tests import quick, sglang, tiny
from tests.test_identity import METHOD

KEY = "s3cr3t-k3y"


def test_a_key_in_the_retrieval_url_is_sent_and_goes_nowhere_else(
    tmp_path, tmp_path_factory, monkeypatch, capsys, no_waits
):
    def reply(route, body, forward):
        routes.add(route)
        if statuses:
            return statuses.pop(), f"cannot serve {route} for the key {KEY}"
        return 200, {"result": [[{"contents": "cat\nThe cat is red."}] for _ in body["queries"]]}

    routes, statuses, workdir = set(), [503], tmp_path / "run"
    with sglang.proxy("unused", reply) as url:
        flag = f"--config.retrieval.url={url}/retrieve?key={KEY}"
        mine = tmp_path_factory.mktemp("code") / "mine.py"
        mine.write_text(f"{METHOD}    # It is run with {flag}\n".replace("from my_scale import SCALE", "SCALE = 1"))
        assert quick.train(workdir, "--config.steps=0", config=mine, searched=flag) == 0
        assert quick.evaluate(tmp_path / "out.json", f"--workdir={workdir}", flag, source=quick.SOURCE / "test.jsonl")
        assert run(["prepare", "--config=grpo:small", *quick.FLAGS, quick.QUESTIONS, flag]) == 0
        assert not [path for path, content in quick.contents(tmp_path).items() if KEY.encode() in content]
        assert run(["train", f"--workdir={workdir}"]) == 1
        monkeypatch.setenv("RETRIEVAL_QUERY", f"key={KEY}")
        assert run(["train", f"--workdir={workdir}"]) == 0
        statuses.append(403)
        assert run(["train", f"--workdir={workdir}"]) == 1
    printed = "".join(capsys.readouterr())
    assert "set $RETRIEVAL_QUERY" in printed
    assert KEY not in printed
    assert routes == {f"/retrieve?key={KEY}"}


@pytest.mark.parametrize("address", [f"http://127.0.0.1:port/?key={KEY}", f"http://me:{KEY}@127.0.0.1:port"])
@pytest.mark.parametrize("flag", ["config.retrieval.url", "config.rollout.urls", "judge_url", "input"])
def test_a_refusal_does_not_repeat_a_key(tmp_path, capsys, flag, address):
    flags = [f"--config={quick.SOURCE / 'export'}", f"--{flag}={address}"]
    flags += [quick.CORPUS] * (flag != "config.retrieval.url") + ["--judge_model=a"] * (flag == "judge_url")
    flags += ["--config.rollout.engine=sglang"] * (flag == "config.rollout.urls")
    assert quick.evaluate(tmp_path / "out.json", *flags) is None
    assert KEY not in capsys.readouterr().err


def test_overlap_is_recorded_for_a_run_its_export_and_a_run_from_that(quick_run, tmp_path, capsys):
    exported, output = tmp_path / "exported", tmp_path / "out.json"
    assert run(["export", f"--workdir={quick_run}", f"--output={exported}"]) == 0
    like_run = [quick.CORPUS, "--config.model.dtype=float32", "--config.rollout.concurrency=8"]
    for flags in ([f"--workdir={quick_run}"], [f"--config={exported}", *like_run]):
        # Of the 25, four are test questions and are left out, and a fifth of the rest validate.
        assert quick.evaluate(output, *flags)["overlap"] == {"questions": {"training": 17, "validation": 4}}
        assert "17 of the 25 questions of questions are training questions" in capsys.readouterr().err
    assert [row["seen"] for row in tiny.read_jsonl(tmp_path / "out.rollouts.jsonl")[:4]] == [None] * 4
    assert run(["table", str(output)]) == 0
    assert "overlap/training" in capsys.readouterr().out

    later = [f"--config.model.name={exported}", f"--config.data.eval={quick.SOURCE / 'questions.jsonl'}"]
    questions = f"--config.data.train={quick.SOURCE / 'test.jsonl'}"
    assert quick.train(tmp_path / "run", "--config.steps=0", *later, questions=questions) == 0
    assert "trained on 17 of its validation questions" in (tmp_path / "run/report.html").read_text()
    assert len(json.loads((tmp_path / "run/start/seen_questions.json").read_text())["training"]) == 21


def test_a_folders_training_file_is_not_its_test_set_while_it_has_another(tmp_path):
    def add(name):
        return tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"question": name, "answer": "a"}])

    add("train")
    assert read_questions(tmp_path)[0].text == "train"
    add("holdout")
    with pytest.raises(InputError, match="add #split= and one of holdout, train"):
        read_questions(tmp_path)
    assert read_questions(f"{tmp_path}#split=holdout")[0].text == "holdout"
    add("eval")
    assert [read_questions(tmp_path, use)[0].text for use in ("train", "test")] == ["train", "eval"]
