"""What is kept between processes so that they start fast, and what the package tells XLA."""

import json
import os
import shutil
import subprocess
import sys

from boundary_jax.model.huggingface import declared_architecture
from boundary_jax.model.tokenizer import Tokenizer


def test_a_second_ask_imports_no_library_that_it_does_not_need(quick_run):
    program = (
        "import sys; from boundary_jax.cli.main import run; assert run(sys.argv[1:]) == 0; "
        "print({'transformers', 'torch', 'pandas', 'tensorboardX', 'matplotlib'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, "ask", f"--workdir={quick_run}", "why"]
    first, second = (subprocess.check_output(command, text=True).splitlines() for _ in range(2))
    assert (second[:-1], second[-1]) == (first[:-1], "set()")


def test_a_model_that_is_edited_in_place_is_read_again(qwen3, tmp_path):
    def read():
        tokenizer = Tokenizer(folder)
        return tokenizer.decode(tokenizer.encode_prompt("{question}", "cat")), declared_architecture(folder).context

    folder = shutil.copytree(qwen3, tmp_path / "model")
    before = read()
    (folder / "chat_template.jinja").write_text("why {{ messages[0].content }}")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 77}))
    assert read() == ("why cat", 77) != before


def test_a_cache_that_is_damaged_or_cannot_be_written_changes_no_result(qwen3, tmp_path, monkeypatch):
    def read(cache):
        monkeypatch.setenv("BOUNDARY_JAX_CACHE", str(cache))
        return Tokenizer(qwen3).encode_prompt("{question}", "cat"), declared_architecture(qwen3)

    expected = read(tmp_path)
    kept = list(tmp_path.rglob("*.json"))
    for path in kept:
        path.write_text("")
    assert read(tmp_path) == read(kept[0]) == expected


def test_a_users_xla_flags_come_last_and_so_win():
    program = "import os, boundary_jax; print(os.environ['XLA_FLAGS'])"
    flags = "--xla_gpu_autotune_level=4"
    for _ in range(2):  # A worker inherits its parent's.
        flags = subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"XLA_FLAGS": flags}, text=True
        )
    assert flags.split() == [
        f"--xla_gpu_{n}" for n in ("enable_triton_gemm=false", "autotune_level=0", "autotune_level=4")
    ]
