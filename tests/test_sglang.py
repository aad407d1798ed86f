"""The SGLang engine, weight sync and several hosts, against a real server."""

import itertools
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from boundary_jax.cli.main import run
from boundary_jax.data.questions import read_questions
from boundary_jax.engines import sglang_engine
from boundary_jax.engines.engine import GREEDY, Failure, Request, Sampling
from boundary_jax.engines.sglang_engine import SglangEngine
from boundary_jax.engines.sglang_server import Server
from boundary_jax.engines.snapshots import Snapshots
from boundary_jax.errors import InputError, ServiceError
from boundary_jax.evaluation.results import read_result
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import load_weights, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import new_adapters
from boundary_jax.rollout.episode import Task
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.policy import load_agent
from boundary_jax.runs.settings import resolve
from boundary_jax.training.checkpoints import saved_steps
from tests import sglang, tiny
from tests.test_launch import eventually
from tests.test_tools import train_with_function_calls
from tests.test_training import metrics, train, weights

pytestmark = pytest.mark.slow
PROMPT = tuple(range(5, 45))


@pytest.fixture(scope="module")
def server(project, tmp_path_factory):
    """It starts from the model before its warm start, so nothing works unless weights reach it."""
    if not (venv := os.environ.get("BOUNDARY_JAX_TEST_SGLANG")):
        pytest.skip("BOUNDARY_JAX_TEST_SGLANG is not set")
    server = sglang.RealServer(venv, project / "model", tmp_path_factory.mktemp("sglang") / "log")
    server.start()
    try:
        server.wait()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SGLANG_API_KEY", sglang.KEY)
            yield server
    finally:
        server.kill()


def on(url):
    return "--config.rollout.engine=sglang", f"--config.rollout.urls={url}"


def model_of(folder):
    spec = ModelSpec(stored_architecture(folder), "float32")
    return spec, load_weights(folder, spec.architecture, make_mesh(1, 1, 1))


def engine_for(folder, *urls, wait=5.0, context=256, weights_folder=None):
    (spec, start), tokenizer = model_of(folder), Tokenizer(folder)
    servers, snapshots = (
        [Server(url, context, 8, 0.3, wait) for url in urls],
        Snapshots(spec, tokenizer, folder, weights_folder),
    )
    engine = SglangEngine(servers, snapshots, tokenizer.end_tokens, 8)
    engine.load(start, 0)
    return engine


def complete(engine, sampling=GREEDY):
    engine.reset()
    engine.submit([Request(0, PROMPT, 4, ("</answer>",), (0,), sampling)])
    (reply,) = next(filter(None, iter(engine.collect, None)))
    if isinstance(reply, Failure):
        raise reply.error
    return reply


def assert_logprobs_of(folder, completion, temperature=1.0):
    table = tiny.torch_logprobs(tiny.torch_model(folder), PROMPT + completion.tokens, temperature)[len(PROMPT) - 1 :]
    np.testing.assert_allclose(completion.logprobs, table[range(len(completion.tokens)), completion.tokens], atol=1e-4)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The server's architecture, with other weights."""
    return tiny.save_model(tmp_path_factory.mktemp("other"), "qwen3", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def warm(project, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("warm")
    assert train(project, workdir, "--config.steps=0", "--config.rollout.cache_dtype=float32") == 0
    return RunFolder(workdir)


@pytest.mark.parametrize(("method", "rank"), [("bapo", 0), ("saas", 0), ("akbe", 4), ("counterfactual", 4)])
def test_each_method_trains_on_multi_turn_rollouts(server, project, warm, tmp_path, method, rank, capsys):
    flags = [f"--config.model.name={warm.start}", "--config.warm_start.demonstrations=0"]
    flags += [f"--config.model.lora_rank={rank}"]
    small = ["--config.steps=2", "--config.data.questions_per_step=2", "--config.method.group_size=6"]
    folder = f"--config.rollout.weights_folder={tmp_path / 'weights'}"
    assert train(project, tmp_path / "run", *on(server.url), *small, *flags, folder, method=method) == 0
    for step, row in enumerate(metrics(tmp_path / "run")[1:], start=1):
        assert row["grad_norm"] > 0
        assert row["logprob_gap"] < 1e-4
        rollouts = tiny.read_jsonl(RunFolder(tmp_path / "run").rollouts("train", step))
        assert {rollout["weight_version"] for rollout in rollouts} == {step - 1}
        # A new critic may choose no search, but the first is always played out.
        assert row["tool_calls"] > 0 or any(len(rollout.get("decisions") or ()) > 1 for rollout in rollouts)
    assert sglang.KEY not in (tmp_path / "run/config.json").read_text() + capsys.readouterr().err


def test_greedy_rollouts_equal_the_jax_engines_and_stay_on_one_server(server, project, warm):
    folder, questions = warm, read_questions(project / "questions.jsonl")[:12]
    tasks, config = [Task(question, "search", (0,)) for question in questions], folder.config()
    expected = load_agent(resolve(config), folder)[0].run(tasks, GREEDY)
    seen = defaultdict(set)

    def watch(name):
        def fault(route, body, forward):
            if route == "/generate" and "rid" in body:
                seen[next(t.prompt for t in expected if tuple(body["input_ids"][: len(t.prompt)]) == t.prompt)].add(
                    name
                )
            return forward(body)

        return sglang.proxy(server.url, fault)

    with watch("first") as first, watch("second") as second:
        config.rollout.update(engine="sglang", urls=(first, second))
        found = load_agent(resolve(config), folder)[0].run(tasks, GREEDY)
    assert any(trajectory.outcome.searches for trajectory in found)
    assert [(t.response, t.outcome, t.ending) for t in found] == [(t.response, t.outcome, t.ending) for t in expected]
    assert {tuple(names) for names in seen.values()} == {("first",), ("second",)}


def test_a_deciding_agent_branches_and_estimates_as_on_the_jax_engine(server, project, warm, tmp_path):
    flags = [f"--config.model.name={warm.start}", "--config.warm_start.demonstrations=0", "--config.steps=2"]
    flags += ["--config.rollout.temperature=0.5"]
    assert train(project, tmp_path, *flags, "--config.rollout.cache_dtype=float32", method="counterfactual") == 0
    folder, questions = RunFolder(tmp_path), read_questions(project / "questions.jsonl")[:8]
    tasks, config = [Task(question, "search", (0,)) for question in questions], folder.config()
    config.method.search_cost = 0.0
    expected = load_agent(resolve(config), folder)[0].run(tasks, GREEDY)
    tasks += [Task(questions[0], "search", (1,), expected[0].decisions[0].spans, "<search>")]
    expected += load_agent(resolve(config), folder)[0].run(tasks[-1:], GREEDY)

    config.rollout.update(engine="sglang", urls=(server.url,))
    found = load_agent(resolve(config), folder)[0].run(tasks, GREEDY)
    assert [(t.response, t.outcome) for t in found] == [(t.response, t.outcome) for t in expected]
    assert found[-1].outcome.searches > 0
    features = ([decision.features for rollout in side for decision in rollout.decisions] for side in (found, expected))
    np.testing.assert_allclose(*features, atol=2e-3)  # Both at the temperature of training, though they are greedy.


def test_function_calls_train_through_the_server(server, project, tmp_path):
    train_with_function_calls(project, tmp_path, *on(server.url))


def test_the_chat_endpoint_gives_the_jax_engines_evaluation(server, project, warm, tmp_path, monkeypatch):
    def rows(name, *flags):
        files = [f"--input={project / 'questions.jsonl'}", f"--output={tmp_path / name}.json"]
        assert run(["eval", *files, *flags]) == 0
        return read_result(tmp_path / f"{name}.json").rows

    expected = rows("jax", f"--workdir={warm.path}")
    rows("pushed", f"--workdir={warm.path}", *on(server.url))  # The server now has these weights.
    monkeypatch.setenv("OPENAI_API_KEY", sglang.KEY)
    flags = [f"--config={project / 'tiny.py'}", "--config.rollout.engine=openai", "--config.rollout.prefill"]
    flags += ["--config.rollout.max_prompt_tokens=128", f"--config.rollout.urls={server.url}/v1"]
    found = rows("chat", *flags, "--config.model.name=tiny")
    keys = ("response", "prediction", "valid", "abstained", "tool_calls", "own_answer")
    assert [[row[key] for key in keys] for row in found] == [[row[key] for key in keys] for row in expected]
    confidences = ([row.get("confidence", -1) for row in side] for side in (found, expected))
    np.testing.assert_allclose(*confidences, atol=0.02)
    assert any(row["tool_calls"] for row in found)
    assert sglang.KEY not in (tmp_path / "chat.json").read_text()


def test_pitfall_21_a_cached_prompt_gets_the_new_weights(server, project, other, tmp_path):
    engine = engine_for(project / "model", server.url, weights_folder=tmp_path)
    assert_logprobs_of(project / "model", complete(engine))
    engine.load(model_of(other)[1], 1)
    completion = complete(engine, Sampling(temperature=0.6))
    assert completion.weight_version == 1
    assert_logprobs_of(other, completion, temperature=0.6)
    assert [path.name for path in tmp_path.glob("*/*") if path.is_dir()] == ["1"]
    del engine
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("change", "cause"), [(1e-6, "exactly those of the last"), (1.0, "from the trainer's")])
def test_an_update_that_silently_does_nothing_stops_the_run(server, other, change, cause):
    def keep_the_old_weights(route, body, forward):
        stale = route == "/update_weights_from_disk" and body["weight_version"].endswith("/1")
        return forward(body | {"model_path": str(other)} if stale else body)

    with sglang.proxy(server.url, keep_the_old_weights) as url:
        engine = engine_for(other, url)
        complete(engine)
        engine.load({name: weight * (1 + change) for name, weight in model_of(other)[1].items()}, 1)
        with pytest.raises(ServiceError, match=cause):
            complete(engine)


def test_an_update_is_sent_again_if_the_server_could_not_flush_its_cache(server, project, other):
    refusals = []

    def busy(route, body, forward):
        if route == "/update_weights_from_disk" and refusals:
            forward({"model_path": body["model_path"], "flush_cache": False})
            return 400, {"success": False, "message": refusals.pop()}
        return forward(body)

    with sglang.proxy(server.url, busy) as url:
        engine = engine_for(project / "model", url)
        complete(engine)
        refusals.append("Weights were updated, but the cache was not flushed because requests are still running")
        engine.load(model_of(other)[1], 1)
        assert_logprobs_of(other, complete(engine))
        assert not refusals
        refusals.append("Failed to update weights")
        engine.load(model_of(other)[1], 2)
        with pytest.raises(ServiceError, match="Failed to update weights"):
            complete(engine)


def test_the_allowed_gap_is_the_configs(server, project, tmp_path, capsys):
    assert train(project, tmp_path, *on(server.url), "--config.rollout.max_logprob_gap=1e-12") == 1
    assert "above rollout.max_logprob_gap" in capsys.readouterr().err


def test_what_would_kill_or_mislead_the_server_is_refused_before_the_push(server, other, qwen3, tmp_path, monkeypatch):
    wider = tiny.save_model(tmp_path, "qwen3", intermediate_size=96, tie_word_embeddings=True)
    for folder, context, cause in ((wider, 256, r"mlp.*96"), (qwen3, 256, "lm_head"), (other, 510, "length 518")):
        with pytest.raises(InputError, match=cause):
            complete(engine_for(folder, server.url, context=context))
    assert_logprobs_of(other, complete(engine_for(other, server.url)))
    monkeypatch.delenv("SGLANG_API_KEY")
    with pytest.raises(ServiceError, match="SGLANG_API_KEY"):
        complete(engine_for(other, server.url))


def test_a_failed_request_is_sent_again_and_never_becomes_a_result(server, other, monkeypatch):
    def spoil(**changes):
        def fault(body, forward):
            _, reply = forward(body)
            return 200, {
                "output_ids": [7],
                "meta_info": reply["meta_info"] | {"output_token_logprobs": [[-1, 7]]} | changes,
            }

        return fault

    stop = {"type": "stop", "matched": 7}
    faults = [
        lambda *_: None,
        lambda *_: (503, "busy"),
        lambda *_: (200, {"text": "nonsense"}),
        lambda *_: time.sleep(4),
        spoil(finish_reason={"type": "abort"}),
        spoil(finish_reason={"type": "stop", "matched": "NaN happened"}),
        spoil(finish_reason={"type": "length"}),
        spoil(finish_reason=stop, weight_version="default"),
        spoil(finish_reason=stop, output_token_logprobs=[[-1, 8]]),
    ]
    pending = []

    def once(route, body, forward):
        return pending.pop()(body, forward) if pending and "input_ids" in (body or ()) else forward(body)

    monkeypatch.setattr(sglang_engine, "timeout_seconds", lambda *_: 3)
    with sglang.proxy(server.url, once) as url:
        engine = engine_for(other, url, wait=60)
        expected = complete(engine).tokens
        for fault in faults:
            pending.append(fault)
            assert (complete(engine).tokens, pending) == (expected, [])


def test_a_server_that_stays_down_ends_the_run_with_a_checkpoint(server, project, tmp_path, capsys):
    down = threading.Event()

    def die_at_version_2(route, body, forward):
        if route == "/update_weights_from_disk" and body["weight_version"].endswith("/2"):
            down.set()
        return None if down.is_set() else forward(body)

    flags = ["--config.steps=3", "--config.checkpoint.every=50", "--config.data.questions_per_step=1"]
    flags += ["--config.rollout.server_wait=1", "--config.validation.every=2"]
    with sglang.proxy(server.url, die_at_version_2) as url:
        assert train(project, tmp_path, *on(url), *flags) == 1
    assert f"the SGLang server {url} stayed unavailable" in capsys.readouterr().err.splitlines()[-1]
    assert saved_steps(tmp_path / "checkpoints") == [2]
    assert "eval/em" not in metrics(tmp_path)[2]
    assert train(project, tmp_path, *on(server.url), *flags) == 0
    assert [(row["step"], "eval/em" in row) for row in metrics(tmp_path)] == [
        (0, True),
        (1, False),
        (2, True),
        (3, True),
    ]


def test_eval_samples_from_the_server_and_has_it_judge(server, project, trained, tmp_path, monkeypatch, capsys):
    """The tiny model is no judge: what it says cannot be read, so some replies are scripted."""
    asked, output = [], tmp_path / "out.json"

    def script(route, body, forward):
        asked.append(body["messages"][1]["content"])
        if len(asked) == 2:
            return 503, {}
        status, reply = forward(body)
        if status == 200 and "accepted answers" in body["messages"][1]["content"]:
            reply["choices"][0]["message"]["content"] = "Yes."
        return status, reply

    flags = [f"--workdir={trained}", f"--input={project / 'questions.jsonl'}", f"--output={output}", *on(server.url)]
    with sglang.proxy(server.url, script) as url:
        command = ["eval", *flags, f"--judge_url={url}/v1", "--judge_model=tiny", "--judge_tokens=2"]
        assert run(command) == 1
        assert "JUDGE_API_KEY" in capsys.readouterr().err
        monkeypatch.setenv("JUDGE_API_KEY", sglang.KEY)
        assert run(command) == 0
        first, requests = read_result(output), len(asked)
        assert run(command) == 0
    assert (read_result(output), len(asked)) == (first, requests)
    found = first.summary["results"]["questions"]
    answered = sum(bool(row["prediction"]) and not row["abstained"] for row in first.rows)
    assert found["em"] < found["judged/accuracy"] == pytest.approx(answered / 25)
    verdicts = [verdict for row in first.rows for kind in row["verdicts"].values() for verdict in kind]
    assert 0 < found["judged/unreadable"] == pytest.approx(verdicts.count(None) / len(verdicts))
    assert sglang.KEY not in output.read_text()


def test_overlap_samples_from_weights_that_are_one_step_old(server, project, tmp_path):
    flags = ["--config.steps=3", "--config.data.questions_per_step=2", "--config.optimizer.learning_rate=3e-3"]
    assert train(project, tmp_path, *on(server.url), *flags, "--config.rollout.overlap") == 0
    rollouts = [tiny.read_jsonl(RunFolder(tmp_path).rollouts("train", step)) for step in (1, 2, 3)]
    assert [{rollout["weight_version"] for rollout in batch} for batch in rollouts] == [{0}, {0}, {1}]
    gaps = [row["logprob_gap"] for row in metrics(tmp_path)[1:]]
    assert gaps[0] < 1e-4 < min(gaps[1:])


def test_two_hosts_finish_and_save_a_slow_step_on_a_signal_and_two_or_one_go_on(server, project, warm, tmp_path):
    workdir, events = tmp_path / "run", tmp_path / "events"
    flags = [f"--config={project / 'tiny.py'}", f"--workdir={workdir}", *on(server.url), "--config.steps=3"]
    flags += [f"--config.model.name={warm.start}", "--config.warm_start.demonstrations=0", "--config.loss.kl=0.01"]
    flags += ["--config.data.questions_per_step=2", "--config.checkpoint.every=50", "--processes=2"]
    flags += ["--config.mesh.fsdp=2", "--config.mesh.tensor=2"]
    events.touch()

    def launch(slow_update=0):
        """Returns each launcher's status and whether it printed the final table. A slow update gets a signal."""
        command = [sys.executable, "-m", "tests.watched_host", events, str(slow_update), "train", *flags]
        command += [f"--coordinator=127.0.0.1:{sglang.free_port()}"]
        options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, "cwd": sglang.LAUNCH.parent}
        hosts = [subprocess.Popen([*command, f"--process={n}"], stdout=subprocess.PIPE, **options) for n in (0, 1)]
        try:
            if slow_update:
                eventually(lambda: hosts[0].poll() or events.read_text().count("enters step") == 2 * slow_update, 900)
                assert not saved_steps(workdir / "checkpoints")
                for host in hosts:
                    host.terminate()
            return [(b"after (step 3)" in host.communicate(timeout=900)[0], host.returncode) for host in hosts]
        finally:
            for host in hosts:
                host.kill()

    assert launch(slow_update=2) == [(False, 128 + signal.SIGTERM)] * 2
    assert saved_steps(workdir / "checkpoints") == [2]
    before = RunFolder(workdir).metrics()
    assert launch() == [(True, 0), (False, 0)]
    assert RunFolder(workdir).metrics()[:3] == before
    assert [row["logprob_gap"] < 1e-4 for row in metrics(workdir)[1:]] == [True] * 3
    assert np.any(weights(workdir)["norm.weight"] != weights(workdir, 0)["norm.weight"])

    # Each step is sampled once, and meanwhile the other host is in no collective and enters none.
    samplings = list(re.finditer("0 enters sample\n(.*?)0 leaves sample", events.read_text(), re.DOTALL))
    assert [sampling[1] for sampling in samplings] == [""] * 3
    for sampling in samplings:
        earlier = sampling.string[: sampling.start()]
        assert earlier.count("1 enters broadcast") == earlier.count("1 leaves broadcast") > 0

    one_host = ["--config.steps=4", "--config.mesh.fsdp=1", "--config.mesh.tensor=1"]
    assert run(["train", f"--workdir={workdir}", *one_host]) == 0
    assert metrics(workdir)[4]["kl"] > 0


def test_a_server_killed_mid_step_and_restarted_gets_the_weights_again(server, project, tmp_path, capsys):
    requests, pushes = itertools.count(), []

    def kill_once(route, body, forward):
        if route == "/update_weights_from_disk":
            pushes.append(body["weight_version"][-1])
        elif route == "/generate" and pushes[-1] == "1" and next(requests) == 12:
            server.kill()
            server.start()
        return forward(body)

    with sglang.proxy(server.url, kill_once) as url:
        assert train(project, tmp_path, *on(url), "--config.steps=2", "--config.data.questions_per_step=2") == 0
    assert pushes == ["0", "1", "1", "2"]
    assert "has lost its weights" in capsys.readouterr().err
    assert metrics(tmp_path)[2]["logprob_gap"] < 1e-4
    assert len(tiny.read_jsonl(RunFolder(tmp_path).rollouts("train", 2))) == 16


def test_a_trainer_killed_during_a_push_resumes_and_its_weights_are_freed(server, project, tmp_path):
    pushed = []

    def kill_at_version_2(route, body, forward):
        if route == "/update_weights_from_disk" and body["weight_version"].endswith("/2"):
            pushed.append(Path(body["model_path"]))
            trainer.kill()
        return forward(body)

    flags = ["--config.steps=3", "--config.data.questions_per_step=1"]
    with sglang.proxy(server.url, kill_at_version_2) as url:
        command = [sys.executable, "-m", "boundary_jax", "train", f"--config={project / 'tiny.py'}:bapo"]
        trainer = subprocess.Popen([*command, f"--workdir={tmp_path}", *on(url), *flags])
        assert trainer.wait() == -signal.SIGKILL
    assert pushed[0].is_dir()
    assert train(project, tmp_path, *on(server.url), *flags) == 0
    assert [(row["step"], row["logprob_gap"] < 1e-4) for row in metrics(tmp_path)[1:]] == [(n, True) for n in (1, 2, 3)]
    assert not pushed[0].parent.exists()


def test_weights_are_written_in_bfloat16_with_lora_merged(qwen3, tmp_path):
    (spec, start), mesh = model_of(qwen3), make_mesh(1, 1, 1)
    spec = replace(spec, dtype="bfloat16", lora_rank=2, lora_scale=0.5)
    adapters = jax.tree.map(lambda adapter: adapter + 0.1, new_adapters(spec, 0, mesh))
    snapshots = Snapshots(spec, Tokenizer(qwen3), qwen3, tmp_path)
    snapshot = snapshots.load(start | adapters, 7)
    stem = "layers.self_attn.o_proj"
    merged = start[f"{stem}.weight"][0] + 0.5 * adapters[f"{stem}.lora_b"][0] @ adapters[f"{stem}.lora_a"][0]
    assert snapshot.weight_sample.dtype == "bfloat16"
    np.testing.assert_allclose(snapshot.weight_sample.astype(float), merged[:16], rtol=2**-8)
    table = tiny.torch_logprobs(tiny.torch_model(snapshot.folder), snapshot.probe)
    assert np.abs(table[range(len(snapshot.logprobs)), snapshot.probe[1:]] - snapshot.logprobs).mean() < 0.1


@pytest.mark.parametrize(("soft", "hard", "raised"), [(1024, 9999, 3072), (1024, 2000, 2000), (5000, 9999, None)])
def test_the_limit_of_open_files_rises_with_the_concurrency_and_never_falls(monkeypatch, soft, hard, raised):
    limits = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda *args: limits.append(args))
    SglangEngine([], None, frozenset(), 1024)
    assert limits == ([(resource.RLIMIT_NOFILE, (raised, hard))] if raised else [])


def test_a_server_takes_new_experts_and_gives_the_trainers_logprobs(server, tmp_path):
    folder = tiny.save_model(tmp_path / "model", "qwen3_moe", norm_topk_prob=True)
    own = sglang.RealServer(os.environ["BOUNDARY_JAX_TEST_SGLANG"], folder, tmp_path / "log")
    own.start()
    try:
        spec, start = model_of(folder)
        snapshots = Snapshots(spec, Tokenizer(folder), folder, tmp_path)
        before = snapshots.load(start, 0).logprobs
        snapshot = snapshots.load({name: w * (1.5 if "experts" in name else 1) for name, w in start.items()}, 1)
        assert np.abs(snapshot.logprobs - before).mean() > 0.01
        own.wait()
        Server(own.url, 256, 8, 1e-3, 5).ensure_weights(snapshot)  # It raises if the gap is above 1e-3.
    finally:
        own.kill()


def test_timeouts_grow_with_load():
    assert sglang_engine.timeout_seconds(500, 1) < sglang_engine.timeout_seconds(500, 256) / 4
