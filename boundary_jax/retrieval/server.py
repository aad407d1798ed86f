"""This server speaks Search-R1's /retrieve protocol. Requests that arrive during one search form the next batch."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from aiohttp import web

from boundary_jax.errors import InputError
from boundary_jax.retrieval.retriever import Hit, LocalIndex, contents

MAX_BODY_BYTES, MAX_REPLY_BYTES = 16 << 20, 64 << 20
MAX_QUERIES, MAX_TOP_K, MAX_RESULTS = 16_384, 1000, 1 << 18  # These limit one request.
MAX_WAITING_QUERIES = 1 << 16
_DEFAULT_TOP_K = 3
_BATCH_QUERIES = 1024  # A batch takes no more requests once it has this many.
_GATHER_SECONDS = 0.002

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    queries: list[str]
    top_k: int
    with_scores: bool
    reply: asyncio.Future[web.Response]


class _Batcher:
    """One thread searches, since a GPU index is unsafe under two, and the event loop stays free to take requests."""

    def __init__(self, index: LocalIndex) -> None:
        self._index = index
        self._waiting: list[_Request] = []
        self._arrived = asyncio.Event()

    async def retrieve(self, http: web.Request) -> web.Response:
        try:
            if (http.content_length or 0) > MAX_BODY_BYTES:  # The body is refused before it is read.
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, http.content_length or 0)
            request = _Request(*_parse(await http.read()), asyncio.get_running_loop().create_future())
        except web.HTTPRequestEntityTooLarge:
            return _refusal(413, f"a request may have at most {MAX_BODY_BYTES:,} bytes")
        except InputError as error:
            return _refusal(400, error)
        if sum(len(each.queries) for each in [*self._waiting, request]) > MAX_WAITING_QUERIES:
            return _refusal(503, f"at most {MAX_WAITING_QUERIES:,} queries may wait; try again")
        self._waiting.append(request)
        self._arrived.set()
        return await request.reply

    async def running(self, _: web.Application) -> AsyncIterator[None]:
        with ThreadPoolExecutor(1) as thread:
            task = asyncio.create_task(self._work(thread))
            yield
            task.cancel()

    async def _work(self, thread: ThreadPoolExecutor) -> None:
        while True:
            if not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
            await self._gather()
            if not (batch := self._take()):
                continue
            try:
                replies = await asyncio.get_running_loop().run_in_executor(thread, self._answer, batch)
            except Exception as error:
                log.exception("A search failed.")
                replies = [_refusal(500, f"the search failed: {error}") for _ in batch]
            for request, reply in zip(batch, replies, strict=True):
                if not request.reply.done():
                    request.reply.set_result(reply)

    async def _gather(self) -> None:
        """Waits while requests keep coming, so that a burst costs one pass over the index."""
        seen = 0
        while seen < len(self._waiting) < _BATCH_QUERIES:
            seen = len(self._waiting)
            await asyncio.sleep(_GATHER_SECONDS)

    def _take(self) -> list[_Request]:
        """Takes the oldest request, and others with the same top_k, since approximate results depend on it."""
        batch, left, size = list[_Request](), [], 0
        for request in self._waiting:
            if request.reply.done():  # Its client has hung up.
                continue
            if not batch or (request.top_k == batch[0].top_k and size < _BATCH_QUERIES):
                batch.append(request)
                size += len(request.queries)
            else:
                left.append(request)
        self._waiting = left
        return batch

    def _answer(self, batch: list[_Request]) -> list[web.Response]:
        ranked = iter(self._index.rank([query for request in batch for query in request.queries], batch[0].top_k))
        return [self._reply([next(ranked) for _ in request.queries], request.with_scores) for request in batch]

    def _reply(self, ranked: list[list[Hit]], with_scores: bool) -> web.Response:
        """Returns the passages as JSON, or a refusal as soon as those read so far are over the limit."""
        lists, size = [], len('{"result": []}')
        for hits in ranked:
            entries = []
            size += len("[], ")
            for hit in hits:
                passage = self._index.passages[hit.row]
                origin = {"source": passage.source, "page": passage.page}
                document = {"id": str(hit.row), "contents": contents(passage)} | {k: v for k, v in origin.items() if v}
                entries.append(json.dumps({"document": document, "score": hit.score} if with_scores else document))
                if (size := size + len(entries[-1]) + len(", ")) > MAX_REPLY_BYTES:
                    return _refusal(400, f"a reply may have at most {MAX_REPLY_BYTES:,} bytes; ask for fewer passages")
            lists.append(f"[{', '.join(entries)}]")
        return web.Response(body=f'{{"result": [{", ".join(lists)}]}}'.encode(), content_type="application/json")


def _parse(body: bytes) -> tuple[list[str], int, bool]:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not JSON: {error}") from error
    queries = request.get("queries") if isinstance(request, dict) else None
    if not isinstance(queries, list) or not all(isinstance(query, str) for query in queries):
        raise InputError('expected {"queries": ["...", ...], "topk": 3, "return_scores": false}')
    top_k, with_scores = request.get("topk") or _DEFAULT_TOP_K, request.get("return_scores") or False
    if type(top_k) is not int or not 0 < top_k <= MAX_TOP_K:
        raise InputError(f"topk must be a whole number from 1 to {MAX_TOP_K}")
    if not isinstance(with_scores, bool):
        raise InputError("return_scores must be true or false")
    if len(queries) > MAX_QUERIES or len(queries) * top_k > MAX_RESULTS:
        raise InputError(f"a request may have at most {MAX_QUERIES:,} queries, and ask for {MAX_RESULTS:,} passages")
    try:
        "".join(queries).encode()
    except UnicodeError as error:  # It would fail the whole batch.
        raise InputError("a query holds half of a surrogate pair, which is not text") from error
    return queries, top_k, with_scores


def _refusal(status: int, cause: object) -> web.Response:
    return web.json_response({"detail": str(cause)}, status=status)


async def start_server(index: LocalIndex, host: str, port: int) -> web.AppRunner:
    """Starts a server and returns its runner, whose `addresses` say where it listens and whose `cleanup` stops it."""
    batcher, app = _Batcher(index), web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/retrieve", batcher.retrieve)
    app.cleanup_ctx.append(batcher.running)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    return runner
