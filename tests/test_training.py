"""Whole runs of a tiny real model, through the command line."""

import json
import shutil

import jax
import numpy as np
import pytest
import tenacity
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from boundary_jax.cli.main import run
from boundary_jax.config import load_config
from boundary_jax.data.questions import read_questions
from boundary_jax.retrieval.retriever import CachedRetriever
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.policy import run_policy
from boundary_jax.runs.settings import resolve, saved_settings
from boundary_jax.training.checkpoints import Checkpoints
from boundary_jax.training.update import Trainer
from tests import sglang, tiny
from tests.test_model import assert_matches_transformers

# 20 training questions at 5 a step, so an epoch ends with step 4. The stage comes from the plateau.
LONG_RUN = (
    "--config.loss.kl=0.01",
    "--config.batching.questions_per_update=3",
    "--config.validation.every=2",
    "--config.method.switch_step=None",
    "--config.method.patience=1",
    "--config.optimizer.warmup_steps=5",
)


def train(project, workdir, *flags, method="bapo"):
    return run(["train", f"--config={project / 'tiny.py'}:{method}", f"--workdir={workdir}", *flags])


def metrics(workdir):
    """Without the timings."""
    return [{k: v for k, v in row.items() if "seconds" not in k} for row in RunFolder(workdir).metrics()]


def weights(workdir, step=None):
    folder = RunFolder(workdir)
    return jax.device_get(run_policy(folder, saved_settings(folder).model, step).weights)


def rollouts(workdir):
    return {path.name: path.read_text() for path in (workdir / "rollouts").iterdir()}


@pytest.fixture(scope="module")
def unbroken(project, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert train(project, workdir, *LONG_RUN, "--config.steps=6") == 0
    return workdir


def test_the_run_folder(unbroken):
    rows = metrics(unbroken)
    assert [row["step"] for row in rows] == list(range(7))
    assert [row["step"] for row in rows if "eval/em" in row] == [0, 2, 4, 6]
    assert {"eval/f1", "eval/tool_calls", "eval/idk_rate", "eval/reliability"} < set(rows[0])
    assert all({"loss", "grad_norm", "reward", "tool_calls", "idk_rate", "stage"} < set(row) for row in rows)
    assert all(0 < row["logprob_gap"] < 0.01 and row["grad_norm"] > 0 for row in rows[1:])
    assert [row["learning_rate"] for row in rows[1:]] == pytest.approx(np.array([1, 2, 3, 4, 5, 5]) * 6e-5)
    best = max(rows[::2], key=lambda row: row["eval/reward"])["step"]
    assert {int(path.name) for path in (unbroken / "checkpoints").glob("[0-9]*")} == {5, 6, best} - {0}
    assert {row["weight_version"] for row in tiny.read_jsonl(unbroken / "rollouts/train-000003.jsonl")} == {2}

    saved = json.loads((unbroken / "config.json").read_text())
    assert (saved["format_version"], saved["steps"]) == (2, 6)
    assert "{question}" in saved["prompt"]["search"]
    events = EventAccumulator(str(unbroken / "tensorboard")).Reload().Scalars("reward")
    assert [event.value for event in events] == pytest.approx([row["reward"] for row in rows[1:]])


def test_validation_questions_are_never_trained_on(unbroken):
    trained, validated = (
        {row["question_id"] for path in unbroken.glob(f"rollouts/{kind}-*") for row in tiny.read_jsonl(path)}
        for kind in ("train", "eval")
    )
    assert (len(trained), len(validated), trained & validated) == (20, 5, set())


def test_pitfalls_22_and_23_resuming_around_an_epoch_boundary_equals_an_unbroken_run(project, unbroken, tmp_path):
    for steps in (3, 4, 5):
        assert train(project, tmp_path, *LONG_RUN, f"--config.steps={steps}") == 0
    assert run(["train", f"--workdir={tmp_path}", "--config.steps=6"]) == 0

    expected = metrics(unbroken)
    assert (expected[1]["stage"], expected[5]["stage"]) == (1, 2)
    # Steps 3 and 5 also validated, as the last of their runs.
    assert [
        {key: row[key] for key in other} for row, other in zip(metrics(tmp_path), expected, strict=True)
    ] == expected
    assert rollouts(unbroken).items() <= rollouts(tmp_path).items()
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path), weights(unbroken))


@pytest.mark.parametrize("crash_step", [1, 4])
def test_pitfall_22_a_crash_between_checkpoints_loses_and_doubles_no_step(
    project, unbroken, tmp_path, monkeypatch, crash_step
):
    save = Checkpoints.save

    def crash(self, step, *state):
        if step == crash_step:
            raise KeyboardInterrupt
        save(self, step, *state)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", crash)
        assert train(project, tmp_path, *LONG_RUN, "--config.steps=6") == 130
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert train(project, tmp_path, *LONG_RUN, "--config.steps=6") == 0
    assert (metrics(tmp_path), rollouts(tmp_path)) == (metrics(unbroken), rollouts(unbroken))
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path), weights(unbroken))


def test_a_run_cut_short_at_a_checkpoint_still_validates_its_last_step(unbroken, tmp_path):
    cut = shutil.copytree(unbroken, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints/6")
    assert run(["train", f"--workdir={cut}", "--config.steps=5"]) == 0
    *_, last = metrics(cut)
    assert last.items() > metrics(unbroken)[5].items()
    assert "eval/em" in last
    assert not (cut / "rollouts/train-000006.jsonl").exists()


def test_a_moved_run_goes_on_with_another_mesh(unbroken, tmp_path):
    moved = shutil.copytree(unbroken, tmp_path / "moved")
    assert (
        run(["train", f"--workdir={moved}", "--config.steps=7", "--config.mesh.fsdp=2", "--config.mesh.tensor=2"]) == 0
    )
    assert metrics(moved)[:7] == metrics(unbroken)
    assert 0 < metrics(moved)[7]["logprob_gap"] < 0.01
    change = np.abs(weights(moved)["norm.weight"] - weights(unbroken)["norm.weight"]).max()
    assert 0 < change < 2e-3


def test_another_experiment_is_refused_and_the_folder_left_alone(unbroken, project, tmp_path, capsys):
    before = (unbroken / "config.json").read_text(), metrics(unbroken)
    fewer = tiny.write_jsonl(tmp_path / "fewer.jsonl", tiny.read_jsonl(project / "questions.jsonl")[1:])
    refusals = {
        "--config.seed=1": "seed was 0 and is now 1",
        f"--config.data.train={fewer}": "the content of data.train differs",
        "--config.steps=2": "already trained 6 steps",
    }
    for flag, cause in refusals.items():
        assert run(["train", f"--workdir={unbroken}", flag]) == 1
        assert cause in capsys.readouterr().err
    with RunFolder(unbroken).claim():
        assert run(["train", f"--workdir={unbroken}"]) == 1
    assert "another process is training" in capsys.readouterr().err
    assert ((unbroken / "config.json").read_text(), metrics(unbroken)) == before


@pytest.mark.parametrize(("method", "label"), [("grpo", None), ("saas", "label/"), ("akbe", "label/")])
def test_each_method_trains_from_the_same_cached_start_and_rescores_identically(
    project, unbroken, tmp_path, capsys, method, label
):
    switch = ["--config.method.switch_step=1"] * (method == "saas")
    assert train(project, tmp_path, "--config.steps=2", *switch, method=method) == 0
    printed = capsys.readouterr()
    assert "cached warm start" in printed.err
    assert "before (step 0)" in printed.out
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path, 0), weights(unbroken, 0))
    first, _, last = metrics(tmp_path)
    assert first["eval/well_formed"] == 1
    assert last["grad_norm"] > 0
    assert (last["supervised_loss"] > 0) == (method == "akbe")
    assert any(key.startswith("label/") for key in last) == bool(label)

    saved, output = tmp_path / "rollouts/train-000002.jsonl", tmp_path / "scored.jsonl"
    assert (
        run(["score", f"--config={method}:small", f"--input={saved}", f"--output={output}", f"--stage={last['stage']}"])
        == 0
    )
    for old, new in zip(tiny.read_jsonl(saved), tiny.read_jsonl(output), strict=True):
        ignored = {"target": None, "measured": None}  # Ties among targets are drawn at random.
        assert old | ignored == new | ignored


def test_rl_follows_a_method_from_the_users_own_file(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "terse.py").write_text(f"""
import dataclasses
from boundary_jax.config import load_config
from boundary_jax.configs import base
from boundary_jax.rewards.method import Method

@dataclasses.dataclass(frozen=True, kw_only=True)
class Terse(Method):
    cost: float = -1.0

    def correctness(self, outcome, golds):
        return self.cost * outcome.searches

def get_config():
    config = load_config({str(project / "tiny.py")!r}).unlock()
    config.method = base.method_section(Terse)
    return config
""")
    flags = ["--config.steps=16", "--config.optimizer.learning_rate=2e-3", "--config.checkpoint.every=100"]
    assert run(["train", "--config=terse.py", "--workdir=run", "--config.method.cost=-2", *flags]) == 0
    _, first, *_, last = metrics(tmp_path / "run")
    assert first["reward"] == pytest.approx(-2 * first["tool_calls"])
    assert first["tool_calls"] > 0.6
    assert last["tool_calls"] < 0.1


def test_repeated_non_finite_steps_stop_the_run(project, tmp_path, monkeypatch, capsys):
    gradient = Trainer.gradient

    def broken(self, *arguments):
        result, sums = gradient(self, *arguments)
        return result | {"norm.weight": result["norm.weight"] * np.nan}, sums

    assert train(project, tmp_path, "--config.steps=0") == 0
    monkeypatch.setattr(Trainer, "gradient", broken)
    assert train(project, tmp_path, "--config.steps=9") == 1
    assert "not finite" in capsys.readouterr().err
    assert metrics(tmp_path)[1]["grad_norm"] is None
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path), weights(tmp_path, 0))


def test_a_retriever_that_turns_to_nonsense_stops_the_run_and_scores_nothing(
    project, trained, tmp_path, monkeypatch, capsys
):
    def reply(route, body, forward):
        if broken and RunFolder(tmp_path).last_step() == 1:
            return 200, {"result": "nonsense"}
        return 200, {"result": [[{"contents": "cat\nThe cat is red."}] for _ in body["queries"]]}

    monkeypatch.setattr(CachedRetriever.__init__, "__defaults__", (0,))  # Every query reaches the server.
    monkeypatch.setattr(tenacity.nap.time, "sleep", lambda _: None)
    with sglang.proxy("unused", reply) as url:
        flags = ["--config.retrieval.corpus=None", f"--config.retrieval.url={url}", "--config.checkpoint.every=50"]
        flags += [
            "--config.steps=2",
            f"--config.model.name={trained / 'start'}",
            "--config.warm_start.demonstrations=0",
        ]
        broken = True
        assert train(project, tmp_path, *flags) == 1
        assert "stayed unavailable through 13 tries: the reply is not a list of passages" in capsys.readouterr().err
        assert [path.name for path in sorted(tmp_path.glob("*s/*[12]*"))] == ["1", "train-000001.jsonl"]
        broken = False
        assert train(project, tmp_path, *flags) == 0
    assert [row["step"] for row in metrics(tmp_path)] == [0, 1, 2]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_export_and_eval(project, unbroken, tmp_path, lora_rank):
    workdir, exported, questions = tmp_path / "run", tmp_path / "exported", project / "questions.jsonl"
    start = [f"--config.model.name={unbroken / 'start'}", "--config.warm_start.demonstrations=0"]
    template = tmp_path / "my prompt.txt"
    template.write_text("Search if needed. Box the answer.\n---\n{question}")
    flags = [f"--config.model.lora_rank={lora_rank}", f"--config.prompt.search={template}", "--config.steps=2"]
    assert train(project, workdir, *start, *flags) == 0
    template.unlink()

    assert run(["export", f"--workdir={workdir}", f"--output={exported}"]) == 0
    assert run(["export", f"--workdir={workdir}", f"--output={exported}"]) == 1
    policy = run_policy(RunFolder(workdir), saved_settings(RunFolder(workdir)).model)
    assert_matches_transformers(policy.spec, policy.weights, exported)
    agent = json.loads((exported / "agent.json").read_text())
    assert (agent["step"], agent["prompt"]["search"]) == (2, "Search if needed. Box the answer.\n---\n{question}")
    assert (exported / "model.safetensors").read_bytes() != (workdir / "start/model.safetensors").read_bytes()

    def results(*flags):
        assert run(["eval", f"--input={questions}", f"--output={tmp_path / 'out.json'}", *flags]) == 0
        return json.loads((tmp_path / "out.json").read_text())["results"]

    sampled = "--config.eval.temperature=1"
    of_run = results(f"--workdir={workdir}", sampled)
    assert of_run["questions"]["questions"] == len(read_questions(questions))
    assert {"em", "f1", "tool_calls", "idk_rate", "reliability"} < set(of_run["questions"])
    of_export = results(f"--config={project / 'tiny.py'}:grpo", f"--config.model.name={exported}", sampled)
    assert of_run["questions"] == pytest.approx(of_export["questions"], abs=1e-3)  # Confidence may round otherwise.
    assert results(f"--workdir={workdir}", "--config.eval.temperature=20")["questions"]["well_formed"] == 0
    assert of_run["questions"]["well_formed"] > 0.5


def test_a_folder_of_other_files_is_not_taken_over(project, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("precious\n")
    assert train(project, tmp_path) == 1
    assert (tmp_path / "metrics.jsonl").read_text() == "precious\n"


def test_the_saved_config_reads_back_the_same(project, tmp_path):
    config = resolve(load_config(f"{project / 'tiny.py'}:akbe")).config
    RunFolder(tmp_path).describe(config, {})
    assert RunFolder(tmp_path).config().to_dict() == config.to_dict()


def test_a_run_that_failed_before_step_0_takes_a_corrected_command(project, tmp_path, capsys):
    flags = ["--config.steps=0", "--config.warm_start.demonstrations=20"]
    assert train(project, tmp_path, *flags, "--config.warm_start.learning_rate=1e30") == 1
    assert "lower warm_start.learning_rate" in capsys.readouterr().err
    assert train(project, tmp_path, *flags) == 0
