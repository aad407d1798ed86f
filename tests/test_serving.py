"""A real agent behind `serve`, with OpenAI's own client and with Chromium."""

import asyncio
import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import urllib3

import boundary_jax
from boundary_jax.cli.main import run
from boundary_jax.retrieval.client import RetriedTool
from boundary_jax.retrieval.retriever import CachedRetriever
from boundary_jax.rollout.scheduler import Scheduler
from boundary_jax.serving.server import start_server
from boundary_jax.trajectory import Passage
from tests import quick, sglang, tiny
from tests.test_launch import eventually

QUESTIONS = [f"what colour is the {thing}" for thing, _ in tiny.FACTS]
MARKUP = '<img src=x onerror="document.title=1"></p><script>document.title=1</script>'


class Shelf:
    """A search waits while the gate is shut, and fails for the owl."""

    def __init__(self, text="The {} is {}."):
        self.gate, self.asked, self.text = threading.Event(), threading.Event(), text
        self.gate.set()

    def search(self, queries, top_k):
        self.asked.set()
        self.gate.wait()
        if any("owl" in query for query in queries):
            raise OSError("a secret cause")
        found = [next((fact for fact in tiny.FACTS if fact[0] in query), tiny.FACTS[0]) for query in queries]
        return [[Passage(fact[0], self.text.format(*fact), MARKUP, 7)] for fact in found]


def load(shelf=None):
    agent = boundary_jax.load(quick.SOURCE / "export", {"retrieval.corpus": quick.SOURCE / "corpus.jsonl"} | EXACT)
    if shelf:
        object.__setattr__(agent.agent, "retriever", CachedRetriever(RetriedTool(shelf, patience=0)))
    return agent


EXACT = {"model.dtype": "float32", "rollout.cache_dtype": "float32"}


@contextlib.contextmanager
def serving(agent, key="", queue=100):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    runner = asyncio.run_coroutine_threadsafe(start_server(agent, "tiny", "127.0.0.1", 0, key, queue), loop).result()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


def ask(url, question, key="none", model="tiny", **more):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": question}], **more)


def open_questions(url):
    return urllib3.request("GET", f"{url}/health").json()["questions"]


@pytest.fixture(scope="module")
def searching():
    """These questions make the agent search for their subject and answer rightly."""
    answers = zip(load().ask_all(QUESTIONS), tiny.FACTS, strict=True)
    found = [
        a.question for a, (thing, colour) in answers if a.text == colour and a.searches and thing in a.searches[0].query
    ]
    assert any("owl" in question for question in found)
    return sorted(found, key=lambda question: "owl" in question)


def test_64_clients_get_the_answers_that_they_get_alone_streamed_or_not():
    agent = load()
    alone = {question: agent.ask(question) for question in QUESTIONS}
    with serving(agent) as url, ThreadPoolExecutor(64) as clients:
        asked = (QUESTIONS * 3)[:64]
        for question, reply in zip(asked, clients.map(lambda question: ask(url, question), asked), strict=True):
            expected = alone[question]
            assert reply.choices[0].message.content == (expected.text or "I don't know.")
            assert (reply.boundary["abstained"], len(reply.boundary["searches"])) == (
                expected.abstained,
                len(expected.searches),
            )
            assert reply.boundary["confidence"] == pytest.approx(expected.confidence, abs=1e-3)
            assert reply.boundary["citations"] == [vars(citation) for citation in expected.citations]
        cited = next(answer for answer in alone.values() if answer.citations)
        assert (cited.citations[0].source, cited.citations[0].quote) == ("corpus.jsonl", cited.passages[0].text)

        *chunks, usage = ask(url, cited.question, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == cited.text
        assert (chunks[-1].choices[0].finish_reason, chunks[-1].boundary["from_memory"]) == ("stop", False)
        assert usage.usage.completion_tokens == len(cited.trajectory.response)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_bad_input_gets_openais_errors_and_the_server_goes_on(searching):
    def body(content="why", **more):
        return json.dumps({"model": "tiny", "messages": [{"role": "user", "content": content}], **more})

    cases = [
        (400, "{"), (400, "[" * 100_000), (400, "[]"), (400, b"\xff"), (404, body(model="other")), (400, body(" ")),
        (400, body("\ud83d")), (400, body("word " * 500)), (400, body("word " * 100_000)), (413, body("x" * (2 << 20))),
        (400, body([{"type": "image_url"}])), (400, body(messages=[])), (400, body(n=2)), (400, body(stream=[])),
        (400, body(max_error=0.1)), (400, body(max_error="a")), (400, body(max_error=0)), (400, body(search_cost=[])),
    ]  # fmt: skip
    with serving(load()) as url:
        route, json_type = f"{url}/v1/chat/completions", {"Content-Type": "application/json"}
        replies = [(status, urllib3.request("POST", route, body=sent, headers=json_type)) for status, sent in cases]
        replies += [(415, urllib3.request("POST", route, body=body())), (405, urllib3.request("GET", route))]
        replies += [(403, urllib3.request("GET", f"{url}/v1/models", headers={"Host": "rebound.example"}))]
        for status, reply in replies:
            assert (reply.status, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})
        assert ask(url, [{"type": "text", "text": searching[0]}]).boundary["status"] == "answered"


def test_a_key_guards_the_api():
    with serving(load(), key="sesame") as url:
        with pytest.raises(openai.AuthenticationError):
            ask(url, QUESTIONS[0], key="other")
        assert ask(url, QUESTIONS[0], key="sesame").model == "tiny"


def test_a_failed_search_or_engine_spoils_only_its_own_requests(searching, monkeypatch):
    agent = load(shelf := Shelf())
    with serving(agent) as url, ThreadPoolExecutor(4) as clients:
        shelf.gate.clear()
        first = clients.submit(ask, url, searching[0])
        shelf.asked.wait()
        second, owl = (clients.submit(ask, url, question) for question in (searching[1], searching[-1]))
        eventually(lambda: open_questions(url) == 3)
        shelf.gate.set()
        assert [each.result().boundary["status"] for each in (first, second)] == ["answered"] * 2
        assert (owl.exception().status_code, "secret" in str(owl.exception())) == (503, False)
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
            patch.setattr(agent.agent.engine, "collect", lambda: 1 / 0)
            ask(url, searching[0], stream=True)
        assert ask(url, searching[0]).boundary["status"] == "answered"


def test_the_queue_is_bounded_and_a_client_that_hangs_up_frees_its_place(searching, monkeypatch):
    agent, cancelled = load(shelf := Shelf()), []
    monkeypatch.setattr("boundary_jax.rollout.scheduler.Scheduler.cancel", recording(cancelled))
    sent = json.dumps({"model": "tiny", "messages": [{"role": "user", "content": searching[0]}]})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with serving(agent, queue=1) as url:
        shelf.gate.clear()
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            connection.sendall(f"{head}Content-Length: {len(sent)}\r\n\r\n{sent}".encode())
            shelf.asked.wait()
            with pytest.raises(openai.RateLimitError):
                ask(url, searching[1])
        eventually(lambda: cancelled and not open_questions(url))
        shelf.gate.set()
        assert ask(url, searching[1]).boundary["status"] == "answered"


def recording(calls):
    cancel = Scheduler.cancel
    return lambda self, rollout: (cancel(self, rollout), calls.append(rollout))


def test_the_command_binds_loopback_outlives_a_dead_retriever_and_drains_on_sigterm(searching):
    shelf, alive = Shelf(), threading.Event()

    def retrieve(_, body, __):
        found = shelf.search(body["queries"], 1) if alive.is_set() else None
        return found and (200, {"result": [[vars(passage) for passage in passages] for passages in found]})

    alive.set()
    with sglang.proxy("unused", retrieve) as retriever, ThreadPoolExecutor(1) as client:
        flags = [
            f"--config={quick.SOURCE / 'export'}",
            f"--config.retrieval.url={retriever}",
            "--port=0",
            "--name=tiny",
        ]
        command = [sys.executable, "-m", "boundary_jax", "serve", *flags, "--config.model.dtype=float32"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1].removesuffix("/v1")
                assert url.startswith("http://127.0.0.1:")
                alive.clear()
                with pytest.raises(openai.InternalServerError, match="unavailable"):
                    ask(url, searching[0])
                alive.set(), shelf.gate.clear(), shelf.asked.clear()
                open_request = client.submit(ask, url, searching[0])
                shelf.asked.wait()
                server.send_signal(signal.SIGTERM)
                eventually(lambda: socket.socket().connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))))
                shelf.gate.set()
                (citation,) = open_request.result().boundary["citations"]
                assert (citation["source"], citation["page"], server.wait(60)) == (MARKUP, 7, 0)
            finally:
                server.kill()


def test_serve_takes_an_agent_or_an_index(quick_run, capsys):
    for flags in ([], ["--index=x", f"--workdir={quick_run}"], [f"--workdir={quick_run}", "--corpus=x"]):
        assert run(["serve", *flags]) == 2
        assert "--index" in capsys.readouterr().err


@pytest.mark.slow
def test_the_page_shows_the_answer_and_its_grounds_as_text(searching):
    from playwright.sync_api import expect, sync_playwright

    with serving(load(Shelf()), key="sesame") as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        page.get_by_label("Question").fill(searching[0])
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Ask").click()
        thing, colour = tiny.FACTS[QUESTIONS.index(searching[0])]
        expect(page.locator(".answer")).to_have_text(colour, timeout=60_000)
        expect(page.locator(".confidence")).to_contain_text("not calibrated")
        expect(page.locator(".citations blockquote")).to_have_text(
            f"The {thing} is {colour}.{thing} · {MARKUP} · page 7"
        )
        expect(page.locator(".searches summary").first).to_contain_text(thing)

        hostile = {
            "title": MARKUP,
            "text": MARKUP,
            "quote": MARKUP,
            "source": "javascript:document.title=1",
            "page": None,
        }
        boundary = {"status": "answered", "confidence": None, "citations": [hostile]}
        boundary["searches"] = [{"query": MARKUP, "passages": [hostile]}]
        reply = {"choices": [{"message": {"content": MARKUP}}], "boundary": boundary}
        page.route("**/chat/completions", lambda route: route.fulfill(json=reply))
        page.get_by_role("button", name="Ask").click()
        expect(page.locator(".answer")).to_have_text(MARKUP)
        assert (page.locator("#result :is(img, script, a)").count(), page.title()) == (0, "Ask the agent")
