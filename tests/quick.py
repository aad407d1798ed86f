"""Runs that take seconds, since they start from the model in tests/format_1_run, which already searches and answers.

That folder holds a run, its export and its evaluation as release 0.1.0 wrote them, with FOLDER in place of their path.
The report is cut after its title.
"""

import json
import shutil
from pathlib import Path

from boundary_jax.cli.main import run

SOURCE = Path(__file__).with_name("format_1_run")
FLAGS = [
    *(SOURCE / "train.flags").read_text().replace("FOLDER", str(SOURCE)).splitlines()[1:],
    f"--config.model.name={SOURCE / 'run/start'}",
]
FLAGS = [flag for flag in FLAGS if not flag.startswith(("--config.data.", "--config.retrieval.", "--config.warm_"))]
FLAGS += ["--config.warm_start.demonstrations=0", "--config.data.questions_per_step=2", "--config.steps=1"]
QUESTIONS = f"--config.data.train={SOURCE / 'questions.jsonl'}"
CORPUS = f"--config.retrieval.corpus={SOURCE / 'corpus.jsonl'}"


def format_1_copy(folder):
    shutil.copytree(SOURCE, folder, dirs_exist_ok=True)
    for name in ("run/config.json", "result.json", "train.flags"):
        (folder / name).write_text((folder / name).read_text().replace("FOLDER", str(folder)))
    return folder


def train(workdir, *flags, config="grpo:small", questions=QUESTIONS, searched=CORPUS):
    return run(["train", f"--config={config}", f"--workdir={workdir}", *FLAGS, questions, searched, *flags])


def evaluate(output, *flags, source=SOURCE / "questions.jsonl"):
    """Returns the summary, or None if the command failed."""
    failed = run(["eval", f"--input={source}", f"--output={output}", "--noover_search", *flags])
    return None if failed else json.loads(output.read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
