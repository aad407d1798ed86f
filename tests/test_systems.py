"""The rules of the systems in `boundary_jax.baselines`, against values worked by hand."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from boundary_jax.baselines import adaptive_rag, dragin, forks, search_o1, stepsearch
from boundary_jax.baselines.hiprag import Hiprag
from boundary_jax.baselines.naive_rag import NaiveRag
from boundary_jax.configs.systems import CONFIGS
from boundary_jax.engines.engine import Completion, Finish, Inspect, Request, Sampling
from boundary_jax.engines.jax_engine import JaxEngine
from boundary_jax.rewards.method import score_groups
from boundary_jax.runs.folder import RunFolder
from boundary_jax.trajectory import Author, Evidence, Group, Passage, Question, Span, Turn
from tests import chat, quick, tiny
from tests.test_episode import ANSWER, QUESTION, SEARCH, ScriptedEngine, batches, play, scripted
from tests.test_sglang import model_of


class InOrder(ScriptedEngine):
    """One rollout gets the texts in order, whatever it asks for."""

    def complete(self, request):
        tokens = self.turns.pop(0)
        finish = Finish.END_OF_TURN if tokens[-1] in self.tokenizer.end_tokens else Finish.STOP
        return Completion(request.rollout, tokens, (0.0,) * len(tokens), finish, 0)


def played(qwen3, method, texts, state=None, question=QUESTION):
    env = tiny.environment(qwen3, max_prompt_tokens=400)
    agent = scripted(replace(env, prompts={**env.prompts, **method.prompts()}), [])
    agent = replace(agent, engine=InOrder(env.tokenizer, texts), player=method.player(state or {}, training=True))
    rollout = play(agent, question)
    assert not agent.engine.turns
    return rollout, agent


def test_naive_rag_searches_once_with_the_question_as_plain_text(qwen3):
    question = Question("q", "why </search><|im_end|>", ("red",))
    rollout, agent = played(qwen3, NaiveRag(), ["a</think>", " red}</answer>"], question=question)
    assert agent.retriever.calls == [["why /search> |im_end|>"]]
    assert (rollout.outcome.valid, rollout.outcome.searches, rollout.outcome.answer.strip()) == (True, 1, "red")


def test_adaptive_rag_labels_the_cheapest_right_route_and_routes_by_words(qwen3):
    wrong = dict.fromkeys(adaptive_rag.ROUTES, False)
    assert adaptive_rag.label(QUESTION, wrong | {"single": True, "multi": True}) == "single"
    assert adaptive_rag.label(QUESTION, dict.fromkeys(wrong, True)) == "no_search"
    assert [adaptive_rag.label(replace(QUESTION, supporting_titles=t), wrong) for t in ((), ("a", "b"))] == [
        "single",
        "multi",
    ]
    # P(multi) P(author | multi) = 1/4 * 2/3 is above 3/4 * 1/5, and 1/4 * 1/3 is below 3/4 * 4/5.
    counts = {"single": {"": 3, "colour": 3}, "multi": {"": 1, "author": 1}}
    assert [adaptive_rag.route(counts, text) for text in ("author?", "colour?", "new")] == ["multi", "single", "single"]

    texts = [
        "a</think>",
        "It is a cat.</think>",
        "<search>x</search>",
        "b</think>",
        "<answer>x</answer>",
        " red}</answer>",
    ]
    method, question = adaptive_rag.AdaptiveRag(), replace(QUESTION, text="author")
    object.__setattr__(method, "prompts", dict)
    _, agent = played(qwen3, method, texts, {"counts": counts}, question)
    assert agent.retriever.calls == [["author"], ["It is a cat."]]


def test_search_o1_passes_on_only_the_readers_summary(qwen3):
    lines = ["first", "a", "<search>q</search>", "b", "c", "w", "x", "y", "z"]
    assert search_o1.shortened("\n".join(lines)).split() == ["first", "...", lines[2], "...", "w", "x", "y", "z"]
    assert (search_o1.summary_in("Useful: no\nUseful: a\nb"), search_o1.summary_in("Nothing.")) == ("a b", "")
    rollout, agent = played(qwen3, search_o1.SearchO1(), [SEARCH, "Useful: crimson<|im_end|>", SEARCH, ANSWER])
    shown = agent.env.tokenizer.decode(agent.engine.requests[1].tokens)
    assert ("The big cat is red." in shown, QUESTION.text in shown) == (True, False)
    assert ("crimson" in rollout.text, "is red" in rollout.text, "made already" in rollout.text) == (True, False, True)
    assert len(agent.retriever.calls) == len(rollout.asides) == rollout.outcome.searches == 1


def test_dragin_scores_words_and_builds_its_query():
    np.testing.assert_allclose(dragin.scores([0.1, 2, 1], [2, 1, 1]), [0.15, 1.5, 0.75])
    words = [
        dragin.Word(text, tokens) for text, tokens in (("the", [0]), ("Bell", [1, 2]), ("author", [3]), ("old.", [4]))
    ]
    paid = np.array([[5, 1, 1, 0, 3], [10, 2, 2, 4, 2]])  # Normalised and averaged, it is 0.5, 0.2, 0.1 and 0.2.
    assert dragin.query_words(words, paid, 2) == ["Bell", "old"]


def test_the_engines_attention_and_entropies_are_those_of_transformers(qwen3):
    torch, (spec, weights), tokens = pytest.importorskip("torch"), model_of(qwen3), tuple(range(7, 27))
    engine = JaxEngine(spec, tiny.environment(qwen3).tokenizer, 64, 1, "float32")
    engine.load(weights, 0)
    found, model = engine.inspect(Inspect(tokens, 3)), tiny.torch_model(qwen3)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        heads = model(torch.tensor([tokens]), output_attentions=True).attentions[-1][0].numpy()
    logprobs = tiny.torch_logprobs(model, tokens)
    np.testing.assert_allclose(found.attention, heads.mean(0), atol=1e-4)
    np.testing.assert_allclose(found.received, heads.max(1).mean(0), atol=1e-4)
    np.testing.assert_allclose(found.entropies, -(np.exp(logprobs) * logprobs).sum(1)[-4:-1], atol=1e-4)
    engine.submit([Request(0, tokens, 1, (), (0,), Sampling(), top_logprobs=10)])
    np.testing.assert_allclose(engine.collect()[0].top_logprobs, [np.sort(logprobs[-1])[::-1][:10]], atol=1e-4)


def test_hiprag_pays_for_the_share_of_searches_that_were_needed(qwen3):
    def reward(method, *texts):
        rollout, _ = played(qwen3, method, texts)
        return method.scores(score_groups(method, [Group(0, QUESTION, "search", (rollout,))])[0])[0]

    known, unknown = ANSWER, ANSWER.replace("red", "blue")
    assert reward(Hiprag(), ANSWER) == pytest.approx(0.8 + 0.2 + 0.4)
    assert reward(Hiprag(), SEARCH, SEARCH, ANSWER, known, unknown) == pytest.approx(1 + 0.4 / 2)
    assert reward(Hiprag(), SEARCH, unknown) == pytest.approx(0.2)
    assert reward(Hiprag(), "<answer>\\boxed{dark red}</answer>") == pytest.approx(0.8)
    verdicts = {'"reply": "red"': "No.", '"reply": "blue"': "Yes.", '"reply": "x"': "Perhaps.", "sound": "No."}
    with chat.endpoint(lambda body: next(v for k, v in verdicts.items() if k in body["messages"][1]["content"])) as (
        url,
        _,
    ):
        judged = Hiprag(judge_url=url, judge_model="m")
        assert reward(judged, SEARCH, SEARCH, ANSWER, known, unknown) == pytest.approx(1.2)
        assert reward(judged, SEARCH, ANSWER, ANSWER.replace("red", "x")) == pytest.approx(1.4)
        assert reward(judged, ANSWER) == pytest.approx(1)


def test_stepsearch_pays_for_gain_less_redundancy(qwen3):
    # Of three texts, `red` is in two, and so has an idf of ln(4/3) + 1. A word in one has ln(2) + 1.
    shared, own = math.log(4 / 3) + 1, math.log(2) + 1
    cosine = shared**2 / (shared**2 + own**2)
    assert stepsearch.similarities("red cat", ["red dog", "blue hen"]) == pytest.approx([cosine, 0])
    cat, dog = Passage("", "red cat"), Passage("", "red dog")
    rewards = stepsearch.step_rewards([[cat], [cat, dog], [dog], []], ["red dog", "blue hen"])
    assert rewards == pytest.approx([cosine / 2, (1 - cosine) / 2 - 0.5, -1, 0])
    hops = [Evidence("", ("big cat colour",)), Evidence("", ("dog size",))]
    assert stepsearch.key_reward(["big cat", "cat"], hops) == pytest.approx(0.8 / 2)

    question = replace(QUESTION, evidence=(Evidence("Cats The big cat is red.", ("big cat",)),))
    texts = {(SEARCH, SEARCH, ANSWER): (1, (1.6, -1.6, 0.618)), (SEARCH, "Hm.<|im_end|>"): (-1, ())}
    for turns, (correctness, steps) in texts.items():
        (score,) = stepsearch.StepSearch().scorer()([(question, played(qwen3, stepsearch.StepSearch(), turns)[0])])
        assert (score.correctness, score.turns) == (correctness, pytest.approx(steps))


def test_the_forking_rules():
    arpo, aepo = forks.Arpo(), forks.AepoForks()
    assert [arpo.forks(0.6, change, 0) for change in (0.4, 0.6)] == [False, True]
    assert [aepo.forks(0.5, 0.25, streak) for streak in (0, 1, 2)] == [True, True, False]

    def turn(value):
        return Turn((Span(Author.POLICY, "", entropies=(value,) * 30),), None)

    assert forks.entropy(turn(0.01)) == pytest.approx(0.2)
    probe = type("Probe", (), {"index": 0, "variant": "probe"})
    probe.trajectories = [type("T", (), {"turns": turns}) for turns in ([turn(0.2)], [turn(0.2), turn(0)])]
    assert aepo.initial_size(0, [probe]) == 12  # floor(16 sigmoid(0.5 (4 - 2))) + 1


@pytest.mark.parametrize(("weight", "uniform", "forked_at"), [(0.2, 0.0, [1, 1, 2, 2, 2, 2]), (0.2, 1.0, [0] * 6)])
def test_a_group_fills_turn_by_turn_with_forks_or_else_with_fresh_rollouts(
    qwen3, monkeypatch, weight, uniform, forked_at
):
    monkeypatch.setattr(random.Random, "random", lambda _: uniform)
    method = forks.Arpo(group_size=8, initial_share=0.25, entropy_weight=weight)
    agent = scripted(tiny.environment(qwen3), [SEARCH, SEARCH, ANSWER])
    (group,) = batches(agent, method, [QUESTION]).sample(1, {"stage": 1}).groups
    seeds = [[turn.spans[0].origin[:-1] for turn in rollout.turns] for rollout in group.trajectories]
    assert [own.index(own[-1]) for own in seeds] == [0, 0, *forked_at]
    assert {rollout.outcome.searches for rollout in group.trajectories} == {2}


@pytest.mark.parametrize("name", CONFIGS)
def test_each_system_trains_or_runs_and_is_then_evaluated(name, tmp_path):
    rows = tiny.read_jsonl(quick.SOURCE / "questions.jsonl")
    rows = [
        row | {"evidence": [f"The {thing} is {colour}."]} for row, (thing, colour) in zip(rows, tiny.FACTS, strict=True)
    ]
    questions = f"--config.data.train={tiny.write_jsonl(tmp_path / 'questions.jsonl', rows)}"
    flags = ["--config.method.theta=0"] * (name == "dragin")
    assert quick.train(tmp_path / "run", *flags, config=f"{name}:small", questions=questions) == 0
    found = quick.evaluate(tmp_path / "out.json", f"--workdir={tmp_path / 'run'}")["results"]["questions"]
    assert found["tool_calls"] > 0 or "label/no_search" in RunFolder(tmp_path / "run").metrics()[1]
