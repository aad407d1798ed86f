"""Globs, folders, benchmarks, the hub and tensorflow-datasets. The hub is a stand-in that the tests start."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from boundary_jax.data.questions import read_questions
from boundary_jax.data.sources import absolute_source, source_files, source_name
from boundary_jax.errors import InputError
from tests.test_question_files import parquet
from tests.tiny import read_jsonl, write_jsonl

FLASHRAG = "RUC-NLPIR/FlashRAG_datasets"
SPLITS = {
    "nq": "train dev test", "triviaqa": "train dev test", "popqa": "test", "hotpotqa": "train dev",
    "2wikimultihopqa": "train dev", "musique": "train dev", "bamboogle": "test",
}  # fmt: skip
SCIQ_SUPPORT = {
    "train": ["Ice melts at 0.0 degrees.  Mr. Celsius\nsaid so.", ""],
    "validation": ["Ice melts at 0.0 degrees. Does steam rise?"],
    "test": [". Rocks sink."],
}
COMMIT = "a" * 40


def rows(text):
    return [{"question": text, "golden_answers": ["a"]}]


def texts(source, use="test"):
    return [question.text for question in read_questions(source, use)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, laid out as FlashRAG's, with a name that would be a glob."""
    root = tmp_path / "sets [1]"
    for name in ("nq/train", "nq/test", "musique/train", "musique/dev"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / f"{name}.jsonl", rows(name))
    monkeypatch.chdir(root)
    return root


def test_a_glob_keeps_each_files_benchmark(folder):
    found = [(question.id, question.source) for question in read_questions("*/train.jsonl")]
    assert found == [("musique_train_0", "musique"), ("nq_train_0", "nq")]


def test_a_folder_gives_the_split_that_suits_the_use(folder):
    assert [texts("nq", "train"), texts("nq"), texts("musique")] == [["nq/train"], ["nq/test"], ["musique/dev"]]
    assert texts("musique#split=validation", "train") == ["musique/dev"]
    with pytest.raises(InputError, match="nq has no validation split; add #split= and one of test, train"):
        texts("nq", "validation")


@pytest.mark.parametrize("source", ["nq/test.jsonl#name=x", "**/t*.jsonl", "musique#split=train", "../sets [1]/nq"])
def test_a_pinned_source_means_the_same_from_anywhere(folder, monkeypatch, source):
    pinned, questions = absolute_source(source, "train"), read_questions(source, "train")
    files = [path.resolve() for path in source_files(source, "train")]
    monkeypatch.chdir(folder.parent)
    assert absolute_source(pinned, "train") == pinned
    assert (read_questions(pinned, "train"), source_files(pinned, "train")) == (questions, files)


def test_a_name_that_exists_is_taken_as_it_is(tmp_path):
    assert texts(write_jsonl(tmp_path / "what? #no=1.jsonl", rows("odd"))) == ["odd"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("data/nq_small.jsonl.gz#answer=gold", "nq_small"),
        ("data/test.csv", "test"),
        ("data/nq/test.jsonl", "nq_test"),
        ("ours/*.jsonl", "ours"),
        ("2Wiki", "2wikimultihopqa"),
        ("nq#split=dev", "nq_dev"),
        ("tfds://trivia_qa/rc:1.1.0", "trivia_qa"),
        ("hf://datasets/akariasai/PopQA#name=pop", "pop"),
    ],
)
def test_names(source, name):
    assert source_name(source) == name


@pytest.mark.parametrize(
    ("source", "use", "cause"),
    [
        ("bamboogle", "train", "bamboogle has no train split"),
        ("hotpotqa", "validation", "hotpotqa has no validation split, and the papers test on its dev"),
        ("hotpotqa#split=test", "test", "choose from train, dev"),
        ("hotpto", "test", "No such file or directory; the benchmarks are nq, triviaqa"),
        ("*.parquet", "test", r"no file matches \*.parquet"),
        ("nq/test.jsonl#split=train", "test", "#split applies to"),
        ("nq/test.jsonl#anwser=x", "test", "after # write KEY=VALUE"),
        ("nq/test.jsonl#answer=1,answer=2", "test", "a choice is repeated"),
        ("hf://nq", "test", "expected hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_source_is_explained(folder, source, use, cause):
    with pytest.raises(InputError, match=cause):
        read_questions(source, use)


class StandInHub(BaseHTTPRequestHandler):
    """Lists and serves the files in `server.repositories`, and records those that are fetched."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api").split("/", 6)
        files = self.server.repositories.get("/".join(parts[2:4]))
        if files is None:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif parts[4] == "tree":
            tree = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            self.reply(200, json.dumps(tree).encode(), {})
        elif (data := files.get(parts[6])) is None:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            self.server.fetched.add(parts[6])
            self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInHub)
    names = [f"{benchmark}/{split}" for benchmark, splits in SPLITS.items() for split in splits.split()]
    shards = ("data/train-00000-of-00002", "data/train-00001-of-00002", "data/validation-00000-of-00001")
    server.fetched = set()
    server.repositories = {
        FLASHRAG: {f"{name}.jsonl": json.dumps(rows(name)[0]).encode() for name in names},
        "lab/PopQA": {f"{name}.parquet": parquet(rows(name[5:16])) for name in shards}
        | {"load.py": b"", "README.md": b""},
        "allenai/sciq": {
            f"data/{split}-00000-of-00001.parquet": parquet(
                [{"question": split, "distractor1": "b", "correct_answer": "a", "support": text} for text in supports]
            )
            for split, supports in SCIQ_SUPPORT.items()
        },
    }
    server.environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def python(folder, environment, *arguments):
    """In a process of its own, since the libraries read their environment when imported."""
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def data_command(folder, environment, *sources):
    """The (benchmark, question) of each row, or else the last line of the error."""
    inputs = [f"--input={source}" for source in sources]
    done = python(folder, environment, "-m", "boundary_jax", "data", *inputs, "--output=out.jsonl")
    if done.returncode:
        return done.stderr.splitlines()[-1]
    return [(row["benchmark"], row["question"]) for row in read_jsonl(folder / "out.jsonl")]


def test_short_names_give_the_papers_test_sets_and_then_need_no_network(hub, tmp_path):
    expected = [(name, f"{name}/{splits.split()[-1]}") for name, splits in SPLITS.items()]
    spellings = ("NQ", "TriviaQA", "PopQA", "HotpotQA", "2WikiMultiHopQA", "MuSiQue", "Bamboogle")
    assert data_command(tmp_path, hub.environment, *spellings) == expected
    assert hub.fetched == {f"{name}.jsonl" for _, name in expected}
    assert data_command(tmp_path, hub.environment | {"HF_HUB_OFFLINE": "1"}, *SPLITS) == expected


def test_short_names_give_training_and_validation_splits(hub, tmp_path):
    code = "from boundary_jax.data.questions import *; "
    code += "print([[q.text for q in part] for part in split_questions(['nq', 'hotpotqa'], ['nq'], 1)])"
    assert python(tmp_path, hub.environment, "-c", code).stdout == "[['nq/train', 'hotpotqa/train'], ['nq/dev']]\n"
    assert absolute_source("nq#name=ours", "train") == f"hf://datasets/{FLASHRAG}/nq/train.jsonl#name=ours"


SCIQ_SCRIPT = """
from boundary_jax.data.corpus import read_passages
from boundary_jax.data.questions import read_questions
from boundary_jax.data.sources import absolute_source

print([(q.text, q.golds, q.source) for use in ("train", "validation", "test") for q in read_questions("SciQ", use)[:1]])
print([(passage.title, passage.text) for passage in read_passages(absolute_source("sciq", "corpus"))])
"""


def test_sciq_gives_questions_and_a_corpus_of_sentences_and_then_needs_no_network(hub, tmp_path):
    questions = [(split, ("a",), "sciq") for split in SCIQ_SUPPORT]
    sentences = ["Ice melts at 0.0 degrees.", "Mr. Celsius said so.", "Does steam rise?", "Rocks sink."]
    for environment in (hub.environment, hub.environment | {"HF_HUB_OFFLINE": "1"}):
        done = python(tmp_path, environment, "-c", SCIQ_SCRIPT)
        assert done.stdout == f"{questions}\n{[('', sentence) for sentence in sentences]}\n", done.stderr


def test_hub_files_globs_and_repositories(hub, tmp_path):
    sources = ["hf://lab/PopQA", "hf://datasets/lab/PopQA@main/data#split=train", f"hf://{FLASHRAG}/[nm]*/dev.jsonl"]
    assert data_command(tmp_path, hub.environment, *sources) == [
        ("popqa", "validation-"), ("popqa", "train-00000"), ("popqa", "train-00001"),
        ("musique", "musique/dev"), ("nq", "nq/dev"),
    ]  # fmt: skip
    assert len(hub.fetched) == 5


@pytest.mark.parametrize("source", ["hf://lab/missing", "hf://lab/PopQA/missing.jsonl"])
def test_what_the_hub_lacks_is_one_line(hub, tmp_path, source):
    error = data_command(tmp_path, hub.environment, source)
    assert error.startswith(f"boundary-jax: error: the hub did not supply {source}: 404")


TFDS_SCRIPT = """
import json, sys
import tensorflow_datasets as tfds
from boundary_jax.data.questions import read_questions

class TinyTrivia(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        text = tfds.features.Text()
        answer = {"value": text, "aliases": tfds.features.Sequence(text)}
        pages = tfds.features.Sequence({"title": text})
        features = tfds.features.FeaturesDict({"question": text, "answer": answer, "entity_pages": pages})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, manager):
        return {split: self._generate_examples(split) for split in ("train", "validation")}

    def _generate_examples(self, split):
        answer = {"value": "Zo\\u00eb", "aliases": ["Zoe"]}
        yield 0, {"question": split, "answer": answer, "entity_pages": [{"title": "T"}]}

print(json.dumps([vars(question) for question in read_questions("tfds://tiny_trivia", "train")]))
assert "tensorflow" not in sys.modules
"""


def test_tensorflow_datasets_prepares_and_reads_without_tensorflow(tmp_path):
    environment = os.environ | {"TFDS_DATA_DIR": str(tmp_path / "tfds")}
    (tmp_path / "build.py").write_text(TFDS_SCRIPT)
    done = python(tmp_path, environment, "build.py")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [
        {
            "id": "tiny_trivia_0",
            "text": "train",
            "golds": ["Zoë", "Zoe"],
            "source": "tiny_trivia",
            "supporting_titles": ["T"],
            "evidence": [],
        }
    ]
    prepared = tmp_path / "tfds/tiny_trivia/1.0.0"
    found = data_command(tmp_path, environment, "tfds://tiny_trivia", f"tfds://{prepared}#split=train")
    assert found == [("tiny_trivia", "validation"), ("tiny_trivia", "train")]
    assert source_files(f"tfds://{prepared}", "train") == list(prepared.glob("*-train.array_record-*"))
    with pytest.raises(InputError, match="has no test split; add #split= and one of train, validation"):
        read_questions(f"tfds://{prepared}#split=test")
    with pytest.raises(InputError, match="tensorflow-datasets did not supply"):
        read_questions(f"tfds://{tmp_path}")


NQ_OPEN_SCRIPT = """
import tensorflow_datasets as tfds
from boundary_jax.data.questions import read_questions

tfds.download.DownloadManager.download = lambda manager, urls: {split: f"{split}.jsonl" for split in urls}
print([(q.source, q.text, q.golds) for q in read_questions("tfds://natural_questions_open")])
"""


def test_tensorflow_datasets_own_builder_of_nq_is_prepared_on_first_use(tmp_path):
    for split in ("train", "validation"):
        write_jsonl(tmp_path / f"{split}.jsonl", [{"question": split, "answer": ["a", "b"]}])
    done = python(tmp_path, os.environ | {"TFDS_DATA_DIR": str(tmp_path / "tfds")}, "-c", NQ_OPEN_SCRIPT)
    assert done.stdout.endswith("[('nq', 'validation', ('a', 'b'))]\n"), done.stderr
