import importlib.util
import os
from pathlib import Path

import jax
import jaxtyping
import pytest
import tenacity

import boundary_jax
from tests import shapes

jaxtyping.install_import_hook(shapes.annotated_modules(), "tests.shapes.check")  # It must precede their import.

from tests import quick, tiny  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)

if not importlib.util.find_spec("torch"):  # Other tests skip when they come to need it.
    collect_ignore = ["test_encoder.py", "test_engine.py", "test_fields.py", "test_update.py"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Shared by pytest's workers, so that each warm start and world is made once."""
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "BOUNDARY_JAX_CACHE", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache")
        )
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("BOUNDARY_JAX_TEST_DATA"):
        pytest.skip("BOUNDARY_JAX_TEST_DATA is not set")
    return Path(os.environ["BOUNDARY_JAX_TEST_DATA"])


@pytest.fixture(scope="session")
def smollm():
    from boundary_jax.model.huggingface import find_model

    return find_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A tiny model, questions, a corpus, and a config file that trains on them in seconds."""
    return tiny.save_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def trained(project):
    """A run of three steps, with labels and targets, the last in stage 2. Tests only read it."""
    overrides = {"steps": 3, "method.switch_step": 2, "method.known_share": 0.25, "data.questions_per_step": 10}
    return boundary_jax.train(f"{project / 'tiny.py'}:joint", project / "trained", overrides).path


@pytest.fixture(scope="session")
def quick_run(tmp_path_factory):
    """A run of two steps, whose test questions are also in its training file. Tests only read it."""
    workdir = tmp_path_factory.mktemp("quick")
    flags = ["--config.steps=2", "--config.checkpoint.every=1", f"--config.data.test={quick.SOURCE / 'test.jsonl'}"]
    assert quick.train(workdir, *flags) == 0
    return workdir


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr(tenacity.nap.time, "sleep", lambda _: None)
