"""Times the `index` command on a dense index: the build, and then an update after one file of a hundred has changed.

python benchmarks/index_update.py --corpus=corpus.jsonl --encoder=intfloat/e5-small-v2
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

from boundary_jax.data.corpus import read_passages
from boundary_jax.data.jsonl import write_records
from boundary_jax.retrieval.retriever import DEFAULT_ENCODER

CORPUS = flags.DEFINE_string("corpus", None, "A corpus of at least 10,100 passages.", required=True)
ENCODER = flags.DEFINE_string("encoder", DEFAULT_ENCODER, "An E5 model.")
KIND = flags.DEFINE_enum("kind", "flat", ["flat", "ivf", "hnsw"], "Of the index.")
FILES = PASSAGES_IN_A_FILE = 100


def main(_: list[str]) -> None:
    rows = ({"title": passage.title, "text": passage.text} for passage in read_passages(CORPUS.value))
    parts = list(itertools.islice(itertools.batched(rows, PASSAGES_IN_A_FILE, strict=True), FILES + 1))
    with tempfile.TemporaryDirectory() as scratch:
        options = {"corpus": f"{scratch}/corpus", "output": f"{scratch}/index", "kind": KIND.value}
        command = [sys.executable, "-m", "boundary_jax", "index", f"--encoder={ENCODER.value}"]
        for name, written in (("build", parts[:FILES]), ("update", parts[FILES:])):
            for number, part in enumerate(written):
                write_records(Path(options["corpus"], f"{number}.jsonl"), part)
            start = time.perf_counter()
            subprocess.run([*command, *(f"--{flag}={value}" for flag, value in options.items())], check=True)
            print(f"The {name} took {time.perf_counter() - start:.1f} s.", flush=True)


if __name__ == "__main__":
    app.run(main)
