"""What a method can plug in: a scorer, prompt variants and greedy draws. And the one retry policy."""

import http.server
import threading
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import tenacity

from boundary_jax.errors import InputError, ServiceError
from boundary_jax.evaluation.evaluator import Evaluator
from boundary_jax.evaluation.metrics import batch_metrics
from boundary_jax.evaluation.records import rollout_records
from boundary_jax.rewards.akbe import Akbe
from boundary_jax.rewards.bapo import Bapo
from boundary_jax.rewards.grpo import Grpo
from boundary_jax.rewards.method import Draw
from boundary_jax.services import Endpoint, Retries
from boundary_jax.training.examples import minibatches
from boundary_jax.training.settings import LossSettings
from boundary_jax.trajectory import Question, Score
from tests import quick, tiny
from tests.test_episode import ANSWER, QUESTION, batches, scripted

QUESTIONS = [QUESTION, Question("hard", "what", ("green",))]


@pytest.mark.parametrize("kind", [Akbe, Bapo])
def test_each_rollout_is_scored_once(qwen3, kind):
    class Counting(kind):
        def correctness(self, outcome, golds):
            calls.append(outcome)
            return super().correctness(outcome, golds)

    calls, agent = [], scripted(tiny.environment(qwen3), [ANSWER])
    batches(agent, Counting(), QUESTIONS).sample(1, {"stage": 2})
    assert len(calls) == len(agent.engine.requests) > 0


def test_a_scorer_gets_a_whole_batch_with_its_questions_in_training_and_evaluation(qwen3):
    class Judged(Grpo):
        def scorer(self):
            def score(rollouts):
                calls.append(Counter(question.id for question, _ in rollouts))
                return [Score(len(question.text), turns=(0.5,)) for question, _ in rollouts]

            return score

    calls, agent, method = [], scripted(tiny.environment(qwen3), [ANSWER]), Judged(group_size=3)
    batch = batches(agent, method, QUESTIONS).sample(1, {"stage": 1})
    _, signals = Evaluator(agent, method, seed=0).evaluate(QUESTIONS)
    assert calls == [{QUESTION.id: 3, "hard": 3}, {QUESTION.id: 1, "hard": 1}]
    assert (batch.signals[1].rewards, signals[1].rewards) == ([4.5, 4.5, 4.5], [4])  # Validation has no step rewards.
    assert next(rollout_records(batch.groups, batch.signals))["turn_scores"] == (0.5,)
    assert Grpo().scores(batch.groups[1]) == [0, 0, 0]  # Another method does not take these scores for its own.


def test_a_scorer_that_loses_a_rollout_is_refused(qwen3):
    class Careless(Grpo):
        def scorer(self):
            return lambda rollouts: [Score(1.0) for _ in rollouts[1:]]

    with pytest.raises(InputError, match="15 scores for 16 rollouts"):
        batches(scripted(tiny.environment(qwen3), [ANSWER]), Careless(), QUESTIONS).sample(1, {"stage": 1})


@dataclass(frozen=True, kw_only=True)
class Hinted(Grpo):
    def prompts(self):
        return {"hinted": "It is a colour. {question}"}

    def request(self, questions, groups, state):
        return [] if groups else [Draw(0, variant, 2) for variant in (True, "no_search", "hinted")]


def test_a_method_draws_under_a_prompt_variant_of_its_own(qwen3, tmp_path):
    env = tiny.environment(qwen3)
    with pytest.raises(InputError, match="no prompt variant is named 'hinted'"):
        batches(scripted(env, [ANSWER]), Hinted(), [QUESTION]).sample(1, {"stage": 1})
    env = replace(env, prompts={**env.prompts, **Hinted().prompts()})
    groups, signals, *_ = batches(scripted(env, [ANSWER]), Hinted(), [QUESTION]).sample(1, {"stage": 1})
    assert [(g.variant, g.search_enabled) for g in groups] == [("search", True), ("no_search", False), ("hinted", True)]
    assert "It is a colour." in env.tokenizer.decode(groups[2].trajectories[0].prompt)
    assert batch_metrics(groups, signals)["hinted/em"] == 1

    assert quick.train(tmp_path, f"--config.method.path={__name__}:Hinted") == 0
    saved = tiny.read_jsonl(tmp_path / "rollouts/train-000001.jsonl")
    assert Counter(row["variant"] for row in saved) == {"search": 2, "no_search": 2, "hinted": 2}


def test_pitfall_15_a_greedy_rollout_is_a_baseline_and_never_enters_the_rl_loss(qwen3):
    class ReMax(Grpo):
        def request(self, questions, groups, state):
            return [] if groups else [Draw(0, "search", 1, greedy=True), Draw(0, "search", 2)]

    agent = scripted(tiny.environment(qwen3), [ANSWER])
    groups, (signal,), *_ = batches(agent, ReMax(), [QUESTION]).sample(1, {"stage": 1})
    assert [request.sampling.top_k for request in agent.engine.requests] == [1, 0, 0]
    signal = replace(signal, rewards=[1, 3, 0], estimator=lambda rewards: [r - rewards[0] + 9 for r in rewards])
    (examples,) = minibatches(groups, [signal], 1, LossSettings(), None)
    assert [set(example.advantage) for example in examples] == [{11}, {8}]


def test_waits_double_and_follow_the_servers_wish_until_patience_ends(monkeypatch):
    class Busy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(429)
            self.send_header("Retry-After", "3" if len(waits) == 2 else "soon")
            self.end_headers()

    waits = []
    monkeypatch.setattr(tenacity.nap.time, "sleep", waits.append)
    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = Endpoint("it", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(ServiceError, match="it stayed unavailable through 5 tries: status 429"):
            Retries("it", patience=5).call(lambda: endpoint.call("", None, 30))
        server.shutdown()
    assert waits == [0.25, 0.5, 3, 2]
