"""`eval` of a model behind a chat endpoint, whose replies are scripted. tests/test_sglang.py has a real one."""

import email.utils
import json
import math
import time

import pytest
import urllib3

from boundary_jax.cli.main import run
from boundary_jax.evaluation.results import read_result
from boundary_jax.services import _asked_wait
from tests import chat, quick, tiny

TEST = quick.SOURCE / "test.jsonl"


def evaluate(url, output, *flags, source=TEST):
    served = ["--config.rollout.engine=openai", f"--config.rollout.urls={url}", "--config.model.name=far"]
    return quick.evaluate(output, "--config=grpo:small", quick.CORPUS, *served, *flags, source=source)


def colour_in(text):
    return next(colour for colour in tiny.COLOURS if colour in text)


def with_tags(body):
    """As the API does, it leaves the stop string out."""
    last = body["messages"][-1]["content"]
    if "<result>" in last:
        return f"<think>So.</think><answer>\\boxed{{{colour_in(last.partition('<result>')[2])}}}"
    return f"<think>Hm.</think><search>{last}"


@pytest.mark.parametrize("prefill", [False, True])
def test_tags_are_closed_and_results_sent_back(tmp_path, prefill):
    with chat.endpoint(with_tags) as (url, bodies):
        summary = evaluate(url, tmp_path / "out.json", f"--config.rollout.prefill={prefill}")
    assert {name: summary["results"]["test"][name] for name in ("em", "well_formed", "tool_calls")} == dict.fromkeys(
        ("em", "well_formed", "tool_calls"), 1
    )
    roles = [message["role"] for message in bodies[-1]["messages"]]
    assert roles == ["system", "user", "assistant", *["user"] * (not prefill)]
    assert bodies[-1].get("continue_final_message", False) == prefill
    assert (bodies[0]["model"], bodies[0]["temperature"], bodies[0]["stop"]) == ("far", 0, ["</search>", "</answer>"])
    assert "calibration_error" not in summary["results"]["test"]  # It gave no log-probs.


def test_its_own_tool_calls_and_log_probs(tmp_path):
    def reply(body):
        assert [tool["function"]["name"] for tool in body["tools"]] == ["search"]
        *_, before, last = body["messages"]
        if last["role"] == "user":
            function = {"name": "search", "arguments": json.dumps({"query": last["content"]})}
            return {"message": {"content": None, "tool_calls": [{"id": "x", "function": function}]}}
        assert last["tool_call_id"] == before["tool_calls"][0]["id"]
        pieces = {"<answer>\\boxed{": 0, colour_in(last["content"]): -0.5, "}</answer>": 0}
        logprobs = [{"token": piece, "logprob": value} for piece, value in pieces.items()]
        return {"message": {"content": "".join(pieces)}, "logprobs": {"content": logprobs}}

    prompts = [
        "--config.prompt.protocol=tools",
        "--config.prompt.search=tools",
        "--config.prompt.no_search=tools_no_search",
    ]
    with chat.endpoint(reply) as (url, _):
        found = evaluate(url, tmp_path / "out.json", *prompts)["results"]["test"]
    assert (found["em"], found["well_formed"], found["tool_calls"]) == (1, 1, 1)
    assert found["calibration_error"] == pytest.approx(1 - math.exp(-0.5), abs=1e-3)


def test_a_refused_parameter_is_dropped_and_a_rate_limit_waited_for(tmp_path, no_waits):
    def reply(body):
        if "stop" in body:
            return 400, {"error": {"message": "Unsupported parameter: 'stop'.", "param": "stop"}}
        if sum("stop" not in each for each in bodies) < 3:
            return 429, {"error": {"code": "rate_limit_exceeded"}}
        closing = "</answer>" if "<result>" in body["messages"][-1]["content"] else "</search>"
        return f"{with_tags(body)}{closing} <result>made up</result>"

    with chat.endpoint(reply) as (url, bodies):
        assert evaluate(url, tmp_path / "out.json")["results"]["test"]["em"] == 1
    assert not any("made up" in row["response"] for row in read_result(tmp_path / "out.json").rows)


def test_a_spent_quota_stops_at_once_and_the_same_command_resumes(tmp_path, capsys):
    def reply(body):
        return (429, {"error": {"code": "insufficient_quota"}}) if len(bodies) == 20 else with_tags(body)

    flags, source = [tmp_path / "out.json", "--config.rollout.concurrency=1"], quick.SOURCE / "questions.jsonl"
    with chat.endpoint(reply) as (url, bodies):
        assert evaluate(url, *flags, source=source) is None
        assert (len(bodies), "insufficient_quota" in capsys.readouterr().err) == (20, True)
        assert evaluate(url, *flags, source=source)["results"]["questions"]["em"] == 1
    assert len(bodies) == 20 + 2 * (25 - 8)  # The first eight questions were saved.


def test_the_wait_that_a_server_asks_for():
    date = email.utils.formatdate(time.time() + 30, usegmt=True)
    headers = [{"Retry-After": "2", "retry-after-ms": "250"}, {"retry-after": "1.5"}, {"Retry-After": date}, {}]
    assert [_asked_wait(urllib3.HTTPHeaderDict(each)) for each in headers][:2] == [0.25, 1.5]
    assert 20 < _asked_wait(headers[2]) <= 30 + _asked_wait(headers[3])


def test_what_a_chat_endpoint_cannot_do_is_refused(quick_run, tmp_path, capsys):
    with chat.endpoint(with_tags) as (url, bodies):
        served = ["--config.rollout.engine=openai", f"--config.rollout.urls={url}"]
        assert quick.train(tmp_path / "run", *served) == 1
        assert "for evaluation only" in capsys.readouterr().err
        assert quick.evaluate(tmp_path / "out.json", f"--workdir={quick_run}", *served) is None
        assert "pass --config, not --workdir" in capsys.readouterr().err
        assert run(["ask", "--config=naive_rag:small", quick.CORPUS, *served, "why"]) == 1
        assert "needs rollout.prefill" in capsys.readouterr().err
    assert not bodies


def test_score_prints_the_metrics_and_table_reads_its_output(tmp_path, capsys):
    searched = "<think>a</think><search>q</search> <result>\n[1] T: Paris\n</result><think>b</think>"
    rows = [
        {"question_id": question, "golden_answers": ["Paris"], "search_enabled": enabled, "response": response}
        for question, answers in enumerate((("Paris", "Paris", "Paris"), ("Lyon", "I don't know", "Lyon")))
        for enabled, answer in zip((True, True, False), answers, strict=True)
        for response in [f"{searched if enabled else '<think>a</think>'}<answer>\\boxed{{{answer}}}</answer>"]
    ]
    files = [f"--input={tiny.write_jsonl(tmp_path / 'in.jsonl', rows)}", f"--output={tmp_path / 'out.jsonl'}"]
    assert run(["score", "--config=grpo", *files]) == 0
    assert "proxy/question_over_search" in capsys.readouterr().out
    metrics = "--metrics=em,idk_rate,error_rate,proxy/question_over_search"
    assert run(["table", str(tmp_path / "out.jsonl"), metrics, "--format=csv"]) == 0
    table = [line.split(",")[2:] for line in capsys.readouterr().out.splitlines()[1:]]
    assert [float(row[0]) for row in table] == pytest.approx([0.5, 0.25, 1 / 3, 1], abs=1e-5)
    assert table[0][1:] == ["0.0", "1.0"]  # There are two questions, not four.
