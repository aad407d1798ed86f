import gzip

import pytest

from boundary_jax.data.corpus import read_passages
from boundary_jax.data.questions import batch_at, read_questions, split_questions
from boundary_jax.errors import InputError
from boundary_jax.retrieval.retriever import CachedRetriever
from boundary_jax.rewards.answers import normalize
from boundary_jax.trajectory import Passage, Question
from tests.test_retrieval import ScratchBm25
from tests.tiny import write_jsonl


def question_file(path, texts):
    return str(write_jsonl(path, [{"question": text, "answer": "a"} for text in texts]))


def test_a_file_as_users_save_it_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "mine.jsonl.gz"
    rows = '\ufeff{"Question": " Où? ", "Answer": 1969}\r\n\r\n'
    rows += '{"id": 0, "question": "b", "golden_answers": ["x", ""], "answer_aliases": "NYC"}'
    path.write_bytes(gzip.compress(rows.encode()))
    expected = [Question("mine_0", "Où?", ("1969",), "mine"), Question("0", "b", ("x", "NYC"), "mine")]
    assert read_questions(path) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "b", "golden_answers": []}', "no gold answers"),
        ('{"question": "b", "answer": {"year": "x"}}', "gold answers must be text"),
        ('{"answer": "b"}', "no question"),
        ('{"question": ', "expected one JSON object"),
        (r'{"question": "\ud83d", "answer": "b"}', "half of a surrogate pair"),
        ("[1]", "expected one JSON object"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, line, cause):
    (tmp_path / "q.jsonl").write_text(f'{{"question": "a", "answer": "a"}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"q.jsonl:3: {cause}"):
        read_questions(tmp_path / "q.jsonl")


def test_the_held_out_part_ignores_file_order_and_keeps_rewordings_together(tmp_path):
    texts = [f"who is {n}" for n in range(50)] + [f"Who is {n}?" for n in range(50)]
    train, held = split_questions([question_file(tmp_path / "a.jsonl", texts)], [], held_out=7)
    _, reordered = split_questions([question_file(tmp_path / "b.jsonl", texts[::-1])], [], held_out=7)
    assert (len(train), len(held)) == (86, 14)
    assert not {normalize(q.text) for q in train} & {normalize(q.text) for q in held}
    assert {q.text for q in held} == {q.text for q in reordered}


def test_training_questions_are_kept_out_of_given_validation_data(tmp_path):
    train = question_file(tmp_path / "train.jsonl", ["one", "two"])
    kept, validation = split_questions([train], [question_file(tmp_path / "eval.jsonl", ["Two?", "three"])], 300)
    assert (len(kept), [question.text for question in validation]) == (2, ["three"])


def test_test_questions_are_kept_out_of_training_and_validation(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("boundary_jax.data.questions.log.warning", lambda text, *values: warnings.append(text % values))
    train = question_file(tmp_path / "train.jsonl", [f"q{n}" for n in range(20)])
    test = question_file(tmp_path / "test.jsonl", [f"Q{n}?" for n in range(2, 21)])
    given = question_file(tmp_path / "eval.jsonl", ["q0", "q20", "q21"])
    parts = split_questions([train], [given], 300, [test])
    assert [[question.text for question in part] for part in parts] == [["q0", "q1"], ["q21"]]
    assert warnings == [
        "Leaving 18 questions out of training: they are also in data.test.",
        "Leaving 1 questions out of validation: they are also in data.train.",
        "Leaving 1 questions out of validation: they are also in data.test.",
    ]
    assert sorted(q.text for part in split_questions([train], [], 300, [test]) for q in part) == ["q0", "q1"]
    with pytest.raises(ValueError, match=r"every question of data\.train is also in data\.test"):
        split_questions([train], [], 300, [train])


def test_pitfall_23_each_epoch_visits_every_question_once():
    visits = [question for step in range(1, 8) for question in batch_at(range(7), 3, seed=0, step=step)]
    epochs = [visits[:7], visits[7:14], visits[14:]]
    assert [sorted(epoch) for epoch in epochs] == [list(range(7))] * 3
    assert epochs[0] != epochs[1]
    assert batch_at(range(7), 3, seed=1, step=1) != visits[:3]


def test_bm25_ranks_stems_and_returns_only_hits():
    cats, dogs, both = (Passage("Cats", "They purr."), Passage("Dogs", "They bark."), Passage("Pets", "A cat, a dog."))
    queries = ["purring cat", "bark", "zebra", "the", ""]
    assert ScratchBm25([dogs, both, cats]).search(queries, 5) == [[cats, both], [dogs], [], [], []]


def test_the_cache_asks_once_per_query_and_stays_bounded():
    class Echo:
        def search(self, queries, top_k):
            asked.append(queries)
            return [[Passage(query, "")] for query in queries]

    asked, cache = [], CachedRetriever(Echo(), capacity=2)
    assert [hits[0].title for hits in cache.search(["a", "b", "a", "c"], 1)] == ["a", "b", "a", "c"]
    cache.search(["a", "c"], 1)
    cache.search(["b", "c"], 1)
    assert asked == [["a", "b", "c"], ["b"]]


def test_bm25_finds_real_answers(real_data):
    questions = read_questions(real_data / "qa/nq.jsonl")
    retriever = ScratchBm25(list(read_passages(real_data / "corpus/wiki_singlehop.jsonl.gz")))
    found = retriever.search([question.text for question in questions], 3)
    texts = [f" {normalize(' '.join(f'{p.title} {p.text}' for p in passages))} " for passages in found]
    hits = [any(f" {normalize(gold)} " in text for gold in q.golds) for q, text in zip(questions, texts, strict=True)]
    assert sum(hits) / len(hits) == pytest.approx(0.895, abs=0.01)
