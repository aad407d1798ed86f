"""What every framework is given: the same weights, questions, episode, retriever and reward. It imports no JAX."""

import json
import os
import resource
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from boundary_jax.cache import cache_folder
from boundary_jax.config import with_overrides
from boundary_jax.data.questions import batch_at, split_questions
from boundary_jax.engines.engine import Completion, Finish, Request, Sampling
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.protocol import ANSWER_END, PROTOCOLS, SEARCH_END
from boundary_jax.retrieval.retriever import CachedRetriever
from boundary_jax.retrieval.sources import open_index
from boundary_jax.rewards.grpo import formatted_f1
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.environment import Environment
from boundary_jax.rollout.episode import Task
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.settings import resolve
from boundary_jax.trajectory import Author, Question, Trajectory

type Generate = Callable[[Sequence[Request]], Sequence[Sequence[int]]]


class Kind(NamedTuple):
    """With `thought_tokens`, the model has no warm start, and rambles for that long in each of two turns."""

    changes: dict[str, Any]  # They apply to the config of `grpo:small`.
    thought_tokens: int = 0


_LARGER = {"model.name": "HuggingFaceTB/SmolLM2-360M-Instruct", "model.lora_rank": 0, "optimizer.learning_rate": 1e-6}
WORKLOADS = {
    "search": Kind({}),
    "search_kl": Kind({"loss.kl": 0.001}),
    "diverse": Kind({"data.questions_per_step": 4}, 96),
    "short": Kind({"retrieval.max_tokens": 24}, 8),
    "all_weights": Kind({"data.questions_per_step": 2, "retrieval.max_tokens": 64, **_LARGER}, 24),
}


def config_of(name: str, run: RunFolder) -> ConfigDict:
    return with_overrides(run.config(), WORKLOADS[name].changes)


class Workload:
    """`run` is a `grpo:small` run, which holds the config and the warm start."""

    def __init__(self, name: str, run: str, base_model: str) -> None:
        self.config = config = config_of(name, RunFolder(run))
        self._thought_tokens = WORKLOADS[name].thought_tokens
        self.model = Path(base_model) if self._thought_tokens else RunFolder(run).start
        self.group_size, self.context = config.method.group_size, resolve(config).rollout.context_tokens
        self.rollouts = self.group_size * config.data.questions_per_step
        self._questions, _ = split_questions(config.data.train, (), config.validation.held_out)
        index = open_index(corpus=config.retrieval.corpus, index=None, encoder=None, cache=cache_folder())
        self._retriever, limits = CachedRetriever(index), config.rollout
        self.env = Environment(
            Tokenizer(self.model),
            PROTOCOLS[config.prompt.protocol],
            {"search": config.prompt.search},
            limits.max_searches,
            config.retrieval.top_k,
            limits.max_prompt_tokens,
            limits.max_response_tokens,
            limits.max_turn_tokens,
            config.retrieval.max_tokens,
        )
        if self._thought_tokens:
            self.env.tokenizer.end_tokens = frozenset()

    def questions(self, step: int) -> list[Question]:
        return batch_at(self._questions, self.config.data.questions_per_step, self.config.seed, step)

    def sample(self, engine, step: int) -> tuple[list[Trajectory], list[float]]:
        """A step's rollouts, group by group, and their rewards."""
        questions = [question for question in self.questions(step) for _ in range(self.group_size)]
        if self._thought_tokens:
            engine = _Rambling(engine, self.env.tokenizer, questions, self._thought_tokens)
        tasks = [Task(question, "search", (self.config.seed, step, n)) for n, question in enumerate(questions)]
        rollouts = Agent(self.env, engine, self._retriever).run(tasks, Sampling())
        if self._thought_tokens:
            return rollouts, [zlib.crc32(rollout.text.encode()) / 2**32 for rollout in rollouts]
        return rollouts, [formatted_f1(r.outcome, q.golds) for r, q in zip(rollouts, questions, strict=True)]


class _Rambling:
    """Wraps an engine. A rollout thinks, is made to search for its question, and thinks again."""

    def __init__(self, engine, tokenizer: Tokenizer, questions: Sequence[Question], tokens: int) -> None:
        self._engine, self.concurrency, self.reset = engine, engine.concurrency, engine.reset
        self.cancel, self._tokens = engine.cancel, tokens
        self._searches = {n: tokenizer.encode(f"<search>{q.text}{SEARCH_END}") for n, q in enumerate(questions)}

    def submit(self, requests: Sequence[Request]) -> None:
        self._engine.submit([replace(request, max_new_tokens=self._tokens, stop=()) for request in requests])

    def collect(self) -> Iterator[Completion]:
        for done in self._engine.collect():
            if search := self._searches.pop(done.rollout, None):
                unsampled = (np.nan,) * len(search)
                done = replace(
                    done, tokens=done.tokens + search, logprobs=done.logprobs + unsampled, finish=Finish.STOP
                )
            yield done


@dataclass
class LockStep:
    """An engine for a peer, whose `generate(requests)` runs one batch to its end, as its own tool loop would."""

    generate: Generate
    tokenizer: Tokenizer
    concurrency: int

    def reset(self) -> None:
        self._waiting: list[Request] = []

    def cancel(self, rollout: int) -> None:
        self._waiting = [request for request in self._waiting if request.rollout != rollout]

    def submit(self, requests: Sequence[Request]) -> None:
        self._waiting += requests

    def collect(self) -> list[Completion]:
        requests, self._waiting = self._waiting, []
        return list(map(self._cut, requests, self.generate(requests), strict=True))

    def _cut(self, request: Request, tokens: Sequence[int]) -> Completion:
        tokens, finish = tuple(tokens[: request.max_new_tokens]), Finish.LENGTH
        for count, token in enumerate(tokens, start=1):
            tail = self.tokenizer.decode(tokens[max(0, count - 4) : count])
            if token in self.tokenizer.end_tokens or any(stop in tail for stop in request.stop):
                tokens, finish = (
                    tokens[:count],
                    Finish.END_OF_TURN if token in self.tokenizer.end_tokens else Finish.STOP,
                )
                break
        return Completion(request.rollout, tokens, (0.0,) * len(tokens), finish, 0)


def closing_tags(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """[3, V]: the tokens that can stand in each place of a closing tag, so that a peer can stop inside its own loop."""
    texts = [tokenizer.decode([token]) for token in range(vocab_size)]
    names = (SEARCH_END[2:-1], ANSWER_END[2:-1])
    return np.array([(text.endswith("</"), text in names, text.startswith(">")) for text in texts]).T


def loss_mask(rollout: Trajectory) -> list[int]:
    return [int(span.author is Author.POLICY) for span in rollout.spans for _ in span.tokens]


class Stopwatch:
    """A worker's end of the pipe: it waits to be told to step, and then reports on the step."""

    def __init__(self) -> None:
        self._pipe, self.step = os.fdopen(os.dup(1), "w"), 0
        os.dup2(2, 1)  # The peers print.

    def wait(self) -> None:
        print("ready", file=self._pipe, flush=True)
        if not (step := sys.stdin.readline()):
            os._exit(0)
        self.step, self._start = int(step), time.perf_counter()

    def _seconds(self) -> float:
        return time.perf_counter() - self._start

    def sampled(self, rollouts: Sequence[Trajectory], rewards: Sequence[float]) -> None:
        self._facts = {
            "rollout_seconds": self._seconds(),
            "tokens_sampled": sum(sum(loss_mask(rollout)) for rollout in rollouts),
            "tokens_in_rollouts": sum(len(rollout.prompt) + len(rollout.response) for rollout in rollouts),
            "distinct_rollouts": len({rollout.prompt + rollout.response for rollout in rollouts}),
            "reward": float(np.mean(rewards)),
            "searches": float(np.mean([rollout.outcome.searches for rollout in rollouts])),
        }

    def report(self, tokens_computed: int) -> None:
        facts = {"seconds": self._seconds(), **self._facts, "tokens_computed": int(tokens_computed)}
        facts["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(json.dumps(facts), file=self._pipe, flush=True)
