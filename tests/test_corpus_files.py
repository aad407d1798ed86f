"""Corpora in each container and layout, and documents split into passages."""

import csv
import gzip
import io
import json
import tarfile
import tracemalloc

import pytest

from boundary_jax.data.corpus import read_passages
from boundary_jax.data.documents import PASSAGE_WORDS
from boundary_jax.data.sources import source_files
from boundary_jax.errors import InputError
from boundary_jax.trajectory import Passage
from tests.test_question_files import parquet, saved, table
from tests.tiny import read_jsonl, write_jsonl

PASSAGES = [Passage("New York", 'A city, the "Big Apple".'), Passage("Ada", "A name."), Passage('"Heroes"', "A song.")]
ROWS = [{"title": passage.title, "text": passage.text} for passage in PASSAGES]
TITLE_LINES = ['"New York"', "Ada", '"""Heroes"""']
WIKI = "".join(
    json.dumps({"id": str(n), "contents": f"{line}\n{PASSAGES[n].text}"}) + "\n" for n, line in enumerate(TITLE_LINES)
)


def tarred(text):
    file, member = io.BytesIO(), tarfile.TarInfo("data00/wiki_dump.jsonl")
    member.size = len(text.encode())
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


FILES = {
    "wiki.jsonl": WIKI,
    "wiki.jsonl.gz": gzip.compress(WIKI.encode()),
    "tar.jsonl.gz": gzip.compress(tarred(WIKI)),
    "tar.jsonl": tarred(WIKI),
    "psgs.tsv": table([("id", "text", "title"), *((n, p.text, p.title) for n, p in enumerate(PASSAGES))], "\t"),
    "sheet.csv": "Our pages\n\n" + table([("Title", "Body"), *((p.title, p.text) for p in PASSAGES)], ";"),
    "array.json": json.dumps(ROWS, indent=2),
    "rows.parquet": parquet(ROWS),
    "both.json": json.dumps(
        [{"title": p.title, "contents": f'"{p.title}"\n{p.text}'} for p in PASSAGES[:2]] + ROWS[2:]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_passages(tmp_path, name):
    assert list(read_passages(saved(tmp_path, name, FILES[name]))) == PASSAGES


def test_a_first_line_is_a_title_only_where_none_is_given(tmp_path):
    rows = [{"contents": "No title"}, {"title": "T", "contents": "One\nTwo"}, {"contents": "Only a title\n"}]
    expected = [Passage("", "No title"), Passage("T", "One\nTwo"), Passage("Only a title", "")]
    assert list(read_passages(write_jsonl(tmp_path / "corpus.jsonl", rows))) == expected


def test_the_user_chooses_among_columns(tmp_path):
    path = write_jsonl(tmp_path / "c.jsonl", [{"page": "T", "body": "a", "content": "b"}])
    with pytest.raises(InputError, match=r"c\.jsonl:1: each of content, body could be the passage"):
        read_passages(path)
    assert list(read_passages(f"{path}#text=body,title=page")) == [Passage("T", "a")]
    headless = saved(tmp_path, "c.tsv", "1\tSome text\tT\n")
    assert list(read_passages(f"{headless}#text=2,title=3")) == [Passage("T", "Some text")]


BAD_FILES = {
    "null.jsonl": (WIKI + '{"id": "3", "contents": null}', ":4: no passage; contents must be text"),
    "empty.jsonl": (WIKI + '{"id": "3", "contents": " "}', ":4: no passage; contents is empty"),
    "tar.jsonl": (tarred(WIKI + '{"id": "3"}'), "/data00/wiki_dump.jsonl:4: no passage text"),
    "cut.jsonl": (tarred(WIKI)[:600], ": unexpected end of data"),
    "sum.jsonl.gz": (gzip.compress(tarred(WIKI))[:-8] + bytes(8), ": CRC check failed"),
    "headless.tsv": ("1\tSome text\tT\n", ":1: no header names the text column"),
    "blank.md": ("\n", ": it has no text"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_corpus_is_refused_with_its_line_and_cause(tmp_path, name):
    content, cause = BAD_FILES[name]
    with pytest.raises(InputError, match=name + cause):
        list(read_passages(saved(tmp_path, name, content)))


@pytest.mark.parametrize("name", ["tar.jsonl.gz", "array.json", "psgs.tsv"])
def test_a_corpus_is_never_all_in_memory(tmp_path, name):
    rows = [{"title": "T", "text": "word " * 2000}] * 3000
    if name == "tar.jsonl.gz":
        content = gzip.compress(tarred("\n".join(map(json.dumps, rows))), 1)
    else:
        content = (
            json.dumps(rows, indent=1) if name == "array.json" else table([rows[0], *map(dict.values, rows)], "\t")
        )
    path = saved(tmp_path, name, content)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_passages(path)) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < 10e6  # A third of the text.
    finally:
        tracemalloc.stop()


def test_a_folder_of_documents(tmp_path):
    (tmp_path / "deep").mkdir()
    guide = "# The guide\r\n\r\n## Start\r\nRun it.\r\n```\r\n# a comment\r\n```\r\n## Stop\r\nPress\r\nescape.\r\n"
    paths = [saved(tmp_path, "a.MD", guide), saved(tmp_path, "deep/Notes on tea.txt", "\ufeffBoil water.\n")]
    for other in ("logo.png", "package.json", ".draft.md"):
        saved(tmp_path, other, "{}")
    assert source_files(tmp_path, "corpus") == [*paths, tmp_path / "package.json"]
    assert list(read_passages(tmp_path)) == [
        Passage("The guide > Start", "Run it.\n# a comment"),
        Passage("The guide > Stop", "Press escape."),
        Passage("Notes on tea", "Boil water."),
    ]


def test_a_folder_of_shards_is_not_mistaken_for_its_readme(tmp_path):
    saved(tmp_path, "README.md", "# About")
    write_jsonl(tmp_path / "part-1.jsonl", ROWS[1:])
    write_jsonl(tmp_path / "part-0.jsonl", ROWS[:1])
    assert list(read_passages(tmp_path)) == list(read_passages(tmp_path / "part-*")) == PASSAGES


def test_long_text_is_cut_after_sentences_and_none_is_lost(tmp_path):
    prose = " ".join(f"Sentence {n} has just seven words, truly." for n in range(100))
    texts = [passage.text for passage in read_passages(saved(tmp_path, "prose.txt", prose))]
    assert " ".join(texts) == prose
    assert [len(text.split()) for text in texts] == [98] * 7 + [14]
    unspaced = "茶" * 250
    texts = [passage.text for passage in read_passages(saved(tmp_path, "unspaced.txt", unspaced))]
    assert [len(text) for text in texts] == [PASSAGE_WORDS, PASSAGE_WORDS, 50]


def test_every_real_corpus_file(real_data):
    def read(name):
        return [(passage.title, passage.text) for passage in read_passages(real_data / "formats" / name)]

    def split(rows):
        return [(title.strip('"'), text.strip()) for title, text in (row["contents"].split("\n", 1) for row in rows)]

    formats = real_data / "formats"
    assert read("corpus_wiki18.jsonl") == split(read_jsonl(formats / "corpus_wiki18.jsonl"))
    with tarfile.open(formats / "corpus_wiki18_tar_rebuilt.jsonl.gz") as archive:
        assert read("corpus_wiki18_tar_rebuilt.jsonl.gz") == split(map(json.loads, archive.extractfile(archive.next())))
    with (formats / "corpus_dpr_psgs_rebuilt.tsv").open() as file:
        dpr = list(csv.DictReader(file, delimiter="\t"))
    hipporag = json.loads((formats / "corpus_hipporag.json").read_text())
    for name, rows in (("corpus_dpr_psgs_rebuilt.tsv", dpr), ("corpus_hipporag.json", hipporag)):
        assert read(name) == [(row["title"], row["text"].strip()) for row in rows]
