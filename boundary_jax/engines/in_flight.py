"""An engine behind a server gives each request a thread, and collects them here."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from boundary_jax.engines.engine import Completion, Failure, Request

_POLL_SECONDS = 0.05


@dataclass(eq=False)
class Call:
    request: Request
    cancelled: threading.Event = field(default_factory=threading.Event, kw_only=True)


class InFlight[C: Call]:
    def __init__(self) -> None:
        self.calls: dict[int, C] = {}
        self._finished = queue.SimpleQueue[tuple[C, Completion | Failure]]()

    def start(self, call: C, work: Callable[[C], Completion]) -> None:
        def serve() -> None:
            try:
                self._finished.put((call, work(call)))
            except Exception as error:
                self._finished.put((call, Failure(call.request.rollout, error)))

        self.calls[call.request.rollout] = call
        # The thread is a daemon, so that a request which hangs cannot keep the process from ending.
        threading.Thread(target=serve, daemon=True).start()

    def cancel(self, rollout: int) -> C | None:
        if call := self.calls.pop(rollout, None):
            call.cancelled.set()
        return call

    def collect(self) -> list[Completion | Failure]:
        try:
            finished = [self._finished.get(timeout=_POLL_SECONDS)]
        except queue.Empty:
            return []
        finished += [self._finished.get() for _ in range(self._finished.qsize())]
        replies = [reply for call, reply in finished if not call.cancelled.is_set()]
        for reply in replies:
            del self.calls[reply.rollout]
        return replies
