"""`prepare`, against a stand-in for the hub that holds a tiny model, encoder, corpus and index under the real names."""

import gzip
import json
import shutil
from types import SimpleNamespace

import pytest
import safetensors.numpy
import transformers

from boundary_jax.cli.main import run
from boundary_jax.errors import InputError
from boundary_jax.retrieval.index_folder import build_index
from boundary_jax.runs import wiki18
from tests.test_sources import COMMIT, StandInHub, hub, python  # noqa: F401

INDEX = "PeterJinGo/wiki-18-e5-index"


class HubWithModels(StandInHub):
    def do_GET(self):
        if "/revision/" in self.path:
            return self.reply(200, json.dumps({"id": "any", "sha": COMMIT}).encode(), {})
        if not self.path.startswith(("/api/", "/datasets/")):
            self.path = f"/models{self.path}"
        return super().do_GET()

    do_HEAD = do_GET


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def encoder(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    words = json.loads((project / "model" / "config.json").read_text())["vocab_size"]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=words, **sizes)).save_pretrained(folder)
    shutil.copy(project / "model" / "tokenizer.json", folder)
    return folder


@pytest.fixture(scope="module")
def whole(project, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    build_index(str(project / "corpus.jsonl"), folder, "flat", str(encoder))
    return (folder / "index.faiss").read_bytes()


@pytest.fixture
def parts(whole, tmp_path, monkeypatch):
    """The folder of two parts that are already downloaded."""
    monkeypatch.setenv("BOUNDARY_JAX_CACHE", str(tmp_path))
    folder = wiki18.index_file().with_name("parts")
    folder.mkdir(parents=True)
    (folder / "part_aa").write_bytes(whole[:100])
    (folder / "part_ab").write_bytes(whole[100:])
    return folder


def test_it_resumes_and_then_needs_no_network(hub, project, encoder, whole, tmp_path):  # noqa: F811
    hub.RequestHandlerClass = HubWithModels
    hub.repositories |= {
        "lab/policy": files_of(project / "model"),
        "intfloat/e5-base-v2": files_of(encoder),
        "PeterJinGo/wiki-18-corpus": {"wiki-18.jsonl.gz": gzip.compress((project / "corpus.jsonl").read_bytes())},
        INDEX: {"part_aa": whole[:100]},
    }
    cache = tmp_path / "a cache"
    environment, index = hub.environment | {"BOUNDARY_JAX_CACHE": str(cache)}, cache / "wiki-18" / "e5_Flat.index"
    command = ["-m", "boundary_jax", "prepare", "--config=bapo:small", "--config.model.name=lab/policy"]
    command += ["--config.data.train=nq", "--config.data.test=bamboogle", "--output=out.json"]

    stopped = python(tmp_path, environment, *command)
    assert stopped.returncode == 1 and f"the hub did not supply {INDEX}" in stopped.stderr
    assert {"nq/train.jsonl", "bamboogle/test.jsonl", "model.safetensors", "wiki-18.jsonl.gz", "part_aa"} <= hub.fetched
    assert not index.exists()

    hub.repositories[INDEX]["part_ab"] = whole[100:]
    hub.fetched.clear()
    resumed = python(tmp_path, environment, *command)
    assert resumed.returncode == 0, resumed.stderr
    assert f"'--config.retrieval.index={index}'" in resumed.stdout
    assert "part_aa" not in hub.fetched
    assert index.read_bytes() == whole and not index.with_name("parts").exists()
    assert len(list(cache.glob("indexes/passages-*/passages.utf8"))) == 1

    hub.repositories.clear()
    offline = python(tmp_path, environment | {"HF_HUB_OFFLINE": "1"}, *command)
    assert (offline.returncode, offline.stdout) == (0, resumed.stdout)
    prepared = json.loads((tmp_path / "out.json").read_text())
    weights = safetensors.numpy.load_file(f"{prepared['model']}/model.safetensors")
    assert 0 < prepared["trained"] < prepared["parameters"] == sum(weight.size for weight in weights.values())


def test_a_join_that_is_cut_short_leaves_no_index_and_is_done_again(parts, whole, monkeypatch):
    def copy_a_little(source, target, _):
        target.write(source.read(10))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfileobj", copy_a_little)
        wiki18.fetch_index()
    assert not wiki18.index_file().exists()
    wiki18.fetch_index()
    assert wiki18.index_file().read_bytes() == whole


def test_parts_that_do_not_make_an_index_are_refused(parts, whole):
    (parts / "part_ab").write_bytes(whole[100:-4])
    with pytest.raises(InputError, match=r"not a whole FAISS index.*to download its parts again"):
        wiki18.fetch_index()
    assert not wiki18.index_file().exists()


def test_a_disk_too_small_for_the_join_is_refused(parts, whole, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=len(whole) - 1))
    with pytest.raises(InputError, match="set BOUNDARY_JAX_CACHE to a folder on a larger disk"):
        wiki18.fetch_index()


def test_a_config_with_its_own_corpus_gets_that_indexed_and_no_wiki18(project, tmp_path, monkeypatch):
    monkeypatch.setenv("BOUNDARY_JAX_CACHE", str(tmp_path))
    assert run(["prepare", f"--config={project / 'tiny.py'}"]) == 0
    assert len(list(tmp_path.glob("indexes/bm25-*/index.json"))) == 1 and not (tmp_path / "wiki-18").exists()
