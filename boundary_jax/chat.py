"""This is the client of an OpenAI-compatible chat endpoint, for the judge, the writer and the `openai` engine."""

import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from tqdm import tqdm

from boundary_jax.digests import digest
from boundary_jax.errors import ServiceError
from boundary_jax.services import Endpoint, Retries, parse_url

Messages = Sequence[Mapping[str, Any]]

_SECONDS = 600
_COMMIT_SECONDS = 1  # A commit waits for the disk, so replies that come faster than this share one.


class ChatEndpoint:
    def __init__(self, role: str, url: str, key_variable: str, connections: int = 16) -> None:
        """`url` is the API's root, such as http://HOST:PORT/v1."""
        parse_url(url, f"the {role}'s URL must be like http://HOST:PORT/v1. A key goes in ${key_variable}")
        self.url = f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._role, self._connections = role, connections
        self._endpoint = Endpoint(f"the {role} at {self.url}", self.url, key_variable, connections)
        self._retries = Retries(self._endpoint.name)

    def choice(self, body: dict[str, Any], cancelled: Callable[[], bool] = bool) -> dict[str, Any]:
        """Returns the first choice of the completion, which has a `message`."""
        reply = self._retries.call(lambda: self._endpoint.call("", body, _SECONDS), _SECONDS, cancelled)
        match reply:
            case {"choices": [{"message": dict(message)} as choice, *_]} if message:
                return choice
        said = self._endpoint.without_keys(str(reply))
        raise ServiceError(f"{self._endpoint.name} gave no chat completion: {said:.300}")

    def replies(self, chats: Sequence[Messages], settings: Mapping[str, Any], cache: Path) -> list[str]:
        """Returns a reply to each chat. Each distinct request is sent once, several at a time, and saved in `cache`."""

        def ask(missing: Sequence[Messages], save: Callable[[Messages, str], None]) -> None:
            failures: list[Exception] = []

            def one(chat: Messages) -> tuple[Messages, str] | None:
                """After a failure nothing more is sent, and the replies on their way are still saved."""
                try:
                    if not failures:
                        return chat, str(self.choice({**settings, "messages": chat})["message"].get("content") or "")
                except Exception as error:
                    failures.append(error)
                return None

            with ThreadPool(self._connections) as pool:
                replies = filter(None, pool.imap_unordered(one, missing))
                for pair in tqdm(replies, self._role, len(missing), leave=False, unit="reply", disable=None):
                    save(*pair)
            if failures:
                raise failures[0]

        return cached_replies(chats, lambda chat: [self.url, {**settings, "messages": chat}], ask, cache)


def cached_replies(
    chats: Sequence[Messages],
    identity: Callable[[Messages], object],
    ask: Callable[[Sequence[Messages], Callable[[Messages, str], None]], None],
    cache: Path,
) -> list[str]:
    """Returns the replies from `cache`, after `ask` has saved those that it lacks.

    An error or an interruption loses none, and a kill only those of one second.
    """
    keys = [digest(identity(chat)) for chat in chats]
    cache.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(cache, timeout=60)) as store:
        store.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT)")
        waiting, committed = dict[str, str](), time.monotonic()

        def saved(key: str) -> Any:
            return store.execute("SELECT reply FROM replies WHERE key = ?", (key,)).fetchone()

        def commit() -> None:
            nonlocal committed
            with store:
                store.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?)", waiting.items())
            waiting.clear()
            committed = time.monotonic()

        def save(chat: Messages, reply: str) -> None:
            # JSON can carry half a surrogate pair.
            waiting[digest(identity(chat))] = reply.encode(errors="replace").decode()
            if time.monotonic() - committed >= _COMMIT_SECONDS:
                commit()

        if missing := [chat for key, chat in dict(zip(keys, chats, strict=True)).items() if not saved(key)]:
            try:
                ask(missing, save)
            finally:
                commit()
        return [saved(key)[0] for key in keys]
