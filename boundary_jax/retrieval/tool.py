"""A user's search tool is retried as a server is."""

import traceback
from collections.abc import Sequence

from boundary_jax.errors import InputError, Unavailable
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.services import Retries
from boundary_jax.trajectory import Passage
from boundary_jax.urls import hide_keys_in


class RetriedTool:
    def __init__(self, tool: Retriever) -> None:
        if not callable(getattr(tool, "search", None)):
            raise InputError(f"the search tool {type(tool).__name__} has no method search(queries, top_k)")
        self._tool, self._retries = tool, Retries(f"the search tool {type(tool).__name__}")

    @property
    def retries(self) -> int:
        return self._retries.count

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return self._retries.call(lambda: self._ask(queries, top_k))

    def _ask(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        try:
            return [list(passages) for passages in self._tool.search(list(queries), top_k)]
        except InputError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]  # It is the tool's own, and not a library's.
            cause = hide_keys_in(f"{type(error).__name__}: {error}")
            raise Unavailable(f"{cause} ({frame.filename}, line {frame.lineno})") from error
