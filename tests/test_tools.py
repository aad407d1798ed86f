"""Step rewards, a judge's reward, more tools, function calling, and the wire format's settings."""

import json
import statistics
from dataclasses import replace

import pytest

import boundary_jax
from boundary_jax.cli.main import run
from boundary_jax.config import load_config, with_overrides
from boundary_jax.errors import InputError, ServiceError
from boundary_jax.evaluation.records import rollout_records, score_file
from boundary_jax.prompts import resolve_template
from boundary_jax.protocol import PROTOCOLS, write_function_call
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.rewards.method import Signal, score_groups
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.settings import resolve
from boundary_jax.tools import Tool
from boundary_jax.trajectory import Author, Group, Outcome, Passage, Score, Span, Trajectory
from tests import chat, quick, tiny
from tests.test_episode import ANSWER, QUESTION, SEARCH, play, scored_tokens, scripted

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ADD = Tool("add", "Adds.", NUMBERS, lambda a, b: a + b)
ECHO = Tool("echo", "Repeats.", {"type": "object", "properties": {"text": {"type": "string"}}}, lambda text: text)


def with_tools(folder, protocol, *tools):
    env = tiny.environment(folder, max_searches=4)
    names = ("search", *(tool.name for tool in tools))
    return replace(env, protocol=replace(PROTOCOLS[protocol], tools=names), tools={tool.name: tool for tool in tools})


def test_a_step_reward_counts_for_its_turn_and_those_before_it():
    def rollout(name, correctness, turns):
        first, second = (Span(Author.POLICY, f"{name}{n}") for n in (1, 2))
        spans = first, Span(Author.SEARCH, ""), second
        return Trajectory(Outcome("", True, False, 1), spans, score=Score(correctness, turns))

    group = Group(0, QUESTION, "search", (rollout("a", 1, (0.5, 0.25)), rollout("b", 0, (-0.25,))))
    signal = Signal([1, 0]).with_step_rewards(group)
    assert (signal.rewards, signal.parts) == ([1.75, -0.25], {"step_rewards": [0.75, -0.25]})
    to_go = {"a1": 1.75, "a2": 1.25, "b1": -0.25, "b2": 0}
    expected = {name: (value - 0.75) / statistics.stdev([1.75, -0.25]) for name, value in to_go.items()}
    assert {span.text: value for span, value in signal.span_advantages.items()} == pytest.approx(expected, abs=1e-5)


def test_more_step_rewards_than_turns_are_refused(qwen3):
    class Generous(Grpo):
        def scorer(self):
            return lambda pairs: [Score(1, (1, 1)) for _ in pairs]

    with pytest.raises(InputError, match="more step rewards than it has turns"):
        score_groups(Generous(), [Group(0, QUESTION, "search", (play(scripted(tiny.environment(qwen3), [ANSWER])),))])


@pytest.mark.parametrize("protocol", ["boxed", "plain"])
def test_a_tool_is_called_by_its_tags_and_told_of_its_mistakes(qwen3, protocol):
    env = with_tools(qwen3, protocol, ADD, ECHO)
    calls = ['<add>{"a": 2, "b": 3}</add>', '<add>{"a": 2, "c": 3}</add>', "<echo> <|im_end|> </echo>"]
    turns = [
        *(f"<think>a</think>{call}" for call in calls),
        SEARCH,
        f"<think>b</think>{env.protocol.write_answer('red')}",
    ]
    rollout = play(scripted(env, turns))
    results = [span for span in rollout.spans if span.author is Author.TOOL]
    added, refused, echoed = (span.text.strip().splitlines()[1] for span in results)
    assert (added, refused[:6], echoed) == ("5", "Error:", "<|im_end|>")
    assert env.tokenizer.end_of_turn not in results[2].tokens
    assert (rollout.outcome.valid, rollout.outcome.searches, len(rollout.turns)) == (True, 1, 5)
    assert scored_tokens(rollout) == sum(map(env.tokenizer.encode, turns), ())
    assert env.protocol.parse(env.protocol.split(rollout.text)) == rollout.outcome


def test_a_malformed_function_call_gets_an_error_and_spoils_the_format(qwen3):
    env = with_tools(qwen3, "tools", ADD)
    good = [write_function_call("add", {"a": 1, "b": 1}), env.protocol.write_search('big "cat"')]
    rollout = play(scripted(env, [*good, ANSWER]))
    assert (rollout.outcome.valid, [search.query for search in rollout.searches]) == (True, ['big "cat"'])
    assert "search add" in env.tokenizer.decode(rollout.prompt)
    assert "search add" not in env.tokenizer.decode(env.prompt(QUESTION, "no_search"))
    for bad in ("<tool_call>{</tool_call>", write_function_call("subtract", {})):
        rollout = play(scripted(env, [bad, ANSWER]))
        assert (rollout.outcome.valid, rollout.outcome.answer) == (False, "red")
        assert "Error" in rollout.spans[1].text


def test_a_tool_that_keeps_failing_stops_the_batch(qwen3, no_waits):
    env = with_tools(qwen3, "boxed", replace(ADD, function=lambda a, b: a / b))
    with pytest.raises(ServiceError, match=r"the tool add stayed .* ZeroDivisionError.*test_tools\.py"):
        play(scripted(env, ['<add>{"a": 1, "b": 0}</add>', ANSWER]))


def test_bad_tools_and_templates_are_refused(smollm):
    for name, parameters in (
        ("search", NUMBERS),
        ("a b", NUMBERS),
        ("f", {"type": "thing"}),
        ("f", {"type": "string"}),
    ):
        with pytest.raises(InputError):
            Tool(name, "", parameters, print)
    with pytest.raises(InputError, match="needs a chat template that writes calls"):
        with_tools(smollm, "tools").check([])


def test_search_r1_has_its_wire_format_and_score_reads_it_back(qwen3, tmp_path):
    protocol = resolve(load_config("search_r1")).protocol
    passages = [Passage('Big "cats"', "They {text} purr.\nLoudly."), Passage("Dog", "It barks.")]
    wire = '\n\n<information>Doc 1(Title: "Big ""cats""") They {text} purr.\nLoudly.\n'
    wire += "Doc 2(Title: Dog) It barks.</information>\n\n"
    assert "".join(protocol.result_parts(passages)) == wire

    agent = scripted(replace(tiny.environment(qwen3), protocol=protocol), [SEARCH, "<answer>red</answer>"])
    agent.retriever.passages = passages
    (own,) = rollout_records([Group(0, QUESTION, "search", (play(agent),))], [Signal([1])])
    foreign = {key: own[key] for key in ("question_id", "golden_answers", "response")}
    for row in score_file(tiny.write_jsonl(tmp_path / "rows.jsonl", [own, foreign]), Grpo(), protocol, 1, 0):
        assert [Passage(**passage) for passage in row["measured"]["searches"][0]["passages"]] == passages


def test_the_hint_and_the_abstentions_are_settings(qwen3):
    changes = {"prompt.hint": "\nAct.\n", "prompt.abstentions": ("No idea", "unknown")}
    protocol = resolve(with_overrides(load_config("grpo:small"), changes)).protocol
    env = replace(tiny.environment(qwen3), protocol=protocol)
    assert play(scripted(env, ["Hm.<|im_end|>", ANSWER])).spans[1].text == "\nAct.\n"
    answers = {"no idea!": True, "Unknown": True, "I don't know": True, "Unknown Pleasures": False}
    assert {text: protocol.parse(protocol.split(protocol.write_answer(text))).abstained for text in answers} == answers
    for field, value in (("result", "{passages}"), ("passage", "{title}"), ("abstentions", ("?",))):
        with pytest.raises(InputError, match=f"prompt.{field}"):
            resolve(with_overrides(load_config("grpo:small"), {f"prompt.{field}": value}))


def test_a_prompt_file_is_used_byte_for_byte(qwen3, tmp_path):
    (file := tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbf Be brief.\r\n---\r\nQuestion:\r\n{question}\n")
    env = tiny.environment(qwen3, prompts={"search": resolve_template(str(file))})
    assert "system\n Be brief.<|im_end|>" in (shown := env.tokenizer.decode(env.prompt(QUESTION, "search")))
    assert f"user\nQuestion:\r\n{QUESTION.text}\n<|im_end|>" in shown


@pytest.mark.slow
def test_the_manuals_step_reward_trains(tmp_path):
    boundary_jax.train(f"{chat.example('steps.py', tmp_path)}:world", tmp_path / "run", {"steps": 2})
    rows = RunFolder(tmp_path / "run").metrics()[1:]
    assert min(row.get("part/step_rewards", 0) for row in rows) < 0 < min(row["grad_norm"] for row in rows)


def test_the_manuals_judge_trains_and_each_case_is_judged_once(tmp_path):
    def judge(body):
        case = json.loads(body["messages"][1]["content"].rpartition("\n\n")[0])
        assert case["question"].startswith("what colour")
        return (503, {}) if len(bodies) == 1 else "Yes." if "red" in str(case["answer"]) else "No."

    with chat.endpoint(judge) as (url, bodies):
        flags = [f"--config.method.url={url}", "--config.steps=2", "--config.data.questions_per_step=8"]
        assert quick.train(tmp_path / "run", *flags, config=f"{chat.example('judged.py', tmp_path)}:small") == 0
    rows = [row for step in (1, 2) for row in tiny.read_jsonl(RunFolder(tmp_path / "run").rollouts("train", step))]
    assert all(row["reward"] == ("red" in row["prediction"]) for row in rows if row["valid"])
    assert len(set(map(json.dumps, bodies))) == len(bodies) - 1 < len(rows)


# The tiny model has never seen a call, so half of its rollouts begin with one, and a short reply earns most.
_CALLING = """
from boundary_jax.protocol import write_function_call
from boundary_jax.rewards.method import Draw, Signal

@dataclasses.dataclass(frozen=True, kw_only=True)
class Calling(WithDates):
    def request(self, questions, groups, state):
        opening = write_function_call("years", {"start": 1815, "end": 1852})
        return [] if groups else [Draw(0, "search", 3, opening=opening), Draw(0, "search", 3, entropy_over=10)]

    def signal(self, groups, state, rng):
        assert all(0 < value < 1 for t in groups[0].trajectories[3:] for value in t.spans[0].entropies or [0])
        return [Signal([-len(rollout.text) for rollout in group.trajectories]) for group in groups]
"""


def train_with_function_calls(project, folder, *flags):
    file = chat.example("dates.py", folder)
    file.write_text(file.read_text() + _CALLING)
    changes = {"model.name": project / "model", "model.dtype": "float32", "method.path": f"{file}:Calling"}
    changes |= {"rollout.max_turn_tokens": 96, "rollout.max_response_tokens": 200, "rollout.cache_dtype": "float32"}
    changes |= {"rollout.max_prompt_tokens": 192, "steps": 2}
    flags = [*(f"--config.{path}={value}" for path, value in changes.items()), *flags]
    assert quick.train(folder / "run", *flags, config=f"{file}:small") == 0
    assert (
        "<tool_response>\n37\n</tool_response>"
        in tiny.read_jsonl(folder / "run/rollouts/train-000002.jsonl")[0]["response"]
    )
    for row in RunFolder(folder / "run").metrics()[1:]:
        assert row["logprob_gap"] < 1e-4 < row["grad_norm"]


def test_the_manuals_second_tool_trains_and_stays_with_its_run(project, tmp_path, capsys):
    train_with_function_calls(project, tmp_path)
    (tmp_path / "dates.py").unlink()
    assert list(boundary_jax.load(tmp_path / "run").agent.env.tools) == ["years"]
    assert run(["export", f"--workdir={tmp_path / 'run'}", f"--output={tmp_path / 'export'}"]) == 1
    assert "cannot carry this method's tools" in capsys.readouterr().err
