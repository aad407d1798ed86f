"""The passage store, BM25, and index folders."""

import gzip
import json
import os
import shutil
import struct
import tempfile
from pathlib import Path

import bm25s
import filelock
import numpy as np
import pytest
import Stemmer

from boundary_jax.cli.main import run
from boundary_jax.data.corpus import read_passages
from boundary_jax.errors import InputError
from boundary_jax.retrieval import bm25, index_folder, sources
from boundary_jax.retrieval.bm25 import Bm25
from boundary_jax.retrieval.index_folder import build_index, open_folder
from boundary_jax.retrieval.retriever import MAX_QUERY_CHARACTERS, CachedRetriever, Hit
from boundary_jax.retrieval.sources import fingerprint, open_retriever
from boundary_jax.retrieval.store import PassageStore, passages_digests, write_store
from boundary_jax.retrieval.words import words as segmented
from boundary_jax.trajectory import Passage

CATS, DOGS, OWLS = Passage("Cats", "Cats purr."), Passage("Big dogs", "Dogs bark at cats."), Passage("", "Owls hoot.")


class ScratchBm25(Bm25):
    """This indexes the passages in a temporary folder, whose memory maps outlive it."""

    def __init__(self, passages):
        with tempfile.TemporaryDirectory() as scratch:
            bm25.write_bm25(passages, Path(scratch))
            super().__init__(passages, Path(scratch))


def write_corpus(path, passages):
    path.write_text("".join(json.dumps({"title": each.title, "text": each.text}) + "\n" for each in passages))
    return str(path)


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus.jsonl", [CATS, DOGS, OWLS])


def opened(cache, **given):
    return open_retriever(**dict.fromkeys(("corpus", "index", "url", "encoder")) | given, cache=cache)


def test_the_store_returns_what_was_written(tmp_path):
    passages = [CATS, Passage("猫\n🙂", ""), Passage("", "a\0b"), OWLS]
    assert write_store(iter(passages), tmp_path) == passages_digests(passages)
    store = PassageStore(tmp_path)
    assert (list(store), store[-1], store[1:3], store[np.int64(0)]) == (passages, OWLS, passages[1:3], CATS)
    assert passages_digests([Passage("ab", "c")]) != passages_digests([Passage("a", "bc")])


def assert_scores_of_bm25s(passages, queries):
    def terms(texts):
        stemmer = Stemmer.Stemmer("english")
        stop_words = set(bm25s.stopwords.STOPWORDS_EN) - {"a"}
        return [stemmer.stemWords([word for word in segmented(text) if word not in stop_words]) for text in texts]

    oracle = bm25s.BM25()
    oracle.index(terms([f"{passage.title}\n{passage.text}" for passage in passages]), show_progress=False)
    for query, hits in zip(terms(queries), ScratchBm25(passages).rank(queries, 10), strict=True):
        scores = oracle.get_scores(query) if query else np.zeros(1)
        assert hits == [Hit(row, scores[row]) for row in np.argsort(-scores, kind="stable")[:10] if scores[row] > 0]


def test_bm25_scores_as_bm25s_does_across_runs_and_merges(monkeypatch):
    monkeypatch.setattr(bm25, "_RUN_PASSAGES", 7)
    monkeypatch.setattr(bm25, "_MERGE_POSTINGS", 20)
    rng = np.random.default_rng(0)
    words = [*bm25s.stopwords.STOPWORDS_EN, "Running", "runs", "run", "ÉTÉ", "x", "1984", "東京", "it's", "zebra"] * 2
    texts = [" ".join(rng.choice([*words, *(f"w{n}" for n in range(60))], rng.integers(12))) for _ in range(300)]
    passages = [Passage("", "the")] * 7 + [Passage(text[:5], text) for text in texts[:200]]
    assert_scores_of_bm25s(passages, [*texts[200:], "zzz 龠龠 00"])


def test_bm25_scores_real_text_as_bm25s_does(real_data):
    questions = [json.loads(line)["question"] for line in (real_data / "qa/nq.jsonl").read_text().splitlines()]
    assert_scores_of_bm25s(list(read_passages(real_data / "corpus/wiki_singlehop.jsonl.gz")), questions[:300])


def test_a_cleared_cache_asks_a_tool_again():
    class Tool:
        def search(self, queries, top_k):
            return [[news.pop()]]

    news, cache = [DOGS, CATS], CachedRetriever(Tool())
    assert cache.search(["news"], 1) == cache.search(["news"], 1) == [[CATS]]
    cache.clear()
    assert cache.search(["news"], 1) == [[DOGS]]


def test_a_long_query_is_cut():
    assert ScratchBm25([CATS, OWLS]).search(["owl".ljust(MAX_QUERY_CHARACTERS) + "cat"], 3) == [[OWLS]]


def test_a_folder_of_format_1_opens(tmp_path):
    """Written from the description in docs/retrieval.md. Later releases must pass this as it stands."""
    files = {
        "passages.utf8": b"CatsThey purr.Hoot.",
        "passages.offsets": struct.pack("<5Q", 0, 4, 14, 14, 19),
        "terms.utf8": b"cathootpurr",
        "terms.offsets": struct.pack("<4Q", 0, 3, 7, 11),
        "terms.spans": struct.pack("<6q", 0, 1, 2, 3, 1, 2),
        "postings.rows": struct.pack("<3i", 0, 0, 1),
        "postings.scores": struct.pack("<3f", 0.25, 0.25, 0.375),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    digest = "fa776b6bf6e11033f8aaeae786d2c61be70e5b280b8b905035ec7cba6ddb0336"
    manifest = {"format_version": 1, "kind": "bm25", "corpus": {"source": "a.jsonl", "passages": 2, "sha256": digest}}
    (tmp_path / "index.json").write_text(json.dumps(manifest | {"files": {n: len(d) for n, d in files.items()}}))
    index = open_folder(tmp_path)
    assert index.rank(["hooting cats purrs"], 3) == [[Hit(0, 0.5), Hit(1, 0.375)]]
    assert list(index.passages) == [Passage("Cats", "They purr."), Passage("", "Hoot.")]
    assert passages_digests(index.passages).sha256 == digest


FORMAT_1 = Path(__file__).parent / "format_1_index"  # Release 0.1.0 built it, and gave the hits in hits.json.


def test_an_index_that_the_first_release_built_searches_as_it_did():
    hits = json.loads((FORMAT_1 / "hits.json").read_text())
    assert open_folder(FORMAT_1).rank(list(hits), 3) == [[Hit(*hit) for hit in found] for found in hits.values()]


def test_an_unfinished_index_of_format_1_is_finished_and_searched_by_one_rule(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "index")
    manifest = json.loads((folder / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps({key: manifest[key] for key in manifest.keys() - {"files"}}))
    build_index(write_corpus(tmp_path / "corpus.jsonl", list(PassageStore(folder))), folder)
    assert open_folder(folder).search(["Vitamin C"], 1)[0][0].title == "Vitamin C"


FOUND_BY = {
    "白鹭镇以出产竹编闻名。": "哪里出产竹编",
    "青岚桥由工匠陆远舟于春天建成。": "青岚桥是谁建成的",
    "東京は日本の首都です。": "日本の首都はどこ",
    "서울은 한국의 수도이다.": "서울",
    "แม่น้ำเจ้าพระยาไหลผ่านกรุงเทพ": "กรุงเทพมีแม่น้ำอะไร",
    "राजा का किला पुराना है": "किला",
    "नीली चिड़िया मीठा गाती है": "नीली चिड़िया",
    "Zola wrote The\u0301re\u0300se Raquin.": "Thérèse",
    "Die Straße ist lang.": "STRASSE",
    "Vitamin C heals.": "Vitamin C",
    "Vitamin A is in fresh carrots.": "Vitamin A",
    "Apollo 7 flew.": "Apollo 7",
    "Apollo 8 flew in December.": "Apollo \uff18",
    "C++ has many templates.": "C++",
    "Moriarty's trade is crime.": "Moriarty",
}


def test_bm25_finds_words_of_any_script_and_length():
    found = ScratchBm25([Passage("", text) for text in FOUND_BY]).search(list(FOUND_BY.values()), 1)
    assert found == [[Passage("", text)] for text in FOUND_BY]


def test_the_index_command_builds_a_folder_that_needs_no_corpus(corpus, tmp_path, capsys):
    assert run(["index", f"--corpus={corpus}", f"--output={tmp_path / 'index'}"]) == 0
    assert "bm25 index of 3 passages" in capsys.readouterr().out
    os.remove(corpus)
    moved = (tmp_path / "index").rename(tmp_path / "moved")
    assert opened(tmp_path, index=str(moved)).search(["cat", "the"], 3) == [[CATS, DOGS], []]


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "index.json", "passages.utf8"])
def test_somebody_elses_folder_is_left_alone(corpus, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text('{"format_version": 1}')
    for output in (tmp_path / "mine", tmp_path / "mine" / name):
        with pytest.raises(InputError, match="use a new or empty folder"):
            build_index(corpus, output)
    assert {path.name: path.read_text() for path in (tmp_path / "mine").iterdir()} == {name: '{"format_version": 1}'}


def test_builds_that_make_no_sense_are_refused(corpus, tmp_path):
    output = tmp_path / "index"
    for arguments, message in [
        ((str(tmp_path / "missing.jsonl"), output), "No such file"),
        ((corpus, output, "bm25", "intfloat/e5-small-v2"), "has no encoder"),
        ((corpus, output, "flat", None, tmp_path / "e5_Flat.index"), "used as it is"),
        ((str(tmp_path), output), "put the index outside"),
    ]:
        with pytest.raises(InputError, match=message):
            build_index(*arguments)
        assert not output.exists()
    build_index(corpus, output)
    with filelock.FileLock(output / ".lock"), pytest.raises(InputError, match="another process"):
        build_index(corpus, output)


def test_a_build_that_met_a_bad_row_can_be_run_again(corpus, tmp_path):
    with open(corpus, "a") as file:
        file.write("{broken\n")
    with pytest.raises(InputError, match=r"corpus\.jsonl:4"):
        build_index(corpus, tmp_path / "index")
    with pytest.raises(InputError, match="unfinished"):
        open_folder(tmp_path / "index")
    assert build_index(write_corpus(tmp_path / "corpus.jsonl", [OWLS]), tmp_path / "index") == 1


def test_pitfall_26_an_index_of_another_corpus_is_refused(corpus, tmp_path):
    folder, reordered = tmp_path / "index", write_corpus(tmp_path / "other.jsonl", [DOGS, CATS, OWLS])
    build_index(corpus, folder)
    with pytest.raises(InputError, match="built from other passages"):
        build_index(reordered, folder)
    with pytest.raises(InputError, match="built from other passages"):
        opened(tmp_path / "cache", index=str(folder), corpus=reordered)
    zipped = tmp_path / "same.jsonl.gz"
    zipped.write_bytes(gzip.compress((tmp_path / "corpus.jsonl").read_bytes()))
    assert opened(tmp_path / "cache", index=str(folder), corpus=str(zipped)).search(["owl"], 1) == [[OWLS]]


def test_a_damaged_or_newer_folder_is_refused(corpus, tmp_path):
    folder = tmp_path / "index"
    build_index(corpus, folder)
    os.truncate(folder / "postings.rows", 4)
    with pytest.raises(InputError, match=r"postings\.rows is missing or damaged"):
        open_folder(folder)
    for text, message in [('{"format_version": 4}', "newer boundary_jax"), ("[", "damaged")]:
        (folder / "index.json").write_text(text)
        with pytest.raises(InputError, match=message):
            open_folder(folder)


def test_a_bare_corpus_is_read_again_only_once_it_changes(corpus, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    os.utime(corpus, (0, 0))
    first = fingerprint(corpus=corpus, index=None, cache=cache)
    assert isinstance(opened(cache, corpus=corpus).passages, PassageStore)
    with monkeypatch.context() as patch:
        for module in (sources, index_folder):
            patch.setattr(module, "read_passages", lambda _: pytest.fail("the corpus was read again"))
        assert opened(cache, corpus=corpus).search(["owl"], 1) == [[OWLS]]
        assert fingerprint(corpus=corpus, index=None, cache=cache) == first
    build_index(corpus, tmp_path / "index")
    assert fingerprint(corpus=None, index=str(tmp_path / "index"), cache=cache) == first

    bats = Passage("", "Bats hoot.")
    write_corpus(tmp_path / "corpus.jsonl", [CATS, DOGS, bats])  # Of the same size.
    assert opened(cache, corpus=corpus).search(["hoot"], 1) == [[bats]]
    assert fingerprint(corpus=corpus, index=None, cache=cache) != first


def test_settings_that_do_not_name_one_retriever_are_refused(corpus, tmp_path):
    for given, message in [
        ({}, "nothing to search"),
        ({"url": "http://127.0.0.1:1", "corpus": corpus}, "either it or them"),
        ({"corpus": corpus, "encoder": "intfloat/e5-small-v2"}, "needs an index"),
        ({"index": corpus}, "give its corpus too"),
        ({"index": corpus, "corpus": corpus}, "not a whole FAISS index"),
        ({"index": str(tmp_path / "missing")}, "No such file"),
        ({"index": str(tmp_path)}, "not an index folder"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(tmp_path / "cache", **given)
