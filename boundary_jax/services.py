"""The retriever, the rollout servers and chat endpoints share one HTTP client and one retry policy."""

import logging
import math
import os
import re
import time
import urllib.parse
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import tenacity
import urllib3

from boundary_jax.errors import InputError, Refused, ServiceError, Unavailable
from boundary_jax.urls import HIDDEN

PATIENCE = 60.0
_BACKOFF = tenacity.wait_exponential(0.25, max=8)
_CONNECT_SECONDS, _SECONDS_BETWEEN_WARNINGS = 10, 30

log = logging.getLogger(__name__)


class Retries:
    """Retries a call with exponential backoff until the waits add up to `patience` seconds. There is no fallback."""

    def __init__(self, name: str, patience: float = PATIENCE) -> None:
        self.count, self._name, self._patience, self._warned = 0, name, patience, -math.inf

    def call[T](self, attempt: Callable[[], T], timeout: float = math.inf, cancelled: Callable[[], bool] = bool) -> T:
        """Returns the first attempt that succeeds. If each runs into its `timeout`, it gives up after about three."""

        def stop(state: Any) -> bool:
            too_slow = state.seconds_since_start > 2 * timeout + self._patience
            return cancelled() or state.idle_for > self._patience or too_slow

        def wait(state: Any) -> float:
            return max(_BACKOFF(state), min(state.outcome.exception().retry_after, self._patience))

        retry = tenacity.retry_if_exception_type(Unavailable)
        try:
            return tenacity.Retrying(retry=retry, wait=wait, stop=stop, before_sleep=self._note)(attempt)
        except tenacity.RetryError as end:
            tries, error = end.last_attempt.attempt_number, end.last_attempt.exception()
            raise ServiceError(f"{self._name} stayed unavailable through {tries} tries: {error}") from error

    def _note(self, state: Any) -> None:
        self.count += 1
        if time.monotonic() - self._warned > _SECONDS_BETWEEN_WARNINGS:
            self._warned = time.monotonic()
            log.warning("Trying %s again, for up to %g s: %s", self._name, self._patience, state.outcome.exception())


def _asked_wait(headers: Mapping[str, str]) -> float:
    """Returns the seconds of `retry-after-ms`, or else of `Retry-After`, which is a number or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["Retry-After"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time()
    return 0


def parse_url(url: str, usage: str, may_have_query: bool = False) -> urllib3.util.Url:
    """Parses an HTTP URL, or raises `usage`. That message must not repeat the URL, which may hold an API key."""
    try:
        address = urllib3.util.parse_url(url)
    except ValueError:
        raise InputError(usage) from None
    is_http = address.scheme in ("http", "https") and address.host
    if not is_http or address.auth or (address.query and not may_have_query):
        raise InputError(usage)
    return address


class Endpoint:
    """An endpoint exchanges JSON with a server, and keeps API keys, from its URL or `key_variable`, out of messages."""

    def __init__(self, name: str, url: str, key_variable: str = "", connections: int = 1) -> None:
        self.name, self._url, self._key_variable = name, url, key_variable
        key = os.environ.get(key_variable, "").strip()
        values = [pair.partition("=")[2] or pair for pair in url.partition("?")[2].split("&")]
        self._keys = set(filter(None, [key, *values, *map(urllib.parse.unquote_plus, values)]))
        headers = {"Authorization": f"Bearer {key}"} if key else None
        self._pool = urllib3.PoolManager(headers=headers, maxsize=connections, retries=False)

    def call(self, route: str, body: dict[str, Any] | None, seconds: float) -> Any:
        """Makes one attempt. It raises `Unavailable` if another may succeed, and otherwise `Refused`."""
        timeout = urllib3.Timeout(connect=min(_CONNECT_SECONDS, seconds), read=seconds)
        try:
            reply = self._pool.request("GET" if body is None else "POST", self._url + route, json=body, timeout=timeout)
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(self.without_keys(f"{route} {error}".strip())) from None
        said = f"{route} status {reply.status}: {self.without_keys(reply.data[:8192].decode(errors='replace')):.300}"
        # OpenAI also says 429 when the money has run out, which no wait mends.
        if reply.status >= 500 or (reply.status in (408, 409, 429) and b"insufficient_quota" not in reply.data):
            raise Unavailable(said.strip(), _asked_wait(reply.headers))
        if reply.status != 200:
            needs_key = self._key_variable and reply.status in (401, 403)
            advice = f". Set ${self._key_variable} to its API key" if needs_key else ""
            raise Refused(f"{self.name} refused a request, with {said.strip()}{advice}")
        try:
            return reply.json() if reply.data else None
        except ValueError, RecursionError:
            raise Unavailable(f"the reply is not JSON, with {said.strip()}") from None

    def without_keys(self, text: str) -> str:
        """Hides the API keys in a text, since a server's error may repeat what it was sent."""
        for key in self._keys:
            text = re.sub(rf"(?<![^\W_]){re.escape(key)}(?![^\W_])", HIDDEN, text)
        return text
