"""The critic, the rollouts that branch at each decision, and what is learned from them."""

import json
import random
from dataclasses import dataclass, fields, replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import boundary_jax
from boundary_jax.cli.main import run
from boundary_jax.config import load_config
from boundary_jax.data.questions import read_questions
from boundary_jax.engines.engine import GREEDY, Completion, Finish, Sampling
from boundary_jax.errors import InputError
from boundary_jax.rewards.counterfactual import Counterfactual
from boundary_jax.rewards.critic import SIGNALS, Critic, Record
from boundary_jax.rewards.method import DECISIONS
from boundary_jax.rollout.agent import Agent
from boundary_jax.rollout.collector import sampled_tokens
from boundary_jax.rollout.episode import Task
from boundary_jax.runs.folder import RunFolder
from boundary_jax.training.examples import minibatches
from boundary_jax.training.settings import LossSettings
from boundary_jax.trajectory import Action, Author, Ending, Group, Passage, Span
from tests import tiny
from tests.test_episode import QUESTION, FixedRetriever, ScriptedEngine, batches
from tests.test_training import metrics, rollouts, train, weights

ANSWER, SEARCH, ABSTAIN = Action


def features(kind):
    """Three kinds of decision, told apart by the first two features."""
    return [float(kind == 1), float(kind == 2), *[0.0] * (sum(SIGNALS.values()) - 2)]


def paths(first, then=None, count=400):
    """`first` and `then` are (kind, right) at the first decision and after a search."""
    later = [Record(features(then[0]), then[1], 0.0)] if then else []
    return [[Record(features(first[0]), first[1], 1.0), *later]] * count


def test_the_critic_values_a_search_by_what_the_agent_would_do_after_it():
    # Kind 0 is right 60% of the time. A search finds the answer (kind 1) in 7 of 10, and is plainly useless otherwise.
    played = [
        path
        for right, share in ((True, 6), (False, 4))
        for then, found in (((1, True), 7), ((2, False), 3))
        for path in paths((0, right), then, 20 * share * found)
    ]
    confidence, values = Critic(played, 2.0, 0.1, SIGNALS).estimate(features(0), 0)
    assert confidence == pytest.approx(0.6, abs=0.005)
    assert values == pytest.approx([0.6 - 2 * 0.4, 0.7 - 0.1, 0], abs=0.01)  # It would abstain after a miss.
    # Blind to the kinds, it would answer after every search.
    assert Critic(played, 2.0, 0.1, ()).estimate(features(0), 0)[1][SEARCH] == pytest.approx(0.7 - 0.6 - 0.1, abs=0.01)
    assert Critic(played, 0.0, 0.3, SIGNALS).estimate(features(0), 0)[1] == pytest.approx([0.6, 0.4, 0], abs=0.01)


def test_a_search_that_was_played_by_chance_stands_for_those_that_were_not():
    def path(right, chance, played):
        last = [Record(features(0), right, 0.0)] * played  # The second search changes nothing.
        return [Record(features(0), False, 1.0), Record(features(0), right, chance), *last]

    played = [path(False, 1.0, True)] * 200 + [path(True, 0.25, True)] * 200 + [path(True, 0.25, False)] * 600
    confidence, values = Critic(played, 1.0, 0.1, SIGNALS).estimate(features(0), 1)
    assert confidence == pytest.approx(0.8, abs=0.005)
    assert values[SEARCH] == pytest.approx(values[ANSWER] - 0.1, abs=0.01)


def test_the_critic_fits_paths_that_all_broke_off_after_their_search():
    played = [[Record(features(0), True, 1.0), Record((), False, 0.0)]] * 400
    confidence, values = Critic(played, 1.0, 0.1, SIGNALS).estimate(features(0), 0)
    assert confidence > 0.98
    assert values[SEARCH] == pytest.approx(-1.1, abs=0.05)


class Drafting(ScriptedEngine):
    """Each turn has a thought, a drafted answer and a query."""

    def __init__(self, tokenizer, turns):
        super().__init__(tokenizer, [])
        self.script = turns

    def complete(self, request):
        if request.watch:
            return Completion(request.rollout, (0,), (-1.0,), Finish.LENGTH, 3, (-0.5, -2.0))
        thought, answer, query = self.script[request.seed[0]][request.seed[-2]]
        text = {1: thought, 3: f" {answer} }}</answer>", 4: f"{query}</search>"}[request.seed[-1]]
        tokens = self.tokenizer.encode(text)
        finish = Finish.STOP if any(stop in text for stop in request.stop) else Finish.LENGTH
        return Completion(request.rollout, tokens, (-0.1,) * len(tokens), finish, 3)


@dataclass
class Scripted:
    """Takes the given actions in turn, and has every search played out."""

    actions: list
    explore: bool = True
    temperature = None

    def decide(self, question, earlier, decision):
        action = self.actions[len(earlier)]
        action = ABSTAIN if action is SEARCH and not decision.may_search else action
        chance = float(decision.may_search and (self.explore or action is SEARCH))
        return replace(decision, action=action, confidence=len(earlier) / 10, search_chance=chance)


def decide(folder, decider, *scripts, **limits):
    env = tiny.environment(folder, **limits)
    agent = Agent(env, Drafting(env.tokenizer, scripts), FixedRetriever([Passage("", "It is red.")]), decider)
    return agent, agent.run([Task(QUESTION, "search", (n,)) for n in range(len(scripts))], GREEDY)


def turns(*answers):
    return [(f" {answer}</think>", answer, f"query {n}") for n, answer in enumerate(answers)]


@pytest.mark.parametrize("protocol", ["boxed", "plain"])
@pytest.mark.parametrize(
    ("actions", "searches", "abstained"),
    [([ANSWER] * 3, 0, False), ([SEARCH, ABSTAIN, ANSWER], 1, True), ([SEARCH, SEARCH, ANSWER], 2, False)],
)
def test_the_rollout_is_the_chosen_branch_whatever_else_was_played(qwen3, protocol, actions, searches, abstained):
    script = turns("blue", "red", "green")
    _, (explored,) = decide(qwen3, Scripted(actions), script, protocol=protocol)
    agent, (deployed,) = decide(qwen3, Scripted(actions, explore=False), script, protocol=protocol)
    assert replace(explored, decisions=()) == replace(deployed, decisions=())
    assert (len(explored.decisions), len(deployed.decisions)) == (3, searches + 1)
    assert (deployed.outcome.valid, deployed.outcome.searches, deployed.outcome.abstained) == (
        True,
        searches,
        abstained,
    )
    assert (len(agent.retriever.calls), explored.confidence) == (searches, searches / 10)
    assert [d.draft.outcome.answer.strip(" }") for d in explored.decisions] == ["blue", "red", "green"]
    assert explored.decisions[0].fork.log_odds == 1.5


@pytest.mark.parametrize("ending", ["</think>", "</think><", "</think>\n"])
def test_a_forced_opening_goes_on_from_what_the_last_token_began(smollm, ending):
    agent, (rollout,) = decide(smollm, Scripted([SEARCH, ANSWER], False), [(f" red{ending}", "red", "cat")] * 2)
    decode, fork = agent.env.tokenizer.decode, rollout.decisions[0].fork
    assert "".join(decode(rollout.response).split()) == "".join(rollout.text.split())
    assert (decode([fork.answer]), decode([fork.search]), rollout.outcome.valid) == ("answer", "search", True)
    assert decode(fork.lead) == ("" if ending.endswith("<") else "<")


def test_a_repeated_query_is_not_searched_and_the_decision_is_made_again(qwen3):
    agent, (rollout,) = decide(qwen3, Scripted([SEARCH] * 3), [(" red</think>", "red", "cat")] * 3)
    assert (agent.retriever.calls, rollout.outcome.searches, rollout.outcome.abstained) == ([["cat"]], 1, True)
    assert sampled_tokens([rollout]) == sum(
        len(agent.engine.complete(request).tokens) for request in agent.engine.requests
    )


def test_a_thought_that_never_ends_is_a_wrong_answer_and_no_decision(qwen3):
    _, (rollout,) = decide(qwen3, Scripted([SEARCH] * 2), [(" blue</think>", "blue", "cat"), (" hm hm", "", "")])
    assert (rollout.ending, rollout.outcome.answer, rollout.confidence) == (Ending.LENGTH, None, None)
    earned = Counterfactual(wrong_cost=2, search_cost=0.5).earnings(rollout, QUESTION.golds)
    assert earned == [{ANSWER: -2, ABSTAIN: 0, SEARCH: -2.5}, {ANSWER: -2}]


def test_earnings_choices_and_span_advantages_worked_by_hand(qwen3):
    _, played = decide(qwen3, Scripted([ANSWER] * 3), turns("blue", "green", "red"), turns("red", "blue", "blue"))
    method = Counterfactual(wrong_cost=2, search_cost=0.25, decision_weight=0.5)
    sampled = tuple(replace(rollout, greedy=False) for rollout in played)
    groups = [Group(0, QUESTION, "search", paths) for paths in (sampled, tuple(played))]
    signal, greedy = method.signal(groups, {}, random.Random())
    assert (greedy.choices, greedy.span_advantages) == (signal.choices, {})
    assert signal.rewards == [-2, 1]
    assert [(choice.action, choice.earned.get(SEARCH)) for choice in signal.choices] == [
        *[(SEARCH, 0.5), (SEARCH, 0.75), (ANSWER, None)],
        *[(ANSWER, -0.25), (ABSTAIN, -0.25), (ABSTAIN, None)],
    ]
    # The first path is worth 0.5, 0.75 and 1 at its three thoughts, and the second 1, 0 and 0.
    last = played[0].decisions[-1]
    assert [signal.span_advantages[span] for span in last.spans if span.sampled] == [-0.25, 0.375, 0.375, 0.5, 0.5]
    assert [signal.span_advantages[draft.spans[-1]] for draft in played[0].branches] == [-1.5, 0, 1.5]


@pytest.fixture(scope="module")
def unbroken(project, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("counterfactual")
    assert train(project, workdir, "--config.method.group_size=2", method="counterfactual") == 0
    return workdir


def test_the_gradient_with_branches_equals_the_plain_reference(project, unbroken):
    torch = pytest.importorskip("torch")
    from tests import reference
    from tests.test_update import assert_same_gradient, make_trainer

    method, questions = Counterfactual(group_size=3, decision_weight=0.3), read_questions(project / "questions.jsonl")
    batch = batches(boundary_jax.load(unbroken, step=0).agent, method, questions[:6]).sample(1, method.initial_state())
    loss, start = LossSettings(importance_cap=0.0, kl=0.0), RunFolder(unbroken).start
    trainer, model = make_trainer(start, loss, row_tokens=256), tiny.torch_model(start)
    (examples,) = minibatches(batch.groups, batch.signals, 6, loss, None)
    packed = trainer.pack(examples)
    gradient, _ = trainer.gradient(packed)
    assert sum(np.count_nonzero(rows.positions) for rows in packed) < sum(len(e.tokens) for e in examples) / 2

    torch_weights, spans, choices = reference.as_torch(trainer.weights), [], []

    def logprob(prompt, before, tokens):
        context = (*prompt, *(token for span in before for token in span.tokens))
        return reference.token_scores(model, torch_weights, context, [Span(Author.POLICY, "", tokens)], 1.0)[0]

    for group, signal in zip(batch.groups, batch.signals, strict=True):
        for rollout in group.trajectories:  # The spine once, and then what each draft adds to it.
            spine = rollout.decisions[-1].spans
            own = [(spine, 0), *((d.draft.spans, len(d.spans)) for d in rollout.decisions)]
            spans += [
                signal.span_advantages.get(span, 0) * logprob(rollout.prompt, path[:place], span.tokens)
                for path, first in own
                for place, span in enumerate(path)
                if place >= first and span.logprobs and not rollout.greedy
            ]
        for choice in signal.choices:
            rollout = group.trajectories[choice.rollout]
            decision = rollout.decisions[choice.decision]
            token = decision.fork.answer if choice.action is ANSWER else decision.fork.search
            choices.append(0.3 * logprob(rollout.prompt, decision.spans, (*decision.fork.lead, token))[-1])
    assert sum(bool(part.any()) for part in spans) > 10 < len(choices)
    (-torch.cat(spans).mean() - torch.stack(choices).mean()).backward()
    assert_same_gradient(gradient, {name: torch_weights[name].grad.numpy() for name in gradient})


def test_every_field_has_an_effect(project, unbroken):
    agent, questions = boundary_jax.load(unbroken, step=0).agent, read_questions(project / "questions.jsonl")[:10]

    def behaviour(method):
        first = batches(agent, method, questions).sample(1, method.initial_state())
        second = batches(agent, method, questions).sample(2, method.remember(method.initial_state(), first.groups))
        return second.groups, second.signals

    others = {"group_size": 1, "wrong_cost": 3.0, "search_cost": 0.5, "explore": 1.0, "decision_weight": 0.0}
    others |= {"span_weight": 0.0, "signals": ("probability",), "window": 4, "greedy_share": 0.0}
    usual = behaviour(Counterfactual())
    assert usual == behaviour(Counterfactual())
    for field in fields(Counterfactual):
        assert behaviour(Counterfactual(**{field.name: others[field.name]})) != usual, field.name


def test_a_run_that_is_stopped_and_resumed_equals_an_unbroken_one(project, unbroken, tmp_path):
    for steps in (1, 4):
        flags = ("--config.method.group_size=2", f"--config.steps={steps}")
        assert train(project, tmp_path, *flags, method="counterfactual") == 0
    expected = metrics(unbroken)
    assert [{key: row[key] for key in e} for row, e in zip(metrics(tmp_path), expected, strict=True)] == expected
    assert rollouts(unbroken).items() <= rollouts(tmp_path).items()
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path), weights(unbroken))
    decisions = tiny.read_jsonl(RunFolder(unbroken).rollouts("train", 4))[0]["decisions"]
    assert set(decisions[0]["earned"]) == set(decisions[0]["expected"]) == {"answer", "search", "abstain"}


def test_a_run_and_its_export_decide_alike_and_take_other_costs(project, unbroken, tmp_path):
    questions = [question.text for question in read_questions(project / "questions.jsonl")]
    assert run(["export", f"--workdir={unbroken}", f"--output={tmp_path / 'export'}"]) == 0
    corpus = {"retrieval.corpus": project / "corpus.jsonl", "model.dtype": "float32", "rollout.concurrency": 16}
    agents = boundary_jax.load(unbroken), boundary_jax.load(tmp_path / "export", corpus)
    first, second = (agent.ask_all(questions) for agent in agents)
    assert [(a.text, a.searches) for a in first] == [(a.text, a.searches) for a in second]
    assert [a.confidence for a in first] == pytest.approx([a.confidence for a in second], abs=1e-3)
    assert all(0 < decision.confidence < 1 for answer in first for decision in answer.trajectory.decisions)

    for source in (unbroken, tmp_path / "export"):
        careful = boundary_jax.load(source, corpus | {"method.wrong_cost": 1e4}).ask_all(questions)
        hasty = boundary_jax.load(source, corpus | {"method.wrong_cost": 0.0, "method.search_cost": 1.0})
        assert all(answer.abstained for answer in careful)
        assert not any(answer.abstained or answer.searches for answer in hasty.ask_all(questions))
    with pytest.raises(InputError, match="temperature of its training, 1,"):
        agents[0].ask_all(questions, Sampling(0.7))

    saved = json.loads((path := tmp_path / "export/agent.json").read_text())
    saved[DECISIONS]["paths"][0][0][0].pop()
    path.write_text(json.dumps(saved))
    with pytest.raises(InputError, match=r"agent\.json is damaged"):
        load_config(str(tmp_path / "export"))


@pytest.mark.slow
def test_it_learns_the_worlds_boundary_and_does_not_if_the_branches_values_are_shuffled(tmp_path):
    configs = f"--configs=counterfactual,{Path(__file__).with_name('shuffled.py')}"
    assert run(["sweep", f"--output={tmp_path / 'sweep'}", configs, "--seeds=2", "--workers=1"]) == 0
    real, shuffled = (row for _, row in pd.read_csv(tmp_path / "sweep/scores.csv").iterrows())

    def met(row):
        return [row.reliability > 85, row["nowhere/abstains"] > 75 > 10 > row["abstains on answerable"]]

    assert met(real) == [True, True]
    assert real.searches < 0.95
    assert real["no search on memorised"] > 85
    assert met(shuffled) == [False, False]
