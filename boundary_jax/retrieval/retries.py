"""A search that fails is made again, a few times and ever more slowly. A failure never becomes an empty result."""

import logging
from collections.abc import Callable

import tenacity

from boundary_jax.errors import ServiceError
from boundary_jax.trajectory import Passage

Found = list[list[Passage]]

logger = logging.getLogger(__name__)


class RetrievalError(ServiceError):
    """The server or the tool is down, too slow, or not making sense."""


class Retries:
    def __init__(self, name: str, attempts: int = 6, first_wait: float = 1) -> None:
        """Waits double from `first_wait` seconds. Messages call what is searched by `name`."""
        self.count = 0  # These are the searches that failed and were made again.
        self._name, self._attempts = name, attempts
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(RetrievalError),
            stop=tenacity.stop_after_attempt(attempts),
            wait=tenacity.wait_exponential(first_wait),
            before_sleep=self._note,
            reraise=True,
        )

    def call(self, search: Callable[[list[str], int], Found], queries: list[str], top_k: int) -> Found:
        try:
            return self._retrying(search, queries, top_k)
        except RetrievalError as error:
            raise RetrievalError(f"{self._name} failed {self._attempts} times: {error}") from error.__cause__

    def _note(self, state: tenacity.RetryCallState) -> None:
        self.count += 1
        cause = state.outcome and state.outcome.exception()
        logger.warning("Asking %s again (retry %d so far): %s", self._name, self.count, cause)
