"""These retrievers call out of the package, to a server or a user's tool, and retry a search that fails."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from boundary_jax.data.corpus import origin_of, split_contents
from boundary_jax.errors import InputError, Refused, Unavailable
from boundary_jax.retrieval.retriever import MAX_QUERY_CHARACTERS, Retriever
from boundary_jax.services import PATIENCE, Endpoint, Retries, parse_url
from boundary_jax.tools import retryable
from boundary_jax.trajectory import Passage
from boundary_jax.urls import HIDDEN, QUERY_VARIABLE, hide_keys

_REQUEST_QUERIES = 256  # With this many at a time, one timeout suits any batch.


class RemoteRetriever:
    """This HTTP client calls the /retrieve of Search-R1's server and of `serve`, or the /batch_search of BAPO's."""

    def __init__(self, url: str, patience: float = PATIENCE, timeout: float = 300) -> None:
        """A URL with no path means /retrieve."""
        usage = "the retrieval URL must be like http://HOST:PORT/retrieve, with no user name or password"
        address = parse_url(url, usage, may_have_query=True)
        path, query = (address.path or "").rstrip("/") or "/retrieve", address.query or ""
        if query == HIDDEN and not (query := os.environ.get(QUERY_VARIABLE, "").strip().removeprefix("?")):
            raise InputError(
                f"the query of retrieval.url is never saved, since it may hold a key; set ${QUERY_VARIABLE} to it, "
                "or pass the whole --config.retrieval.url again"
            )
        url = address._replace(path=path, query=query or None).url
        self._endpoint = Endpoint(f"the retriever at {hide_keys(url)}", url)
        self.retries, self._timeout = Retries(self._endpoint.name, patience), timeout
        self._is_bapo = path.endswith("/batch_search")

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        found = []
        for first in range(0, len(queries), _REQUEST_QUERIES):
            batch = [query[:MAX_QUERY_CHARACTERS] for query in queries[first : first + _REQUEST_QUERIES]]
            found += self.retries.call(partial(self._ask, batch, top_k), self._timeout)
        return found

    def _ask(self, queries: list[str], top_k: int) -> list[list[Passage]]:
        if self._is_bapo:
            request = {"query": queries, "top_n": top_k, "return_score": False}
        else:
            request = {"queries": queries, "topk": top_k, "return_scores": True}  # Search-R1's trainer asks so.
        try:
            reply = self._endpoint.call("", request, self._timeout)
        except Refused as error:
            hint = "; the URL should end in /retrieve or /batch_search" * ("status 404" in str(error))
            raise Refused(f"{error}{hint}") from None
        try:
            results = _listed(reply if self._is_bapo else reply["result"])
            found = [[_passage(hit) for hit in _listed(hits)[:top_k]] for hits in results]
        except ValueError, KeyError, TypeError, AttributeError:
            excerpt = self._endpoint.without_keys(f"{reply!a:.8192}")
            raise Unavailable(f"the reply is not a list of passages for each query: {excerpt:.200}") from None
        if len(found) != len(queries):
            raise Unavailable(f"{len(found)} results came back for {len(queries)} queries")
        return found


class RetriedTool:
    def __init__(self, tool: Retriever, patience: float = PATIENCE) -> None:
        if not callable(getattr(tool, "search", None)):
            raise InputError(f"the search tool {type(tool).__name__} has no method search(queries, top_k)")
        self._tool, self.retries = tool, Retries(f"the search tool {type(tool).__name__}", patience)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return self.retries.call(lambda: self._ask(queries, top_k))

    def _ask(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return retryable(lambda: [list(passages) for passages in self._tool.search(list(queries), top_k)])


def _listed(value: Any) -> list:
    if not isinstance(value, list):
        raise TypeError(value)
    return value


def _passage(hit: dict[str, Any]) -> Passage:
    """Reads a hit, which is a row of the server's corpus: `contents` with a title line, or else a title and a text."""
    row = hit.get("document", hit)
    title = (row.get("title") or "").strip()
    title, text = split_contents(row["contents"], title) if "contents" in row else (title, row["text"])
    if not f"{title}{text}".encode().strip():  # Encoding also refuses half a surrogate pair.
        raise ValueError("an empty passage")
    return Passage(title, text.strip(), *origin_of(row))
