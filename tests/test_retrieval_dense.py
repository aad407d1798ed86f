"""E5 vectors in FAISS, with the real e5-small-v2."""

import functools
import itertools
import json
import shutil
from types import SimpleNamespace

import faiss
import numpy as np
import pynvml
import pytest
import safetensors.numpy

from boundary_jax.cli.main import run
from boundary_jax.errors import InputError
from boundary_jax.model.huggingface import find_model
from boundary_jax.retrieval import dense, sources, vectors
from boundary_jax.retrieval.index_folder import build_index, open_folder
from boundary_jax.retrieval.retriever import EXACT_VARIABLE
from boundary_jax.retrieval.sources import fingerprint, open_index
from boundary_jax.retrieval.vectors import shard_over_gpus
from boundary_jax.trajectory import Passage
from tests.quick import contents
from tests.test_retrieval import write_corpus
from tests.test_server import ask_at_once, serving

SMALL = "intfloat/e5-small-v2"
ANIMALS = ("Cats", "Dogs", "Owls", "Whales", "Bees", "Camels", "Frogs", "Horses")
FACTS = ("eat at dawn", "sleep in winter", "travel north", "fear fire", "live long")
PASSAGES = [Passage(animal, f"They {fact}.") for animal, fact in itertools.product(ANIMALS, FACTS)]
GIB = 1 << 30


@pytest.fixture(scope="module", autouse=True)
def load_each_encoder_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "Encoder", functools.cache(dense.Encoder))
        yield


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "animals.jsonl", PASSAGES)


@pytest.fixture(scope="module")
def flat(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat")
    assert run(["index", f"--corpus={corpus}", f"--output={folder}", "--kind=flat", f"--encoder={SMALL}"]) == 0
    return folder


def stored(folder):
    return faiss.read_index(str(folder / "index.faiss")).reconstruct_n(0, len(PASSAGES))


def faiss_file(path, rows, kind=faiss.IndexFlatIP):
    index = kind(rows.shape[1])
    index.add(rows)
    faiss.write_index(index, str(path))
    return path


def test_a_flat_index_finds_meaning_and_is_the_file_that_faiss_writes(flat, tmp_path):
    index = open_folder(flat)
    best, everything = index.search(["which insect is afraid of flames", ""], 100)
    assert best[0] == Passage("Bees", "They fear fire.")
    assert len(everything) == len(PASSAGES) and index.search([], 3) == []
    assert (flat / "index.faiss").read_bytes() == faiss_file(tmp_path / "theirs", stored(flat)).read_bytes()


def test_the_encoder_has_the_identity_that_saved_indexes_hold(flat):
    assert json.loads((flat / "index.json").read_text())["encoder"] == {
        "name": SMALL,
        "sha256": "6cd41896bb554bdbee3a1f05497c450b2729129e72598bad5eee4d3bd40d4d9e",
        "query_prefix": "query: ",
        "passage_prefix": "passage: ",
    }


@pytest.mark.parametrize(("kind", "made"), [("ivf", faiss.IndexIVFScalarQuantizer), ("hnsw", faiss.IndexHNSWFlat)])
def test_pitfall_24_a_smaller_or_faster_index_is_made_from_existing_vectors(corpus, flat, tmp_path, kind, made):
    build_index(corpus, tmp_path, kind, SMALL, flat / "index.faiss")
    index, queries = open_folder(tmp_path), ["do owls hibernate", "lifespan of a camel", "when do dogs feed"]
    assert isinstance(index.vectors, made) and (kind == "ivf" or index.vectors.hnsw.efSearch == 128)
    assert index.search(queries, 1) == open_folder(flat).search(queries, 1)
    assert len({fingerprint(corpus=None, index=str(folder), cache=tmp_path) for folder in (flat, tmp_path)}) == 2


@pytest.mark.parametrize("bare_file", [False, True])
def test_a_large_flat_index_on_a_cpu_is_searched_through_an_ivf_copy(
    corpus, flat, tmp_path, monkeypatch, caplog, bare_file
):
    where = {"corpus": corpus, "index": str(flat / "index.faiss" if bare_file else flat), "cache": tmp_path}
    original, queries = contents(flat), [f"{passage.title} {passage.text}" for passage in PASSAGES]
    exact, exact_fingerprint = open_index(**where, encoder=SMALL), fingerprint(**where)
    assert isinstance(exact.vectors, faiss.IndexFlat)  # It is small.
    monkeypatch.setattr(sources, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(vectors, "_ROWS_PER_LIST", 2)  # With these, the copy misses some of even 40 passages.
    monkeypatch.setattr(vectors, "_PROBES", 1)
    monkeypatch.setattr(dense.log, "handlers", [caplog.handler])

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dense.Dense, "_recall", lambda *_: 1 / 0)
        open_index(**where, encoder=SMALL)
    assert [path.suffix for path in tmp_path.glob("indexes/ivf-*")] == [".lock"]
    open_index(**where, encoder=SMALL)
    monkeypatch.setattr(dense, "write_approximate", None)  # It is made only once.
    copy = open_index(**where, encoder=SMALL)
    assert isinstance(copy.vectors, faiss.IndexIVF) and fingerprint(**where) != exact_fingerprint
    pairs = zip(copy.search(queries, 3), exact.search(queries, 3), strict=True)
    recall = np.mean([passage in found for found, wanted in pairs for passage in wanted])
    assert 0.3 < recall < 1 and f"finds {recall:.1%} of the exact top 3" in caplog.messages[-1]
    assert contents(flat) == original

    with monkeypatch.context() as patch:
        patch.setattr(faiss, "get_num_gpus", lambda: 1)
        patch.setattr(dense, "shard_over_gpus", lambda index: index)
        on_gpu, kept_off = (open_index(**where, encoder=SMALL, gpu=gpu).vectors for gpu in (True, False))
        assert isinstance(on_gpu, faiss.IndexFlat) and isinstance(kept_off, faiss.IndexIVF)
        assert fingerprint(**where) == exact_fingerprint
    monkeypatch.setenv(EXACT_VARIABLE, "1")
    assert isinstance(open_index(**where, encoder=SMALL).vectors, faiss.IndexFlat)
    assert fingerprint(**where) == exact_fingerprint


def test_an_interrupted_build_embeds_only_what_is_left(corpus, flat, tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "_SAVE_ROWS", 16)
    embed, asked = dense.E5.passages, []

    def interrupted_once(self, passages, advance=None):
        asked.append(passages)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return embed(self, passages, advance)

    monkeypatch.setattr(dense.E5, "passages", interrupted_once)
    command = ["index", f"--corpus={corpus}", f"--output={tmp_path}", "--kind=hnsw", f"--encoder={SMALL}"]
    assert run(command) == 130
    with (tmp_path / "exact.faiss").open("ab") as file:
        file.write(bytes(2000))  # A write that was cut short.
    with pytest.raises(InputError, match="unfinished"):
        open_folder(tmp_path)
    with pytest.raises(InputError, match="kind hnsw, not ivf"):
        build_index(corpus, tmp_path, "ivf", SMALL)
    assert run(command) == 0
    assert asked[2:4] == [PASSAGES[16:32], PASSAGES[32:]]
    np.testing.assert_allclose(stored(tmp_path), stored(flat), atol=1e-5)
    assert not (tmp_path / "exact.faiss").exists()


def test_pitfall_26_an_index_refuses_another_encoder_of_the_same_shape(corpus, flat, tmp_path):
    tuned = shutil.copytree(find_model(SMALL), tmp_path / "tuned", copy_function=shutil.copyfile)
    weights = safetensors.numpy.load_file(tuned / "model.safetensors")
    weights["encoder.layer.7.output.dense.bias"] = weights["encoder.layer.7.output.dense.bias"] + 0.01
    safetensors.numpy.save_file(weights, tuned / "model.safetensors")
    for attempt in (lambda: open_folder(flat, str(tuned)), lambda: build_index(corpus, flat, "flat", str(tuned))):
        with pytest.raises(InputError, match=f"built by the encoder {SMALL}"):
            attempt()
    assert len(open_folder(flat, str(find_model(SMALL))).passages) == len(PASSAGES)  # The same one, under a path.


def test_pitfall_26_a_bare_faiss_file_is_used_only_if_passages_retrieve_themselves(corpus, flat, tmp_path):
    def opened(rows, *kind):
        path = str(faiss_file(tmp_path / "e5_Flat.index", rows, *kind))
        fingerprints.add(fingerprint(corpus=corpus, index=path, cache=tmp_path))
        return open_index(corpus=corpus, index=path, encoder=SMALL, cache=tmp_path)

    right, fingerprints = stored(flat), set()
    for kind in (faiss.IndexFlatIP, faiss.IndexFlatL2):
        assert opened(right, kind).search(["lifespan of a camel"], 1) == [[Passage("Camels", "They live long.")]]
    aside = np.linalg.svd(right)[2][-1]  # At right angles to every vector.
    for wrong, message in [
        (np.roll(right, 7, axis=0), "do not retrieve themselves"),  # Another order.
        (right[:, ::-1], "do not retrieve themselves"),  # Another encoder.
        (0.8 * right + 0.6 * aside, "do not retrieve themselves"),  # A related one, which ranks them alike.
        (right[[0] * len(right)], "do not retrieve themselves"),  # The same passages for every query.
        (right[1:], "39 vectors, but the corpus 40 passages"),
        (np.tile(right, 2), "vectors of 768 numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(wrong)
    assert len(fingerprints) == 8
    (tmp_path / "part_aa").write_bytes((flat / "index.faiss").read_bytes()[:30_000])
    with pytest.raises(InputError, match="not a whole FAISS index"):
        open_index(corpus=corpus, index=str(tmp_path / "part_aa"), encoder=SMALL, cache=tmp_path)


def test_pitfall_25_concurrent_dense_queries_equal_the_serial_results(flat):
    index = open_folder(flat)
    queries = [*ANIMALS, *FACTS, "desert", "pond", "honey"]
    serial = [index.rank([query], 3)[0] for query in queries]
    with serving(index) as url:
        replies = ask_at_once(url, [{"queries": [query], "return_scores": True} for query in queries * 16])
    for reply, hits in zip(replies, serial * 16, strict=True):
        assert [int(entry["document"]["id"]) for entry in reply["result"][0]] == [hit.row for hit in hits]
        assert [entry["score"] for entry in reply["result"][0]] == pytest.approx([hit.score for hit in hits], abs=1e-5)


def test_pitfall_24_gpu_memory_is_checked_before_loading(monkeypatch):
    """The GPUs are pretended, so this covers the check and not the move."""
    free = {0: 79 * GIB, 1: 20 * GIB, "GPU-c": 20 * GIB}
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(free=free[handle]))
    monkeypatch.setattr(faiss, "GpuMultipleClonerOptions", SimpleNamespace, raising=False)
    monkeypatch.setattr(faiss, "index_cpu_to_all_gpus", lambda index, options: options)
    wiki = faiss.IndexFlatIP(768)
    wiki.ntotal = 21_015_324

    def on(visible, index=wiki):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(faiss, "get_num_gpus", lambda: len(visible.split(",")))
        return shard_over_gpus(index)

    with pytest.raises(InputError, match=r"needs 32\.1 GiB on each of 1 GPU\(s\), and one has 20\.0 GiB.*--nogpu"):
        on("1")
    assert on("1,GPU-c").shard and on("0").useFloat16
    compressed, graph = faiss.index_factory(768, "IVF4096,SQ8"), faiss.index_factory(768, "HNSW32")
    compressed.ntotal = wiki.ntotal
    assert on("1", compressed).shard and on("1", graph) is graph
