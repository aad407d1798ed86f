"""An agent is a policy in an engine, with its environment, its retriever and perhaps a decider or a player."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from boundary_jax.engines.engine import Engine, Sampling
from boundary_jax.retrieval.retriever import CachedRetriever, Retriever
from boundary_jax.rewards.method import Method, State
from boundary_jax.rollout.environment import Environment
from boundary_jax.rollout.episode import Player, Task
from boundary_jax.rollout.scheduler import Scheduler
from boundary_jax.trajectory import Decider, Trajectory


@dataclass(frozen=True)
class Agent:
    env: Environment
    engine: Engine
    retriever: Retriever
    decider: Decider | None = None  # Without one, the policy's own tokens say when to search and when to abstain.
    player: Player | None = None  # It leads each rollout in the decider's place.

    def following(self, method: Method, state: State, training: bool = False) -> Agent:
        """Returns the agent with the method's decider and player at that state."""
        return replace(self, decider=method.decider(state, training), player=method.player(state, training))

    def scheduler(self, ordered: bool = True) -> Scheduler:
        """Returns a scheduler that takes the engine over. Its prefix cache starts empty and lasts until new weights."""
        if isinstance(self.retriever, CachedRetriever):
            self.retriever.clear()
        return Scheduler(self.env, self.engine, self.retriever, ordered)

    def run(
        self,
        tasks: Sequence[Task],
        sampling: Sampling,
        on_finish: Callable[[Trajectory], object] = lambda _: None,
        scheduler: Scheduler | None = None,
    ) -> list[Trajectory]:
        """Returns one trajectory per task, in order, or raises the first failure.

        Calls that share an idle `scheduler` share its cache, so a branch does not compute its prefix again.
        """
        scheduler = self.scheduler() if scheduler is None else scheduler
        rollouts, finished = [scheduler.add(task, sampling, self.decider, self.player) for task in tasks], {}
        try:
            while scheduler:
                for rollout, result in scheduler.step().items():
                    if isinstance(result, Exception):
                        raise result
                    finished[rollout] = result
                    on_finish(result)
        finally:
            for rollout in rollouts:
                scheduler.cancel(rollout)
        return [finished[rollout] for rollout in rollouts]
