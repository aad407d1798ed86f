"""Every config field has an effect. tests/test_properties.py shows that of the methods' own."""

import dataclasses
import itertools
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import pytest

from boundary_jax.cli.main import run
from boundary_jax.config import leaves, load_config, with_overrides
from boundary_jax.configs import base
from boundary_jax.data.questions import read_questions
from boundary_jax.engines.engine import GREEDY
from boundary_jax.errors import InputError, ServiceError
from boundary_jax.evaluation.results import read_result
from boundary_jax.retrieval.index_folder import build_index
from boundary_jax.rewards.rft import Rft
from boundary_jax.rollout.episode import Task
from boundary_jax.runs import assembly
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.logger import Logger
from boundary_jax.runs.policy import load_agent
from boundary_jax.runs.settings import resolve
from boundary_jax.runs.train import train
from boundary_jax.training.packing import empty_rows
from boundary_jax.training.settings import LossSettings
from boundary_jax.trajectory import Passage, Question
from tests import quick, sglang, test_snapshots, test_update, tiny
from tests.test_training import metrics, rollouts

SHORT = {"steps": 2, "data.questions_per_step": 3, "validation.held_out": 2, "warm_start.demonstrations": 0}
# Each changes the metrics, the rollouts or the checkpoints of a run.
CHANGES = {
    "seed": 1, "steps": 1, "token_budget": 10,
    "model.dtype": "bfloat16", "model.lora_rank": 2,
    "data.questions_per_step": 2,
    "prompt.search": "Look: {question}", "prompt.no_search": "Recall: {question}", "prompt.thinking": False,
    "retrieval.top_k": 2,
    "rollout.temperature": 1.5, "rollout.max_searches": 0, "rollout.max_turn_tokens": 4,
    "rollout.cache_dtype": "float32", "rollout.max_response_tokens": 24,
    "dapo.rounds": 2, "dapo.overlong_share": 1.0,
    "optimizer.learning_rate": 1e-3, "optimizer.warmup_steps": 4, "optimizer.weight_decay": 10.0,
    "optimizer.max_grad_norm": 1e-9,
    "batching.questions_per_update": 1, "batching.row_tokens": 320, "batching.rows_per_device": 7,
    "batching.head_chunk": 80,
    "validation.every": 1, "validation.held_out": 3,
    "checkpoint.every": 2, "checkpoint.keep": 1, "checkpoint.keep_rollouts": 1,
}  # fmt: skip
# These show only beside another change.
PAIRS = {
    "prompt.protocol": ("boxed", {"prompt.search": "Look: {question}", "prompt.no_search": "Recall: {question}"}),
    "retrieval.max_tokens": (40, {"retrieval.top_k": 8}),
    "loss.flat_share": (0.1, {"loss.kl": 0.1}),
    "model.lora_scale": (4.0, {"model.lora_rank": 2}),
    "optimizer.beta1": (0.0, {"batching.questions_per_update": 1}),
    "optimizer.beta2": (0.1, {"batching.questions_per_update": 1}),
    "warm_start.demonstrations": (30, {"warm_start.demonstrations": 20}),
    "warm_start.batch_tokens": (192, {"warm_start.demonstrations": 20}),
    "warm_start.learning_rate": (1e-4, {"warm_start.demonstrations": 20}),
    "warm_start.seed": (1, {"warm_start.demonstrations": 20}),
}
# Each turns sampling at a temperature of 2 into something else.
DECODING = {"eval.temperature": 1.0, "eval.top_p": 0.1, "eval.top_k": 1, "eval.repetition_penalty": 3.0}
# Each stops a run, with these words.
REFUSED = {
    "rollout.max_prompt_tokens": (4, "max_prompt_tokens"),
    "retrieval.encoder": ("intfloat/e5-small-v2", "encoder"),
    "rollout.engine": ("sglang", "rollout.urls is not set"),
    "rollout.overlap": (True, "needs rollout.engine=sglang"),
    "mesh.data": (5, "does not fit"),
    "mesh.fsdp": (5, "does not fit"),
    "mesh.tensor": (5, "does not fit"),
}
FILES = {"data.train": slice(6), "data.eval": slice(0), "data.test": slice(2, None)}  # Of the project's.
SEARCHED = ("retrieval.corpus", "retrieval.index", "retrieval.tool", "retrieval.url")
# Each has a test of its own: below, or for the last line in test_tools.py and test_openai_engine.py.
APART = (
    "model.name", "frozen.model", "model.remat", "model.fused_attention", "world.seed", "wandb.project",
    "rollout.concurrency", "rollout.urls", "rollout.weights_folder", "rollout.server_wait", "rollout.max_logprob_gap",
    "prompt.result", "prompt.passage", "prompt.hint", "prompt.abstentions", "rollout.prefill",
)  # fmt: skip


def test_no_field_is_left_out():
    compared = test_update.test_pitfall_13_loss_and_gradient_equal_the_reference_however_they_are_split
    losses = [dataclasses.asdict(loss) for loss, _ in compared.pytestmark[0].args[1]]
    varied = [
        name for name, usual in dataclasses.asdict(LossSettings()).items() if any(x[name] != usual for x in losses)
    ]
    listed = [*CHANGES, *PAIRS, *DECODING, *REFUSED, *FILES, *SEARCHED, *APART]
    listed += [f"loss.{name}" for name in varied]
    assert sorted(listed) == sorted(path for path, _ in leaves(base.defaults()))


@pytest.fixture(scope="module")
def config(project, trained):
    return with_overrides(load_config(f"{project / 'tiny.py'}:saas"), {"model.name": trained / "start", **SHORT})


@pytest.fixture(scope="module")
def outcome(config, tmp_path_factory):
    folder, numbers, known = tmp_path_factory.mktemp("fields"), itertools.count(), {}

    def of(changes):
        if repr(changes) not in known:
            workdir = train(with_overrides(config, changes), folder / str(next(numbers))).path
            saved = sorted(path.name for path in workdir.glob("checkpoints/*"))
            known[repr(changes)] = metrics(workdir), rollouts(workdir), saved
        return known[repr(changes)]

    assert of({}) == of({"seed": 0})
    return of


@pytest.mark.slow
@pytest.mark.parametrize("field", [*CHANGES, *PAIRS])
def test_a_field_changes_the_run(outcome, field):
    value, beside = PAIRS.get(field) or (CHANGES[field], {})
    assert outcome(beside | {field: value}) != outcome(beside)


@pytest.mark.slow
@pytest.mark.parametrize("field", DECODING)
def test_a_field_changes_the_evaluation(project, trained, tmp_path, field):
    def answers(name, *flags):
        files = [f"--workdir={trained}", f"--input={project / 'questions.jsonl'}", f"--output={tmp_path / name}.json"]
        assert run(["eval", *files, "--config.eval.temperature=2", *flags]) == 0
        return [row["response"] for row in read_result(tmp_path / f"{name}.json").rows]

    assert answers("usual") == answers("again") != answers("changed", f"--config.{field}={DECODING[field]}")


@pytest.mark.slow
@pytest.mark.parametrize("field", REFUSED)
def test_a_field_stops_the_run(outcome, field):
    value, cause = REFUSED[field]
    with pytest.raises(InputError, match=cause):
        outcome({field: value})


@pytest.mark.slow
@pytest.mark.parametrize("field", FILES)
def test_a_file_of_questions_changes_the_run(outcome, project, tmp_path, field):
    rows = [*tiny.read_jsonl(project / "questions.jsonl")[FILES[field]], {"question": "why", "golden_answers": ["so"]}]
    many = {"validation.held_out": 300}
    assert outcome(many | {field: tiny.write_jsonl(tmp_path / "other.jsonl", rows)}) != outcome(many)


def test_the_worlds_seed_chooses_its_questions():
    configs = [with_overrides(load_config("grpo:world"), {"world.seed": n, "model.name": "none"}) for n in (1, 2)]
    for config in configs:
        assembly.make_world(resolve(config))
    first, second = (Path(resolve(config).data.train[0]).read_text() for config in configs)
    assert first != second


def test_remat_lowers_the_memory_of_the_update(config):
    def scratch(remat):
        settings = resolve(with_overrides(config, {"model.remat": remat}))
        trainer, rows = assembly.make_trainer(settings, Path(config.model.name)), empty_rows(1, 192)
        weights, blank = trainer.weights, rows.terms.advantage
        program = trainer._accumulate.lower(weights, weights, {}, rows, blank, True, blank)
        return program.compile().memory_analysis().temp_size_in_bytes

    assert scratch(True) < scratch(False)


def quick_config(changes):
    saved = RunFolder(quick.SOURCE / "run").config()
    files = {"model.name": quick.SOURCE / "run/start", "retrieval.corpus": quick.SOURCE / "corpus.jsonl"}
    files |= {"data.train": quick.SOURCE / "questions.jsonl", "data.test": ()}
    return with_overrides(saved, files | {"steps": 0, "warm_start.demonstrations": 0} | changes)


def ask(agent):
    return agent.run([Task(q, "search", (0,)) for q in read_questions(quick.SOURCE / "questions.jsonl")], GREEDY)


@pytest.mark.parametrize("concurrency", [3, 8])
def test_concurrency_bounds_the_rollouts_in_flight(monkeypatch, concurrency):
    agent, _ = load_agent(resolve(quick_config({"rollout.concurrency": concurrency})), None)
    submit, collect, flying, counts = agent.engine.submit, agent.engine.collect, set(), []

    def submitting(requests):
        flying.update(request.rollout for request in requests)
        counts.append(len(flying))
        submit(requests)

    def collecting():
        replies = collect()
        flying.difference_update(reply.rollout for reply in replies)
        return replies

    monkeypatch.setattr(agent.engine, "submit", submitting)
    monkeypatch.setattr(agent.engine, "collect", collecting)
    ask(agent)
    assert max(counts) == concurrency


class Marked:
    def search(self, queries, top_k):
        return [[Passage("mark", "what colour")] for _ in queries]


@pytest.mark.parametrize("field", SEARCHED)
def test_a_field_chooses_what_is_searched(tmp_path, field):
    passages = [{"title": "mark", "text": f"what colour is the {thing}"} for thing, _ in tiny.FACTS]
    build_index(corpus := str(tiny.write_jsonl(tmp_path / "corpus.jsonl", passages)), tmp_path / "index")
    with sglang.proxy("unused", lambda _, body, __: (200, {"result": [passages] * len(body["queries"])})) as url:
        value = dict(zip(SEARCHED, (corpus, tmp_path / "index", f"{__name__}:Marked", url), strict=True))[field]
        rollouts = ask(load_agent(resolve(quick_config({"retrieval.corpus": None, field: value})), None)[0])
    assert {p.title for rollout in rollouts for search in rollout.searches for p in search.passages} == {"mark"}


@pytest.mark.slow
@pytest.mark.parametrize("field", ["model.name", "frozen.model"])
def test_a_field_chooses_the_weights_that_sample(tmp_path, field):
    def responses(model):
        config = quick_config({"steps": 1, "frozen.model": "start", field: quick.SOURCE / model}).unlock()
        if field == "frozen.model":
            config.method = base.method_section(Rft)
        saved = train(config, tmp_path / model).rollouts("train", 1)
        return [row["query_confidence"] for row in tiny.read_jsonl(saved)]

    assert responses("run/start") != responses("export")


def test_the_fields_of_a_rollout_server(tmp_path):
    def answer(url, **fields):
        changes = {"engine": "sglang", "urls": url, "weights_folder": tmp_path, "server_wait": 0.0} | fields
        agent, _ = load_agent(
            resolve(quick_config({f"rollout.{name}": value for name, value in changes.items()})), None
        )
        assert list(tmp_path.glob("*/0/model.safetensors"))
        agent.run([Task(Question("q", "why", ()), "search", (0,))], GREEDY)

    with test_snapshots.stand_in(lambda: [-1000]) as (url, _):
        with pytest.raises(ServiceError, match=r"above rollout\.max_logprob_gap"):
            answer(url)
        # Past that check, the stand-in cannot sample.
        start = time.monotonic()
        with pytest.raises(ServiceError, match=f"{url} stayed unavailable"):
            answer(url, max_logprob_gap=2000.0, server_wait=1.0)
        assert time.monotonic() - start > 1


def test_wandb_gets_its_project_and_no_key(quick_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    config = quick_config({"wandb.project": "mine", "retrieval.url": "http://127.0.0.1/retrieve?key=secret"})
    Logger(RunFolder(shutil.copytree(quick_run, tmp_path / "run")), resolve(config), 2).close()
    assert wandb.init.call_args.kwargs["project"] == "mine"
    assert "secret" not in str(wandb.init.call_args)


@pytest.mark.parametrize("fused", [True, False])
def test_a_gpu_whose_cudnn_fails_trains_with_plain_attention(qwen3, monkeypatch, fused):
    config, warnings = load_config("grpo:small"), []
    config.model.update(dtype="bfloat16", fused_attention=fused)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("boundary_jax.model.fused_attention.log.warning", lambda *message: warnings.append(message))
    trainer = assembly.make_trainer(resolve(with_overrides(config, {"mesh.fsdp": 1})), qwen3)
    assert (trainer._spec.attention, len(warnings)) == ("plain", fused)
