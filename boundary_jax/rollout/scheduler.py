"""The scheduler is an open batch: rollouts join, advance and leave one by one, on one engine and one retriever."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from boundary_jax.engines.engine import Engine, Failure, Inspect, Request, Sampling
from boundary_jax.errors import InputError
from boundary_jax.protocol import Call
from boundary_jax.retrieval.retriever import Retriever
from boundary_jax.rollout.deciding import play_deciding
from boundary_jax.rollout.environment import Environment
from boundary_jax.rollout.episode import Coroutine, Episode, Player, Task
from boundary_jax.services import PATIENCE, Retries
from boundary_jax.trajectory import Decider, Trajectory

Finished = dict[int, Trajectory | Exception]

_WAITING_SHARE = 0.25  # An ordered scheduler stops for a search once this share of its rollouts wait for one.
_POLL_SECONDS = 0.05
_FAILURES_OF_ALL = 3  # If this many queries fail alone before any succeeds, the fault is the retriever's.


def play(episode: Episode, decider: Decider | None, player: Player | None) -> Coroutine[Trajectory]:
    return player(episode) if player else play_deciding(episode, decider) if decider else episode.play()


class Scheduler:
    """One thread at a time may use it. Searches and tools run in another, in batches, while the engine decodes.

    If `ordered`, a search's results are taken at a point that the clock does not decide, so that a run on the JAX
    engine repeats exactly. Otherwise they are taken as soon as they are there, and a query that fails a batch fails
    only its own rollout.
    """

    def __init__(self, env: Environment, engine: Engine, retriever: Retriever, ordered: bool = True) -> None:
        self._env, self._engine, self._retriever, self._ordered = env, engine, retriever, ordered
        self._ids = itertools.count()
        self._waiting: dict[int, Coroutine[Trajectory]] = {}
        self._live: dict[int, Coroutine[Trajectory]] = {}
        self._requests: dict[int, Request] = {}  # The engine has not been given these yet.
        self._decoding: set[int] = set()
        self._queries: dict[int, str | Call] = {}  # The retriever and the tools have not been given these yet.
        self._call: tuple[list[int], Future[list[Any]]] | None = None
        self._finished: Finished = {}
        self._retries = {name: Retries(f"the tool {name}", PATIENCE * ordered) for name in env.tools}
        engine.reset()

    def __len__(self) -> int:
        """Counts the rollouts that have been added and have not yet been returned or cancelled."""
        return len(self._waiting) + len(self._live)

    def add(self, task: Task, sampling: Sampling, decider: Decider | None = None, player: Player | None = None) -> int:
        """Returns the rollout's id. A task that branches from a prefix or an opening has no decider and no player."""
        episode = Episode(self._env, task, replace(sampling, top_k=1) if task.greedy else sampling, next(self._ids))
        branches = task.prefix or task.opening
        self._waiting[episode.rollout] = episode.play() if branches else play(episode, decider, player)
        return episode.rollout

    def cancel(self, rollout: int) -> None:
        for held in (self._waiting, self._live, self._requests, self._queries):
            held.pop(rollout, None)
        if rollout in self._decoding:
            self._decoding.remove(rollout)
            self._engine.cancel(rollout)

    def step(self) -> Finished:
        """Advances the rollouts, and returns those that ended. A failed one gives its error, and spoils no other."""
        for rollout in list(itertools.islice(self._waiting, self._engine.concurrency - len(self._live))):
            self._live[rollout] = self._waiting.pop(rollout)
            self._resume({rollout: None})
        if self._requests:
            self._engine.submit(list(self._requests.values()))
            self._decoding.update(self._requests)
            self._requests = {}
        if self._decoding:
            replies = {reply.rollout: reply for reply in self._engine.collect()}
            self._decoding -= replies.keys()
            self._resume({n: r.error if isinstance(r, Failure) else r for n, r in replies.items()})
        self._advance_searches()
        finished, self._finished = self._finished, {}
        return finished

    def _resume(self, replies: Mapping[int, Any]) -> None:
        """Each rollout goes on until it next needs the engine or the retriever."""
        for rollout, reply in replies.items():
            if not (coroutine := self._live.get(rollout)):
                continue
            try:
                need = coroutine.throw(reply) if isinstance(reply, Exception) else coroutine.send(reply)
                while isinstance(need, Inspect):
                    need = coroutine.send(self._inspect(need))
            except Exception as end:
                self._finished[rollout] = end.value if isinstance(end, StopIteration) else end
                del self._live[rollout]
                continue
            if isinstance(need, Request):
                self._requests[rollout] = need
            else:
                self._queries[rollout] = need

    def _inspect(self, need: Inspect) -> object:
        if not hasattr(self._engine, "inspect"):
            raise InputError("this method reads attention weights, which only rollout.engine=jax gives")
        return self._engine.inspect(need)

    def _advance_searches(self) -> None:
        if self._call and self._is_due(self._call[1]):
            (rollouts, future), self._call = self._call, None
            error = future.exception()
            self._resume(dict(zip(rollouts, [error] * len(rollouts) if error else future.result(), strict=True)))
        if self._queries and not self._call:
            self._call = list(self._queries), Future()
            # The thread is a daemon, so that a search which hangs cannot keep the process from ending.
            threading.Thread(
                target=self._answer, args=(list(self._queries.values()), self._call[1]), daemon=True
            ).start()
            self._queries = {}

    def _is_due(self, future: Future) -> bool:
        busy = len(self._decoding) + len(self._requests)
        if self._ordered:
            return busy <= (1 - _WAITING_SHARE) * len(self._live)
        return bool(wait([future], 0 if busy else _POLL_SECONDS).done)

    def _answer(self, needs: list[str | Call], future: Future) -> None:
        try:
            found = iter(self._search([need for need in needs if isinstance(need, str)]))
            future.set_result([next(found) if isinstance(need, str) else self._run_tool(need) for need in needs])
        except BaseException as error:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(f"a search raised {error!r}"))

    def _search(self, queries: list[str]) -> Sequence[object]:
        """Returns each query's passages, or its error."""
        try:
            return self._retriever.search(queries, self._env.top_k) if queries else []
        except Exception as error:
            if self._ordered or len(queries) == 1:
                return [error] * len(queries)
        found: list[object] = []
        for query in queries:
            is_down = len(found) >= _FAILURES_OF_ALL and all(isinstance(result, Exception) for result in found)
            found += found[-1:] if is_down else self._search([query])
        return found

    def _run_tool(self, call: Call) -> str | Exception:
        try:
            return self._env.tools[call.tool].run(call.arguments, self._retries[call.tool])
        except Exception as error:
            if self._ordered:
                raise  # The batch is lost, so the other calls need not each wait as long.
            return error
