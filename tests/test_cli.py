import subprocess
import sys

import pytest
from absl import flags

from boundary_jax.cli import train
from boundary_jax.cli.arguments import parse_config
from boundary_jax.cli.main import run
from boundary_jax.config import load_config, make_method
from boundary_jax.errors import InputError
from boundary_jax.runs import experiment
from boundary_jax.runs.settings import resolve
from tests import tiny

RULED = """
import dataclasses
from boundary_jax.configs import grpo
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.rules import Count

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(Grpo):
    limit: Count | None = 3
    bias: float = 0.0

def get_config():
    return grpo.get_config("small", Mine)
"""


def config_from(*arguments):
    values = flags.FlagValues()
    train.define_flags(values)
    return parse_config(values, ["--workdir=unused", *arguments])


def test_overrides():
    config = config_from(
        "--config.steps", "7",
        "--config", "bapo:small",
        "--config.data.train=my files/a, b.jsonl",
        "--config.data.train=123",
        "--config.method.switch_step=3",
        "--config.batching.row_tokens=1024",
        "--noconfig.method.sample_modulator",
        "--config.loss.kl=1",
    )  # fmt: skip
    assert (config.steps, config.batching.row_tokens, config.loss.kl) == (7, 1024, 1.0)
    assert config.data.train == ("my files/a, b.jsonl", "123")
    assert (make_method(config).switch_step, make_method(config).sample_modulator) == (3, False)
    with pytest.raises(AttributeError):
        config.stepz = 1


@pytest.mark.parametrize("method", ["grpo", "bapo", "saas", "akbe"])
def test_packaged_configs(method):
    for variant in ("", ":qwen2.5-7b", ":small"):
        config = resolve(load_config(method + variant)).config
        assert type(make_method(config)).__name__.lower() == method
        assert (config.warm_start.demonstrations > 0) == (variant == ":small")
    assert config.loss.kl == config.loss.entropy == 0
    assert config.method.get("switch_step", 0) < config.steps


def test_a_users_field_may_have_rules_beside_it(tmp_path):
    (tmp_path / "mine.py").write_text(RULED)
    flags = [f"--config={tmp_path / 'mine.py'}", "--config.method.limit=None", "--config.method.bias=-1"]
    assert (make_method(config_from(*flags)).limit, make_method(config_from(*flags)).bias) == (None, -1)
    with pytest.raises(InputError, match=r"method\.limit must be above 0, got 0"):
        make_method(config_from(flags[0], "--config.method.limit=0"))


def test_optional_fields_and_lists_can_be_unset():
    config = config_from("--config=akbe", "--config.batching.questions_per_update=None", "--config.method.categories=")
    assert (config.batching.questions_per_update, config.method.categories) == (None, ())


def test_a_typo_in_a_config_file_names_its_line_and_the_nearest_field(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "from boundary_jax.config import load_config\ndef get_config():\n    load_config('bapo').stpes = 3\n"
    )
    assert run(["train", f"--config={tmp_path / 'mine.py'}", f"--workdir={tmp_path / 'run'}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "mine.py, line 3" in line
    assert 'Did you mean "steps"' in line


def test_a_config_file_with_a_variant(request):
    config = load_config(f"{request.config.rootpath}/configs/bapo.py:qwen2.5-7b")
    assert (config.model.name, config.loss.clip_low, config.retrieval.top_k) == ("Qwen/Qwen2.5-7B-Instruct", 0.1, 5)


@pytest.mark.parametrize(
    ("flag", "status", "cause"),
    [
        ("--config.data.train={tmp}/missing.jsonl", 1, "missing.jsonl: No such file"),
        ("--config.retrieval.corpus={tmp}/missing.gz", 1, "missing.gz: No such file"),
        ("--config.data.train={tmp}/no_golds.jsonl", 1, "no_golds.jsonl:1: no gold answers"),
        ("--config.data.eval={tmp}/long.jsonl", 1, "the prompt of question long_0 has"),
        ("--config.rollout.max_response_tokens=5000", 1, "more than the model's context of 1024"),
        ("--config.model.name={tmp}/no/such/model", 1, "is not a folder"),
        ("--config.model.name={tmp}", 1, "has no config.json"),
        ("--config.stpes=3", 1, "unknown config field stpes; the nearest is steps"),
        ("--config.method.idk_bonsu=3", 1, "the nearest is method.idk_bonus"),
        ("--config.method.path=nowhere:Thing", 1, "cannot import method.path"),
        ("--config.steps=many", 2, "steps"),
        ("--config.prompt.protocol=xml", 1, "prompt.protocol must be one of boxed, plain"),
        ("--config.prompt.protocol=plain", 1, "not written for the plain protocol"),
        ("--config.prompt.search=mine.txt", 1, "prompt 'mine.txt' is not a file"),
        ("--config.optimizer.learning_rate=-1", 1, "must be at least 0"),
        ("--config.method.patience=0", 1, "method.patience must be above 0"),
        ("--config.mesh.tensor=5", 1, "does not fit 4 device(s)"),
        ("--config=bapo:huge", 1, "unknown variant 'huge'"),
        ("--config=bapoo", 1, "config 'bapoo' is not a Python file"),
        ("--config=bapo:small", 1, "data.train is not set"),
        ("--workdri=x", 2, "workdri"),
        # Pitfall 15: training cannot be asked to truncate its sampling.
        ("--config.rollout.top_p=0.9", 1, "the nearest is eval.top_p"),
        ("--config.rollout.temperature=0", 1, "rollout.temperature must be above 0"),
    ],
)
def test_bad_input_stops_with_one_line_before_weights_load(project, tmp_path, capsys, monkeypatch, flag, status, cause):
    monkeypatch.setattr(experiment, "stored_architecture", lambda _: pytest.fail("the weights were opened"))
    tiny.write_jsonl(tmp_path / "no_golds.jsonl", [{"question": "a"}])
    tiny.write_jsonl(tmp_path / "long.jsonl", [{"question": "why " * 2000, "answer": "a"}])
    arguments = [f"--config={project / 'tiny.py'}", f"--workdir={tmp_path / 'run'}", flag.format(tmp=tmp_path)]
    assert run(["train", *arguments]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "run").exists()


def test_help_lists_flags_and_loads_no_jax():
    script = (
        "import sys; from boundary_jax.cli.main import run; run(['eval', '--help']); assert 'jax' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "--workdir" in printed
    assert "--output" in printed


def test_score_akbe_in_the_inputs_order(tmp_path):
    def row(answer, searches, **extra):
        response = (
            "<search>q</search> <result>d</result>" * searches + f"<think></think><answer>\\boxed{{{answer}}}</answer>"
        )
        return {"question_id": 1, "golden_answers": ["Ada"], "response": response, **extra}

    rows = [row("Ada", 2), row("Bob", 0, search_enabled=False), row("Ada", 1), row("Bob", 0, Note="kept")]
    paths = [f"--input={tiny.write_jsonl(tmp_path / 'in.jsonl', rows)}", f"--output={tmp_path / 'out.jsonl'}"]
    subprocess.run([sys.executable, "-m", "boundary_jax", "score", "--config=akbe", *paths], check=True)
    scored = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert [(r["reward"], r["target"]) for r in scored] == [(1, False), (0, False), (1, True), (0, False)]
    high = pytest.approx(3**-0.5, abs=1e-5)
    assert [r["advantage"] for r in scored] == [high, None, high, pytest.approx(-2 * 3**-0.5, abs=1e-5)]
    assert {r["label"] for r in scored} == {"tool_dependent"}
    assert (scored[3]["Note"], scored[3]["prediction"]) == ("kept", "Bob")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"question_id": None}, "in.jsonl:2: no question_id"),
        ({"response": None}, "in.jsonl:2: no response"),
        ({"golden_answers": ["Bob"]}, "in.jsonl:2: question q had other golden_answers"),
        ({"search_enabled": "no"}, "in.jsonl:2: search_enabled must be true or false"),
    ],
)
def test_score_names_a_bad_row_and_writes_nothing(tmp_path, capsys, change, cause):
    row = {"question_id": "q", "golden_answers": ["Ada"], "response": ""}
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [row, row | change])
    assert run(["score", "--config=bapo", f"--input={source}", f"--output={tmp_path / 'out.jsonl'}"]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()
