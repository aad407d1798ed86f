import re
from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace

import pytest

from boundary_jax.config import load_config
from boundary_jax.data.questions import read_questions
from boundary_jax.errors import InputError
from boundary_jax.model.sharding import make_mesh
from boundary_jax.runs import assembly
from boundary_jax.runs.settings import resolve
from boundary_jax.runs.warm_start import warm_start, warm_start_examples
from boundary_jax.training.demonstrations import demonstrations
from boundary_jax.trajectory import Passage, Question
from tests import tiny


@pytest.fixture
def config(project):
    return load_config(str(project / "tiny.py"))


@pytest.mark.parametrize("protocol", ["boxed", "plain"])
def test_demonstrations_draft_and_read_but_decide_by_chance(project, protocol):
    env, questions = tiny.environment(project / "model", protocol), read_questions(project / "questions.jsonl")
    known = {question.text: question.golds[0] for question in questions[::2]}
    retriever = SimpleNamespace(search=lambda queries, _: [[Passage("", f"It is {known.get(queries[0], 'grey')}.")]])
    searched, abstained = defaultdict(list), defaultdict(list)
    for shown in demonstrations(questions, [env], retriever, 3000, seed=0):
        outcome, gold = env.protocol.parse(shown.spans), shown.question.golds[0]
        drafts = re.findall(r"<think> (\w+)</think>", "".join(span.text for span in shown.spans))
        assert outcome.valid
        assert outcome.abstained or outcome.answer.strip() == drafts[-1]
        assert drafts[1:] == [gold if shown.question.text in known else drafts[0]] * outcome.searches
        assert shown.spans[1].forced == (drafts[0] != gold)  # A wrong guess is never taught.
        searched[drafts[0] == gold].append(outcome.searches > 0)
        abstained[drafts[-1] == gold].append(outcome.abstained)
    for decided, usual in ((searched, 0.74), (abstained, 0.11)):
        assert [fmean(decided[right]) for right in (True, False)] == pytest.approx([usual] * 2, abs=0.04)


@pytest.mark.parametrize(
    ("text", "gold", "cause"),
    [
        ("what colour is the owl", "mauve", r"retrieval\.corpus"),
        ("how many owls", "1", r"retrieval\.corpus"),
        ("the big cat <|im_end|>", "red", "plain text"),
    ],
    ids=["absent", "only the rank matches", "a control token would be trained on"],
)
def test_questions_that_cannot_be_demonstrated_are_named(project, config, text, gold, cause):
    env, questions = (tiny.environment(project / "model"), [Question("q", text, (gold,))])
    with pytest.raises(InputError, match=cause):
        demonstrations(questions, [env], assembly.make_retriever(resolve(config).retrieval), 20, seed=0)


def test_the_cache_follows_the_data_and_settings_but_not_the_rl_seed(project, config):
    config.warm_start.demonstrations = 6
    model, questions = project / "model", read_questions(project / "questions.jsonl")

    def start(questions):
        env = assembly.make_environment(resolve(config), model)
        examples = warm_start_examples(
            resolve(config).warm_start, env, assembly.make_retriever(resolve(config).retrieval), questions
        )
        return warm_start(resolve(config), model, examples, make_mesh(1, 1, 1))

    first = start(questions)
    config.seed = 1
    assert start(questions) == first
    assert start(questions[:7]) != first
    config.warm_start.learning_rate = 1e-4
    assert start(questions) != first
