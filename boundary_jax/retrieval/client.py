"""A retriever behind HTTP: the /retrieve of Search-R1's server and of `serve`, or the /batch_search of BAPO's."""

import json
import os
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

import urllib3

from boundary_jax.data.corpus import split_contents
from boundary_jax.errors import InputError
from boundary_jax.retrieval.retries import Retries, RetrievalError
from boundary_jax.retrieval.retriever import MAX_QUERY_CHARACTERS
from boundary_jax.trajectory import Passage
from boundary_jax.urls import HIDDEN, QUERY_VARIABLE, hide_keys

_REQUEST_QUERIES = 256  # So that one timeout suits any batch.
_TRY_AGAIN = (408, 429)  # Any other status below 500 would only be repeated.


class RemoteRetriever:
    def __init__(self, url: str, attempts: int = 6, timeout: float = 300, first_wait: float = 1) -> None:
        """Waits double from `first_wait` seconds. A URL with no path means /retrieve."""
        wrong = InputError("the retrieval URL must be like http://HOST:PORT/retrieve, with no user name or password")
        try:
            address = urllib3.util.parse_url(url)
        except ValueError:
            raise wrong from None  # Its message would repeat the URL.
        if address.scheme not in ("http", "https") or not address.host or address.auth:
            raise wrong
        path, query = (address.path or "").rstrip("/") or "/retrieve", address.query or ""
        if query == HIDDEN and not (query := os.environ.get(QUERY_VARIABLE, "").strip().removeprefix("?")):
            raise InputError(
                f"the query of retrieval.url is never saved, since it may hold a key; set ${QUERY_VARIABLE} to it, "
                "or pass the whole --config.retrieval.url again"
            )
        self._url = address._replace(path=path, query=query or None).url
        self._name = f"the retriever at {hide_keys(self._url)}"
        values = [pair.partition("=")[2] or pair for pair in query.split("&")]
        self._keys = [key for value in values for key in (value, urllib.parse.unquote_plus(value)) if key]
        self._is_bapo = path.endswith("/batch_search")
        self._pool = urllib3.PoolManager(timeout=urllib3.Timeout(connect=min(10, timeout), read=timeout), retries=False)
        self._retries = Retries(self._name, attempts, first_wait)

    @property
    def retries(self) -> int:
        return self._retries.count

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        found = []
        for first in range(0, len(queries), _REQUEST_QUERIES):
            batch = [query[:MAX_QUERY_CHARACTERS] for query in queries[first : first + _REQUEST_QUERIES]]
            found += self._retries.call(self._ask, batch, top_k)
        return found

    def _without_keys(self, text: str) -> str:
        """A server's complaint may repeat what it was sent."""
        for key in self._keys:
            text = re.sub(rf"(?<![^\W_]){re.escape(key)}(?![^\W_])", HIDDEN, text)
        return text

    def _ask(self, queries: list[str], top_k: int) -> list[list[Passage]]:
        if self._is_bapo:
            request = {"query": queries, "top_n": top_k, "return_score": False}
        else:
            request = {"queries": queries, "topk": top_k, "return_scores": True}  # As Search-R1's trainer asks.
        try:
            response = self._pool.request("POST", self._url, json=request)
        except urllib3.exceptions.HTTPError as error:
            raise RetrievalError(self._without_keys(str(error))) from None
        excerpt = self._without_keys(response.data[:8192].decode(errors="replace"))[:200]
        if response.status >= 500 or response.status in _TRY_AGAIN:
            raise RetrievalError(f"status {response.status}: {excerpt}")
        if response.status != 200:
            hint = "; the URL should end in /retrieve or /batch_search" if response.status == 404 else ""
            raise InputError(f"{self._name} refused with status {response.status}: {excerpt}{hint}")
        try:
            reply = json.loads(response.data)
            results = _listed(reply if self._is_bapo else reply["result"])
            found = [[_passage(hit) for hit in _listed(hits)[:top_k]] for hits in results]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise RetrievalError(f"the reply is not a list of passages for each query: {excerpt}") from error
        if len(found) != len(queries):
            raise RetrievalError(f"{len(found)} results came back for {len(queries)} queries")
        return found


def _listed(value: Any) -> list:
    if not isinstance(value, list):
        raise TypeError(value)
    return value


def _passage(hit: dict[str, Any]) -> Passage:
    """Servers pass on the rows of their corpus: `contents` with a title line, or else a title and a text."""
    row = hit.get("document", hit)
    title = (row.get("title") or "").strip()
    title, text = split_contents(row["contents"], title) if "contents" in row else (title, row["text"])
    if not f"{title}{text}".encode().strip():  # Encoding also refuses half a surrogate pair.
        raise ValueError("an empty passage")
    return Passage(title, text.strip())
