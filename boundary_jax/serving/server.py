"""This server offers an agent as a model of OpenAI's API, and serves one page to try it."""

import asyncio
import hmac
import ipaddress
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from boundary_jax.api import Answer, SearchAgent
from boundary_jax.errors import InputError, ServiceError
from boundary_jax.rollout.episode import Task
from boundary_jax.serving import wire
from boundary_jax.serving.batcher import Batcher
from boundary_jax.serving.wire import ApiError
from boundary_jax.trajectory import SEARCH, Question

KEY_VARIABLE = "BOUNDARY_JAX_API_KEY"
MAX_BODY_BYTES = 1 << 20
_DRAIN_SECONDS = 300
_MOST_CHARACTERS_PER_TOKEN = 32
_PAGE = Path(__file__).with_name("page")
_FILES = {"/": "index.html", "/ask.js": "ask.js", "/style.css": "style.css"}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}

log = logging.getLogger(__name__)


class _Service:
    def __init__(self, agent: SearchAgent, name: str, key: str, is_local: bool, queue: int) -> None:
        self._agent, self._name, self._key, self._is_local, self._queue = agent, name, key, is_local, queue
        self._model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "boundary_jax"}
        self._open = 0

    async def running(self, _: web.Application) -> AsyncIterator[None]:
        self._batcher = Batcher(self._agent.agent)
        yield
        await asyncio.to_thread(self._batcher.close)

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks who asks, and gives every failure OpenAI's shape. The causes of the server's own go to its log."""
        try:
            self._admit(request)
            return await handler(request)
        except ApiError as error:
            failure = error
        except web.HTTPException as error:
            limit = f" A request may have {MAX_BODY_BYTES:,} bytes." * (error.status == 413)
            failure = ApiError(error.status, f"{error.reason}.{limit}")
        except ServiceError as error:
            log.error("A request failed: %s", error)
            failure = ApiError(503, "The retriever, or another service of this agent, is unavailable.", "unavailable")
        except Exception:
            log.exception("A request failed.")
            failure = ApiError(500, "The agent failed on this request. The server's log has the cause.")
        headers = {"Retry-After": "1"} if failure.status in (429, 503) else None
        return web.json_response(failure.body, status=failure.status, headers=headers)

    def _admit(self, request: web.Request) -> None:
        if self._key:
            sent = request.headers.get("Authorization", "").encode(errors="replace")
            if request.path.startswith("/v1/") and not hmac.compare_digest(sent, f"Bearer {self._key}".encode()):
                raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        elif self._is_local and not _is_loopback(request.url.host or ""):
            # Any website could otherwise point a name of its own at this machine, and read the documents.
            raise ApiError(403, f"This server answers only to localhost, unless ${KEY_VARIABLE} gives it a key.")

    async def complete(self, request: web.Request) -> web.Response:
        if (request.content_length or 0) > MAX_BODY_BYTES:  # The body is refused before it is read.
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        if request.content_type != "application/json":  # A browser sends other types to any site without asking.
            raise ApiError(415, "Content-Type must be application/json.")
        asked = wire.read_request(await request.read(), self._name)
        if self._open >= self._queue:
            raise ApiError(429, f"{self._queue:,} questions are waiting already; try again.", "rate_limit_exceeded")
        question = self._question(asked.question)
        try:
            player = self._agent.player(asked.max_error, asked.search_cost)
        except InputError as error:
            raise ApiError(400, str(error), param="search_cost" if asked.max_error is None else "max_error") from error
        self._open += 1
        try:
            rollout = await asyncio.wrap_future(self._batcher.submit(Task(question, SEARCH, (0, 0)), player))
        finally:
            self._open -= 1
        whole = wire.completion(
            Answer.of(question.text, rollout), self._name, self._agent.dials.calibration is not None
        )
        if asked.stream:
            return web.Response(body=wire.events(whole, asked.with_usage), content_type="text/event-stream")
        return web.json_response(whole)

    def _question(self, text: str) -> Question:
        env, question = self._agent.agent.env, Question("asked", text, ())
        if len(text) <= _MOST_CHARACTERS_PER_TOKEN * env.max_prompt_tokens:
            with suppress(InputError):
                env.check([question])
                return question
        message = f"The question is too long: its prompt may have {env.max_prompt_tokens:,} tokens."
        raise ApiError(400, message, "context_length_exceeded", "messages")

    async def models(self, request: web.Request) -> web.Response:
        if (name := request.match_info.get("name")) not in (None, self._name):
            raise ApiError(404, f"There is no model {name!a:.80}.", "model_not_found", "model")
        return web.json_response(self._model if name else {"object": "list", "data": [self._model]})

    async def health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "questions": self._open})


async def _page(request: web.Request) -> web.StreamResponse:
    return web.FileResponse(_PAGE / _FILES[request.path], headers=_PAGE_HEADERS)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


async def start_server(agent: SearchAgent, name: str, host: str, port: int, key: str, queue: int) -> web.AppRunner:
    """Starts a server and returns its runner, whose `cleanup` stops listening and then finishes the open requests."""
    if not (key or _is_loopback(host)):
        log.warning("Anyone who can reach %s may ask, and read the passages. Set $%s.", host, KEY_VARIABLE)
    service = _Service(agent, name, key, _is_loopback(host), queue)
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[service.guard])
    app.add_routes([web.post("/v1/chat/completions", service.complete), web.get("/health", service.health)])
    app.add_routes(web.get(route, service.models) for route in ("/v1/models", "/v1/models/{name:.+}"))
    app.add_routes(web.get(route, _page) for route in _FILES)
    app.cleanup_ctx.append(service.running)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_SECONDS)
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    return runner
