"""Nothing is reused once something that shaped it has changed."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import boundary_jax
from boundary_jax.analysis.report import write_report
from boundary_jax.cli.main import run
from boundary_jax.config import load_config, with_overrides
from boundary_jax.errors import InputError
from boundary_jax.runs import sweep
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.settings import resolve
from boundary_jax.trajectory import Passage
from tests import quick, sglang, tiny

METHOD = """
import dataclasses
from boundary_jax.configs import grpo
from boundary_jax.rewards.grpo import Grpo

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(Grpo):
    def correctness(self, outcome, golds):
        from my_scale import SCALE
        return SCALE * 0.5

def get_config(variant="small"):
    return grpo.get_config(variant, Mine)
"""
TOOL = """
import json, pathlib
from boundary_jax.trajectory import Passage

class Tool:
    def search(self, queries, top_k):
        texts = json.loads(pathlib.Path("texts.json").read_text())
        return [[Passage("it", texts.get(query, "It is red."))] for query in queries]
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working directory of a user with a method, a module that it imports, and a tool."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in {"mine.py": METHOD, "my_scale.py": "SCALE = 1", "tool.py": TOOL, "texts.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    yield tmp_path
    sys.modules.pop("my_scale", None)


def test_a_resume_refuses_other_code_questions_or_results_and_the_run_keeps_its_code(home, capsys):
    assert quick.train("run", config="mine.py", searched="--config.retrieval.tool=tool.py:Tool") == 0
    before = quick.contents(home / "run")
    for name, old, new, cause in [
        ("mine.py", "0.5", "100", "mine.py (method.path)"),
        ("my_scale.py", "1", "200", "my_scale.py (method.path)"),
        ("tool.py", "texts.get", "{}.get", "tool.py (retrieval.tool)"),
        ("texts.json", "{}", json.dumps({f"what colour is the {t}": "No." for t, _ in tiny.FACTS}), "retrieval"),
    ]:
        edit(home / name, old, new)
        assert run(["train", "--workdir=run", "--config.steps=2"]) == 1
        assert f"the content of {cause} differs" in capsys.readouterr().err
        edit(home / name, new, old)
    assert run(["train", "--workdir=run", f"{quick.QUESTIONS}#answer=other"]) == 1
    assert "the content of data.train differs" in capsys.readouterr().err
    assert quick.contents(home / "run") == before

    edit(
        home / "mine.py",
        "    return grpo",
        "    print('The config may be edited.')  # So may comments.\n    return grpo",
    )
    (home / "tool.py").unlink()
    assert run(["train", "--workdir=run", "--config.steps=2"]) == 0
    assert (home / "run/kept_code/method.path/my_scale.py").read_text() == "SCALE = 1"


def test_a_class_of_a_script_or_notebook_is_known_by_its_definition_alone(home):
    program = """
from boundary_jax.runs.user_code import source_digests
def cell(source):
    exec(source, globals())
    return source_digests("__main__:Mine")
MINE = "class Mine:\\n  def reward(self): return scale(SIZES['a'])"
first = cell("SIZES = {'a': 1}\\ndef scale(x): return 2 * x\\n" + MINE)
assert first == cell("steps = 200\\n" + MINE)
assert first != cell("SIZES['a'] = 3") != cell("def scale(x): return 3 * x") != cell(MINE + " + 1")
MINE = open('mine.py').read().replace('from my_scale import SCALE', 'SCALE = my_scale.SCALE')
first = cell("import my_scale" + MINE)
assert first == cell(MINE)
open("my_scale.py", "w").write("SCALE = 2")
assert first != cell(MINE)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_resume_refuses_another_index_behind_the_url(tmp_path, capsys):
    def reply(route, body, forward):
        return 200, {"result": [[{"contents": f"cat\nThe cat is {colour}."}] for _ in body["queries"]]}

    with sglang.proxy("unused", reply) as url, sglang.proxy("unused", reply) as moved:
        colour = "red"
        assert quick.train(tmp_path, "--config.steps=0", searched=f"--config.retrieval.url={url}") == 0
        assert run(["train", f"--workdir={tmp_path}", f"--config.retrieval.url={moved}"]) == 0
        colour = "blue"
        assert run(["train", f"--workdir={tmp_path}"]) == 1
    assert "the content of retrieval differs" in capsys.readouterr().err


def test_an_evaluation_is_sampled_again_when_its_tool_or_what_that_finds_changes(quick_run, home, capsys):
    def found():
        assert quick.evaluate(home / "out.json", f"--workdir={quick_run}", "--config.retrieval.tool=tool.py:Tool")
        searches = [search for row in tiny.read_jsonl(home / "out.rollouts.jsonl") for search in row["searches"]]
        return {search["query"]: search["passages"][0]["text"] for search in searches}

    first = found()
    assert found() == first
    assert "Using the rollouts" in capsys.readouterr().err
    edit(home / "tool.py", "It is red.", "It is blue.")
    second = found()
    assert set(second.values()) == {"It is blue."}
    assert "tool.py (retrieval.tool) differs" in capsys.readouterr().err
    query = next(iter(second))
    (home / "texts.json").write_text(json.dumps({query: "It is blue. Or green."}))
    assert found()[query] == "It is blue. Or green."


def test_rollouts_that_are_cut_swapped_or_edited_are_never_scored(quick_run, tmp_path, capsys):
    output, saved = tmp_path / "out.json", tmp_path / "out.rollouts.jsonl"
    good, whole = quick.evaluate(output, f"--workdir={quick_run}"), saved.read_text()
    assert quick.evaluate(tmp_path / "other.json", f"--workdir={quick_run}", "--step=0")
    lines, others = whole.splitlines(True), (tmp_path / "other.rollouts.jsonl").read_text().splitlines(True)
    edited = whole.replace('"valid": true', '"valid": false')
    for spoiled in ("".join(lines[:5]), whole[:-30], "".join(others), "".join(lines[:5] + others[5:]), edited):
        saved.write_text(spoiled)
        assert run(["table", str(output)]) == 1
        assert "out.rollouts.jsonl" in capsys.readouterr().err
        assert (quick.evaluate(output, f"--workdir={quick_run}"), saved.read_text()) == (good, whole)


def test_an_evaluation_covers_the_critic_and_its_costs_and_no_export_can_be_trained(tmp_path, capsys):
    workdir, exported, output = tmp_path / "run", tmp_path / "exported", tmp_path / "out.json"
    assert quick.train(workdir, config="counterfactual:small") == 0
    assert run(["export", f"--workdir={workdir}", f"--output={exported}"]) == 0
    like_run = [quick.CORPUS, "--config.model.dtype=float32", "--config.rollout.concurrency=8"]

    def expected(*flags):
        assert quick.evaluate(output, *flags, source=quick.SOURCE / "test.jsonl")
        return [row["decisions"][0]["expected"] for row in tiny.read_jsonl(tmp_path / "out.rollouts.jsonl")]

    for flags, state in (
        ([f"--workdir={workdir}"], workdir / "checkpoints/1/method/metadata"),
        ([f"--config={exported}", *like_run], exported / "agent.json"),
    ):
        assert expected(*flags, "--config.method.wrong_cost=0") != (usual := expected(*flags))
        saved = json.loads(state.read_text())
        for path in saved["decisions"]["paths"]:
            path[:] = [[features, True, chance] for features, _, chance in path]
        state.write_text(json.dumps(saved))
        assert expected(*flags) != usual
        assert "the method's state differs" in capsys.readouterr().err

    for folder in (exported, quick.SOURCE / "export"):
        assert run(["train", f"--config={folder}", f"--workdir={tmp_path / 'new'}", quick.QUESTIONS, quick.CORPUS]) == 1
        assert f"--config.model.name={folder}" in capsys.readouterr().err
        with pytest.raises(InputError, match="is an export"):
            boundary_jax.train(load_config(str(folder)), tmp_path / "new", {"steps": 1})
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("lost", [".", "*"])
def test_a_run_whose_checkpoints_are_gone_is_not_taken_for_step_0(quick_run, tmp_path, capsys, lost):
    workdir = shutil.copytree(quick_run, tmp_path / "run")
    for folder in list(workdir.glob(f"checkpoints/{lost}".rstrip("."))):
        shutil.rmtree(folder)
    before = quick.contents(workdir)
    assert quick.evaluate(tmp_path / "out.json", f"--workdir={workdir}") is None
    assert "--step=0" in capsys.readouterr().err
    assert run(["export", f"--workdir={workdir}", f"--output={tmp_path / 'exported'}"]) == 1
    assert run(["train", f"--workdir={workdir}"]) == 1
    assert quick.contents(workdir) == before


def test_the_logs_that_follow_a_lost_checkpoint_are_kept(quick_run, tmp_path):
    workdir = shutil.copytree(quick_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/2")
    with pytest.raises(InputError, match="--step=1"):
        boundary_jax.load(workdir)
    assert run(["train", f"--workdir={workdir}", "--config.steps=1"]) == 0
    assert tiny.read_jsonl(workdir / "rewound/1/metrics.jsonl") == RunFolder(quick_run).metrics()[2:]
    assert (workdir / "rewound/1/train-000002.jsonl").exists()


def test_a_sweep_reuses_a_run_only_while_nothing_has_changed(home, monkeypatch):
    monkeypatch.setattr(sweep, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(sweep, "_pretrain", lambda _: None)
    world = shutil.copytree(quick.SOURCE, home / "world", ignore=shutil.ignore_patterns("run", "export"))
    for module in ("world.folder", "runs.settings"):
        monkeypatch.setattr(f"boundary_jax.{module}.world_folder", lambda *_: world)
    corpus, model = shutil.copy(quick.SOURCE / "corpus.jsonl", home), home / "model"
    shutil.copytree(quick.SOURCE / "run/start", model)
    saved = RunFolder(quick.SOURCE / "run").config().to_dict()
    config = load_config("mine.py").unlock()
    config.update({section: saved[section] for section in ("rollout", "mesh", "model")})
    changes = {"steps": 0, "warm_start.demonstrations": 0, "model.name": model, "retrieval.corpus": corpus}
    changes |= {"data.train": quick.SOURCE / "questions.jsonl", "data.eval": home / "validation.jsonl"}
    changes["world.seed"] = 0
    tiny.write_jsonl(home / "validation.jsonl", [{"question": "what colour", "answer": "red"}])

    def tested():
        configs = {"mine": with_overrides(config, changes)}
        (folder,) = sweep.sweep(configs, [1], home / "sweep", 1, write_report).values()
        assert "<h2>Test</h2>" in folder.report.read_text()
        folder.report.unlink()  # The next sweep must write it again, whether or not it tests again.
        return folder.rollouts("test", 0)

    rollouts = tested()
    written, whole = rollouts.stat().st_mtime_ns, rollouts.read_text()
    assert tested().stat().st_mtime_ns == written
    rollouts.write_text(whole.splitlines(True)[0])
    assert tested().read_text() == whole
    for name, old, new, cause in [
        ("corpus.jsonl", "is red", "is grey", "retrieval"),
        ("mine.py", "SCALE * 0.5", "SCALE * -0.5", "mine.py"),
        ("model/config.json", '"silu"', '"silu" ', "model.name"),
    ]:
        edit(home / name, old, new)
        with pytest.raises(InputError, match=f"the content of {cause}"):
            tested()
        edit(home / name, new, old)


def test_score_gives_a_method_what_training_gave_it(home):
    edit(
        home / "mine.py",
        "\ndef get_config",
        """
    def signal(self, groups, state, rng):
        from zlib import crc32
        from boundary_jax.rewards.method import Signal
        def mark(question, t):
            return crc32(repr((question, t.searches, len(t.response), t.ending, t.query_confidence)).encode())
        return [Signal([mark(g.question, t) / 2**32 for t in g.trajectories]) for g in groups]

def get_config""",
    )
    edit(home / "tool.py", '[Passage("it", ', '[Passage("a: b", "c\\n[2] d"), Passage("", "e: " + ')
    flags = [
        "--config.retrieval.top_k=2",
        "--config.dapo.overlong_share=1.0",
        "--config.rollout.max_response_tokens=128",
    ]
    assert quick.train("run", *flags, config="mine.py", searched="--config.retrieval.tool=tool.py:Tool") == 0
    saved = home / "run/rollouts/train-000001.jsonl"
    assert run(["score", "--config=mine.py", *flags, f"--input={saved}", "--output=scored.jsonl"]) == 0
    assert any(row["tool_calls"] for row in tiny.read_jsonl(saved))
    for old, new in zip(tiny.read_jsonl(saved), tiny.read_jsonl(home / "scored.jsonl"), strict=True):
        assert old | {"measured": new["measured"]} == new


def test_score_reads_the_searches_of_another_frameworks_text(home):
    signal = """
    def signal(self, groups, state, rng):
        from boundary_jax.rewards.method import Signal
        found = [(s.query, [(p.title, p.text) for p in s.passages]) for s in groups[0].trajectories[0].searches]
        return [Signal([0.0], reason=str(found))]
"""
    edit(home / "mine.py", "\ndef get_config", f"{signal}\ndef get_config")
    response = "<search> a </search><result>\n[1] T: one\n[2] two\n</result><search>b</search><result>three</result>"
    tiny.write_jsonl(home / "in.jsonl", [{"question_id": 1, "golden_answers": ["x"], "response": response}])
    assert run(["score", "--config=mine.py", "--input=in.jsonl", "--output=out.jsonl"]) == 0
    expected = [("a", [("T", "one"), ("", "two")]), ("b", [("", "three")])]
    assert tiny.read_jsonl(home / "out.jsonl")[0]["reason"] == str(expected)


QUESTIONS = [f"what colour is the {thing}" for thing, _ in tiny.FACTS[:16]]


def test_a_loaded_agent_sees_new_search_results(quick_run):
    class Changing:
        text = "It is red."

        def search(self, queries, top_k):
            return [[Passage("it", self.text)] for _ in queries]

    agent = boundary_jax.load(quick_run, retriever=(tool := Changing()))
    question = next(answer.question for answer in agent.ask_all(QUESTIONS) if answer.searches)
    tool.text = "It is blue."
    assert agent.ask(question).passages[0].text == "It is blue."


def test_threads_that_share_an_agent_get_their_own_answers(quick_run):
    agent = boundary_jax.load(quick_run)
    expected = [agent.ask(question).trajectory.text for question in QUESTIONS]
    with ThreadPoolExecutor(4) as pool:
        assert [answer.trajectory.text for answer in pool.map(agent.ask, QUESTIONS)] == expected


def test_every_way_to_train_checks_the_prompt_against_the_protocol(tmp_path):
    config = with_overrides(load_config("grpo:world"), {"prompt.protocol": "plain", "model.name": "absent/"})
    resolved = with_overrides(resolve(load_config("grpo:world")).config, {"prompt.protocol": "plain"})
    for given in (config, resolved):
        with pytest.raises(InputError, match="not written for the plain protocol"):
            boundary_jax.train(given, tmp_path / "run")
    with pytest.raises(InputError, match="not written for the plain protocol"):
        sweep.sweep({"grpo": config}, [1], tmp_path, 1)


@pytest.mark.parametrize(("variant", "group_size"), [("world", 8), ("small", 5)])
def test_a_variant_leaves_a_users_own_fields_alone(home, variant, group_size):
    fields = ["budget: int = 500", "switch_step: int | None = None", "probe_size: str = 'a'", "group_size: int = 5"]
    edit(home / "mine.py", "(Grpo):\n", "(Grpo):\n" + "".join(f"    {field}\n" for field in fields))
    method = load_config(f"mine.py:{variant}").method
    assert (method.budget, method.switch_step, method.probe_size, method.group_size) == (500, None, "a", group_size)
    with pytest.raises(TypeError):
        method.switch_step = "soon"

    (home / "heir.py").write_text(
        "from boundary_jax.configs import saas\nfrom boundary_jax.rewards.saas import Saas\nclass Heir(Saas): ...\n"
        "def get_config(variant): return saas.get_config(variant, Heir)"
    )
    assert load_config(f"heir.py:{variant}").method.switch_step == load_config(f"saas:{variant}").method.switch_step
