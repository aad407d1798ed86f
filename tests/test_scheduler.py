"""The open scheduler, and rollouts that branch from a saved state."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import boundary_jax
from boundary_jax import schema
from boundary_jax.data.questions import read_questions
from boundary_jax.engines.cached_model import CachedModel
from boundary_jax.engines.engine import GREEDY, Failure, Sampling
from boundary_jax.errors import InputError, ServiceError
from boundary_jax.rewards.advantages import center
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.rewards.method import Draw, Signal
from boundary_jax.rollout import collector
from boundary_jax.rollout.episode import Task
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.policy import load_agent
from boundary_jax.runs.settings import resolve
from boundary_jax.training.examples import minibatches
from boundary_jax.training.packing import pack
from boundary_jax.training.settings import LossSettings
from boundary_jax.trajectory import Author, Ending, Group, Question, Trajectory
from tests import tiny
from tests.test_episode import ANSWER, QUESTION, SEARCH, batches, play, scripted


def drain(scheduler):
    finished = {}
    while scheduler:
        finished |= scheduler.step()
    return finished


def test_rollouts_join_and_leave_one_by_one_with_their_own_sampling(qwen3):
    agent = scripted(tiny.environment(qwen3), [SEARCH, ANSWER])
    scheduler = agent.scheduler()
    first, dropped = (scheduler.add(Task(QUESTION, "search", (n,)), GREEDY) for n in range(2))
    assert scheduler.step() == {}
    scheduler.cancel(dropped)  # While its search is under way.
    late = scheduler.add(Task(QUESTION, "search", (2,)), Sampling(0.5))
    finished = drain(scheduler)
    assert {name: rollout.outcome.answer for name, rollout in finished.items()} == {first: "red", late: "red"}
    seen = [(request.rollout, request.sampling.temperature) for request in agent.engine.requests]
    assert sorted(seen) == [(first, 0), (first, 0), (dropped, 0), (late, 0.5), (late, 0.5)]


def test_a_failure_ends_only_its_own_rollout(qwen3, monkeypatch):
    agent = scripted(tiny.environment(qwen3), [SEARCH, ANSWER])
    complete, down = agent.engine.complete, ServiceError("down")
    monkeypatch.setattr(agent.engine, "complete", lambda r: Failure(1, down) if r.rollout == 1 else complete(r))
    scheduler = agent.scheduler()
    for question in (QUESTION, QUESTION, Question("long", "why " * 200, ())):
        scheduler.add(Task(question, "search", (0,)), GREEDY)
    finished = drain(scheduler)
    assert (finished[0].outcome.answer, finished[1], type(finished[2])) == ("red", down, InputError)

    monkeypatch.setattr(agent.retriever, "search", lambda *_: 1 / 0)
    searching, recalling = (scheduler.add(Task(QUESTION, search, (0,)), GREEDY) for search in ("search", "no_search"))
    finished = drain(scheduler)
    assert (type(finished[searching]), type(finished[recalling])) == (ZeroDivisionError, Trajectory)


@pytest.mark.parametrize("ordered", [True, False])
def test_decoding_goes_on_while_a_search_waits(qwen3, monkeypatch, ordered):
    agent = scripted(tiny.environment(qwen3), [SEARCH, ANSWER], concurrency=8)
    release, search = threading.Event(), agent.retriever.search
    monkeypatch.setattr(agent.retriever, "search", lambda *args: release.wait(20) and search(*args))
    scheduler = agent.scheduler(ordered)
    scheduler.add(Task(QUESTION, "search", (0,)), GREEDY)
    scheduler.step()
    others = [scheduler.add(Task(QUESTION, "no_search", (n,)), GREEDY) for n in range(7)]
    monkeypatch.setattr(agent.engine, "collect", lambda: [agent.engine.complete(agent.engine.pending.pop(0))])
    assert [name for _ in range(3) for name in scheduler.step()] == others[:3]
    assert not agent.retriever.calls
    release.set()
    assert drain(scheduler)[0].outcome.searches == 1


def test_a_step_makes_a_tenth_as_many_calls_as_queries_and_decodes_meanwhile(trained, monkeypatch):
    """The retriever is as slow as one can be: it answers only once the scheduler has stopped to wait for it."""
    run = RunFolder(trained)
    config = run.config()
    config.rollout.concurrency = schema.Rollout().concurrency
    agent, _ = load_agent(resolve(config), run)
    awaited, decodes, lots, calls = threading.Semaphore(0), [], [], []
    decode, look_up, search = agent.engine.collect, agent.retriever.search, agent.retriever.retriever.search

    class Awaited(Future):
        def exception(self):
            awaited.release()
            return super().exception()

    def slowly(queries, top_k):
        before = len(decodes)
        assert awaited.acquire(timeout=300)
        lots.append((len(queries), len(decodes) - before))
        return look_up(queries, top_k)

    monkeypatch.setattr("boundary_jax.rollout.scheduler.Future", Awaited)
    monkeypatch.setattr(agent.engine, "collect", lambda: decodes.append(1) or decode())
    monkeypatch.setattr(agent.retriever, "search", slowly)
    monkeypatch.setattr(agent.retriever.retriever, "search", lambda *args: calls.append(1) or search(*args))
    questions = read_questions(config.data.train[0])[:16]
    replace(batches(agent, Grpo(group_size=8), questions), temperature=0.5).sample(1, {"stage": 1})
    queries, meanwhile = map(sum, zip(*lots, strict=True))
    assert 0 < len(calls) <= queries / 10
    assert len(lots) <= queries / 4  # This many calls would be made if no query were ever repeated.
    assert meanwhile >= len(lots)


def test_stragglers_are_the_last_tenth_of_a_lot(qwen3, trained, monkeypatch):
    agent = scripted(tiny.environment(qwen3), [ANSWER])
    clock = iter([*range(18), 30, 57])
    monkeypatch.setattr(collector, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert batches(agent, Grpo(group_size=20), [QUESTION]).sample(1, {"stage": 1}).straggler_seconds == 57 - 17
    assert all("seconds/stragglers" in row for row in RunFolder(trained).metrics()[1:])


def test_a_branch_continues_the_exact_ids_and_its_opening_carries_no_loss(qwen3):
    env = tiny.environment(qwen3)
    parent = play(scripted(env, [SEARCH, ANSWER]))
    agent = scripted(env, ["unused", "small cat</search>", ANSWER])
    opening = "<think>again</think><search>"
    (branch,) = agent.run([Task(QUESTION, "search", (1,), parent.spans[:2], opening)], GREEDY)
    shared = parent.prompt + parent.spans[0].tokens + parent.spans[1].tokens
    assert agent.engine.requests[0].tokens == shared + env.tokenizer.encode(opening)
    assert agent.retriever.calls == [["small cat"]]
    assert (branch.outcome.valid, branch.outcome.searches, branch.ending) == (True, 2, Ending.ANSWER)
    assert [span.sampled for span in branch.spans] == [True, False, False, True, False, True]

    # The searches of the prefix count towards the limit.
    agent = scripted(replace(env, max_searches=1), [SEARCH] * 2)
    assert agent.run([Task(QUESTION, "search", (1,), parent.spans[:2])], GREEDY)[0].ending is Ending.BUDGET


def test_a_branch_that_cannot_start_says_why(qwen3):
    env = tiny.environment(qwen3)
    agent = scripted(env, [SEARCH, ANSWER])
    for prefix, cause in (
        (play(agent).spans[:1], "end of a turn"),
        (tuple(env.protocol.split("<think>")), "no tokens"),
    ):
        with pytest.raises(InputError, match=cause):
            agent.run([Task(QUESTION, "search", (0,), prefix)], GREEDY)
    (rollout,) = agent.run([Task(QUESTION, "search", (0,), opening="long " * 300)], GREEDY)
    assert (rollout.ending, rollout.response) == (Ending.LENGTH, ())


class Forking(Grpo):
    """Samples one rollout, and two more from just after its search."""

    def request(self, questions, groups, state):
        if not groups:
            return [Draw(0, True, 1, opening="<think> red</think><search>")]
        spans = groups[0].trajectories[0].spans
        cut = 1 + [span.author for span in spans].index(Author.SEARCH)
        return [Draw(0, True, 2, prefix=spans[:cut])] if len(groups[0].trajectories) == 1 else []


def test_branches_share_their_prefix_in_the_cache_the_rows_and_the_loss(trained, monkeypatch):
    computed, forward = [], CachedModel.forward
    monkeypatch.setattr(
        CachedModel, "forward", lambda self, c: computed.extend(c.slots[c.slots > 0]) or forward(self, c)
    )
    forking = batches(boundary_jax.load(trained).agent, Forking(), [QUESTION])
    batch = replace(forking, temperature=0.3).sample(1, {"stage": 1})
    (group,) = batch.groups
    query, ends = group.trajectories[0].spans[1], [rollout.spans[3:] for rollout in group.trajectories]
    own = [sum(len(span.logprobs) for span in spans) for spans in ends]
    assert batch.sampled_tokens == len(query.tokens) + sum(own)
    prefix = len(group.trajectories[0].prompt) + sum(len(span.tokens) for span in group.trajectories[0].spans[:3])
    assert len(set(computed)) <= prefix + sum(len(span.tokens) for spans in ends for span in spans)
    assert len(computed) - len(set(computed)) < prefix / 2  # A turn's first step may redo one token, for its logits.

    # Beside a fourth, unrelated rollout, the shared query has the mean advantage of its three branches.
    (other,) = boundary_jax.load(trained).agent.run([Task(QUESTION, "search", (9,))], Sampling())
    group = replace(group, trajectories=(*group.trajectories, other))
    (examples,) = minibatches([group], [Signal([3, 2, 1, -2], estimator=center)], 1, LossSettings(), None)
    expected = [1] * len(query.tokens) + [2] * own[0] + [1] * own[1]  # The third's own tokens have none.
    expected += [-3] * sum(len(span.logprobs) for span in other.spans)
    assert np.concatenate([example.advantage for example in examples]).tolist() == expected
    (rows,) = pack(examples[:2], 512, 1)
    assert np.count_nonzero(rows.positions) < len(examples[0].tokens) + len(examples[1].tokens) - prefix


def test_a_method_can_give_each_span_its_own_advantage(qwen3):
    rollout = replace(play(scripted(tiny.environment(qwen3), [SEARCH, ANSWER])), greedy=False)
    searching, _, answering = rollout.spans
    signal = Signal([1.0], span_advantages={searching: 0.5, answering: -2.0})
    ((example,),) = minibatches([Group(0, QUESTION, True, (rollout,))], [signal], 1, LossSettings(), None)
    assert example.advantage.tolist() == [0.5] * len(searching.tokens) + [-2.0] * len(answering.tokens)
    assert example.rl_weight == 1 / example.loss_tokens


def test_centred_advantages_keep_the_size_of_a_cost():
    rewards = [1.0, 0.9]
    assert Signal(rewards).advantages == pytest.approx([0.707, -0.707], abs=1e-3)
    assert Signal(rewards, estimator=center).advantages == pytest.approx([0.05, -0.05])
    assert center([0.1] * 3) == [0, 0, 0]
