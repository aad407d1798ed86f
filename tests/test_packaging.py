"""An install outside the checkout, with no torch or TensorFlow."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_and_a_git_url_both_train(tmp_path):
    source, programs = tmp_path / "source", tmp_path / "venv/bin"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    shutil.copytree(ROOT / "boundary_jax", source / "boundary_jax")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for step in ("init", "add .", "-c user.name=test -c user.email=test commit --message=test"):
        call("git", "-C", source, *step.split())
    call(sys.executable, "-m", "build", "--outdir=dist", source)  # By way of the source distribution.
    call(sys.executable, "-m", "venv", "venv")

    for number, package in enumerate([*tmp_path.glob("dist/*.whl"), f"git+{source.as_uri()}"]):
        call(programs / "pip", "install", "--quiet", "--no-compile", package)
        installed = {
            line.partition("==")[0].lower() for line in call(programs / "pip", "list", "--format=freeze").split()
        }
        assert "boundary-jax" in installed
        assert not installed & {"torch", "tensorflow"}
        flags = ["--config=bapo:world", f"--workdir=run{number}", "--config.steps=2"]
        assert "after (step 2)" in call(programs / "boundary-jax", "train", *flags)
        page = (tmp_path / f"run{number}/report.html").read_text()
        assert "var uPlot=" in page
        assert "#filters {" in page  # The styles are found by a pattern, so missing ones would raise no error.
        call(programs / "pip", "uninstall", "--yes", "boundary-jax")
    assert number == 1
