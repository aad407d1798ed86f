"""The batcher's thread owns the engine. Questions from any other thread join the batch that it is running."""

import contextlib
import queue
import threading
from concurrent.futures import Future, InvalidStateError

from boundary_jax.engines.engine import GREEDY
from boundary_jax.retrieval.retriever import CachedRetriever
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.episode import Player, Task
from boundary_jax.trajectory import Trajectory

type _Message = tuple[Future[Trajectory], tuple[Task, Player] | None] | None  # It adds, cancels, or ends the thread.


class Batcher:
    def __init__(self, agent: Agent) -> None:
        self._agent, self._scheduler = agent, agent.scheduler(ordered=False)
        self._inbox = queue.SimpleQueue[_Message]()
        self._futures: dict[int, Future[Trajectory]] = {}
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, task: Task, player: Player) -> Future[Trajectory]:
        """Starts a rollout. Cancelling the future takes it out of the batch."""
        future = Future[Trajectory]()
        self._inbox.put((future, (task, player)))
        future.add_done_callback(lambda _: self._inbox.put((future, None)) if future.cancelled() else None)
        return future

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            try:
                while not (self._scheduler and self._inbox.empty()):
                    if not self._scheduler and isinstance(self._agent.retriever, CachedRetriever):
                        self._agent.retriever.clear()  # A server's passages may change while this one is idle.
                    if (message := self._inbox.get()) is None:
                        return
                    self._take(*message)
                finished = self._scheduler.step()
            except Exception as error:  # The engine itself failed, so all that it held is lost.
                finished, self._scheduler = dict.fromkeys(self._futures, error), self._agent.scheduler(ordered=False)
            for rollout, result in finished.items():
                future = self._futures.pop(rollout)
                with contextlib.suppress(InvalidStateError):  # Its client has just hung up.
                    future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)

    def _take(self, future: Future[Trajectory], work: tuple[Task, Player] | None) -> None:
        if work:
            self._futures[self._scheduler.add(work[0], GREEDY, player=work[1])] = future
        elif (rollout := next((n for n, held in self._futures.items() if held is future), None)) is not None:
            del self._futures[rollout]
            self._scheduler.cancel(rollout)
