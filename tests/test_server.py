"""The server and the client, on loopback."""

import asyncio
import http.client
import http.server
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import aiohttp
import pytest

from boundary_jax.errors import InputError, ServiceError
from boundary_jax.retrieval import server
from boundary_jax.retrieval.client import RemoteRetriever
from boundary_jax.retrieval.index_folder import build_index
from boundary_jax.trajectory import Passage
from tests.test_retrieval import CATS, DOGS, OWLS, ScratchBm25, opened, write_corpus

ODD = Passage('"Heroes"', 'A ""song"",\non two lines 🙂')


class Watched(ScratchBm25):
    """Records its batches, holds them until `go` is set, and fails on request."""

    def __init__(self, passages):
        super().__init__(passages)
        self.batches, self.threads, self.busy, self.go = [], set(), threading.Event(), threading.Event()
        self.go.set()

    def _rank(self, queries, top_k):
        self.batches.append(queries)
        self.threads.add(threading.get_ident())
        self.busy.set()
        assert self.go.wait(30)
        if "explode" in queries:
            raise RuntimeError("out of memory")
        return super()._rank(queries, top_k)


@contextmanager
def serving(index):
    loop = asyncio.new_event_loop()
    runner = loop.run_until_complete(server.start_server(index, "127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/retrieve"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


@contextmanager
def scripted(*replies):
    """Another lab's server. A reply is a status and a body, or None to say nothing."""
    requests, script, over = [], list(replies), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            if not (reply := script.pop(0)):
                over.wait()
                return
            self.send_response(reply[0])
            self.end_headers()
            self.wfile.write(reply[1] if isinstance(reply[1], bytes) else json.dumps(reply[1]).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{other.server_port}", requests
        finally:
            over.set()
            other.shutdown()


def ask_at_once(url, requests):
    async def ask_all():
        async def ask(request):
            async with session.post(url, json=request) as response:
                return await response.json()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*map(ask, requests))

    return asyncio.run(ask_all())


def post(url, body, **options):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("POST", "/retrieve", body if isinstance(body, bytes) else json.dumps(body), **options)
        response = connection.getresponse()
        return response.status, json.load(response)


def test_the_server_speaks_search_r1s_protocol():
    index = ScratchBm25([CATS, DOGS, OWLS, ODD])
    cats, dogs = {"id": "0", "contents": "Cats\nCats purr."}, {"id": "1", "contents": '"Big dogs"\nDogs bark at cats.'}
    with serving(index) as url:
        assert post(url, {"queries": ["cat", "zebra"], "topk": None}) == (200, {"result": [[cats, dogs], []]})
        scored = {"document": cats, "score": index.rank(["cat"], 1)[0][0].score}
        assert post(url, {"queries": ["cat"], "topk": 1, "return_scores": True}) == (200, {"result": [[scored]]})
        assert post(url, {"queries": []}) == (200, {"result": []})
        queries = ["heroes", "owl", "cat", ""] * 100
        assert RemoteRetriever(url).search(queries, 2) == index.search(queries, 2)


def test_pitfall_25_concurrent_requests_share_batches_on_one_thread():
    passages = [Passage(f"t{row}", f"w{row} w{row // 2} w{row // 3}") for row in range(256)]
    requests = [{"queries": [f"w{row}"] * (1 + row % 2), "topk": 1 + row % 3} for row in range(256)]
    index, serial = Watched(passages), ScratchBm25(passages)
    with serving(index) as url:
        replies = ask_at_once(url, requests)
    for request, reply in zip(requests, replies, strict=True):
        expected = [[str(hit.row) for hit in hits] for hits in serial.rank(request["queries"], request["topk"])]
        assert [[document["id"] for document in documents] for documents in reply["result"]] == expected
    assert len(index.threads) == 1 and len(index.batches) < 128


def test_pitfall_25_a_slow_search_does_not_stall_refusals(monkeypatch):
    monkeypatch.setattr(server, "MAX_WAITING_QUERIES", 2)
    index = Watched([CATS])
    index.go.clear()
    with serving(index) as url, ThreadPoolExecutor() as clients:
        slow = clients.submit(post, url, {"queries": ["cat"]})
        assert index.busy.wait(30)
        for body, status, cause in [
            (b"\xff{", 400, "not JSON"),
            (b"[" * 100_000, 400, "not JSON"),
            ({"query": ["cat"]}, 400, "expected"),
            ({"queries": "cat"}, 400, "expected"),
            ({"queries": [1]}, 400, "expected"),
            ({"queries": ["\ud83d"]}, 400, "surrogate"),
            ({"queries": ["cat"], "topk": -1}, 400, "from 1 to 1000"),
            ({"queries": ["cat"], "topk": 1001}, 400, "from 1 to 1000"),
            ({"queries": ["cat"], "return_scores": "no"}, 400, "true or false"),
            ({"queries": [""] * 16_385}, 400, "at most 16,384 queries"),
            ({"queries": [""] * 300, "topk": 1000}, 400, "262,144 passages"),
            ({"queries": ["cat"] * 3}, 503, "may wait"),
        ]:
            code, reply = post(url, body)
            assert code == status and cause in reply["detail"]
        assert post(url, b"{}", headers={"Content-Length": str(1 << 40)})[0] == 413
        index.go.set()
        assert slow.result()[0] == 200
    assert index.batches == [["cat"]]


def test_a_reply_over_the_limit_is_refused_and_a_smaller_one_is_served():
    with serving(ScratchBm25([Passage("Cats", "." * (1 << 20))])) as url:
        status, reply = post(url, {"queries": ["cat"] * 65})
        assert status == 400 and "at most 67,108,864 bytes; ask for fewer" in reply["detail"]
        assert len(post(url, {"queries": ["cat"] * 2})[1]["result"]) == 2


def test_a_failed_search_is_an_error_and_the_server_goes_on():
    with serving(Watched([CATS])) as url:
        client = RemoteRetriever(url, patience=0)
        with pytest.raises(ServiceError, match=r"stayed unavailable through 2 tries: status 500.*out of memory"):
            client.search(["explode"], 1)
        assert (client.search(["cat"], 1), client.retries.count) == ([[CATS]], 1)


def test_a_request_whose_client_has_left_is_not_searched():
    index = Watched([CATS])
    index.go.clear()
    with serving(index) as url:
        for query in ("first", "abandoned"):
            with pytest.raises(ServiceError, match="timed out"):
                RemoteRetriever(url, patience=-1, timeout=0.2).search([query], 1)
            assert index.busy.wait(30)
        time.sleep(0.2)  # For the server to see the connection close.
        index.go.set()
        assert RemoteRetriever(url).search(["cat"], 1) == [[CATS]]
    assert index.batches == [["first"], ["cat"]]


def test_the_client_speaks_to_bapos_and_search_r1s_servers():
    row = {"id": "7", "contents": '"Big dogs"\nDogs bark at cats.'}
    titled = {"id": 1, "title": "Cats", "text": "Cats purr."}
    scored = [{"document": document, "score": 0.9} for document in (row, titled, {"contents": "Owls hoot."}, row)]
    with scripted((200, [[row], []]), (200, {"result": [scored]})) as (url, requests):
        assert RemoteRetriever(f"{url}/batch_search").search(["a", "b"], 5) == [[DOGS], []]
        assert RemoteRetriever(url).search(["a"], 3) == [[DOGS, CATS, OWLS]]
    assert requests == [
        ("/batch_search", {"query": ["a", "b"], "top_n": 5, "return_score": False}),
        ("/retrieve", {"queries": ["a"], "topk": 3, "return_scores": True}),
    ]


@pytest.mark.parametrize(
    "fault",
    [
        None,
        (503, b"busy"),
        (429, b"slow down"),
        (200, b"<html>"),
        (200, {"error": "no index"}),
        (200, {"result": []}),
        (200, {"result": [None]}),
        (200, {"result": [""]}),
        (200, {"result": [[{"document": {"id": "3"}}]]}),
        (200, {"result": [[{"contents": " "}]]}),
    ],
)
def test_pitfall_25_a_timeout_or_nonsense_is_retried_counted_and_never_an_empty_result(fault):
    good = (200, {"result": [[{"contents": "Cats\nCats purr."}]]})
    with scripted(fault, good, fault, fault) as (url, requests):
        client = RemoteRetriever(url, patience=0, timeout=30 if fault else 0.5)
        assert (client.search(["cat"], 1), client.retries.count) == ([[CATS]], 1)
        with pytest.raises(ServiceError, match="stayed unavailable through 2 tries"):
            client.search(["cat"], 1)
    assert (len(requests), client.retries.count) == (4, 2)


def test_a_server_that_is_down_or_refuses_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(OSError, match=f"{url}/retrieve stayed unavailable through 3 tries"):
            RemoteRetriever(url, patience=0.5).search(["cat"], 1)
    with scripted((404, b"Not Found")) as (url, _), pytest.raises(InputError, match=r"status 404.*/batch_search"):
        RemoteRetriever(f"{url}/search").search(["cat"], 1)
    for url in ("127.0.0.1:8000", "http://127.0.0.1:port", "http://me:secret@127.0.0.1"):
        with pytest.raises(InputError, match="retrieval URL"):
            RemoteRetriever(url)


def test_the_serve_command_listens_on_loopback(tmp_path):
    build_index(write_corpus(tmp_path / "corpus.jsonl", [CATS, OWLS]), tmp_path / "index")
    command = [sys.executable, "-m", "boundary_jax", "serve", f"--index={tmp_path / 'index'}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert opened(tmp_path, url=url).search(["owls"], 3) == [[OWLS]]
        finally:
            process.terminate()
