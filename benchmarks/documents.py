"""Indexes a folder of documents, and checks each file's passages against another reader's words.

    python benchmarks/documents.py --corpus=FOLDER --copies=10

The other readers are poppler's pdftotext, Python's HTML and XML parsers, and for the rest the file's own words.
"""

import collections
import gzip
import html.parser
import os
import re
import subprocess
import sys
import tempfile
import time
import unicodedata
import xml.etree.ElementTree
import zipfile
from pathlib import Path

import numpy as np
from absl import app, flags
from tabulate import tabulate

from boundary_jax.data.files import DOCUMENT_SUFFIXES, suffix_of
from boundary_jax.retrieval.index_folder import open_folder

CORPUS = flags.DEFINE_string("corpus", None, "A folder of documents.", required=True)
COPIES = flags.DEFINE_integer("copies", 10, "The second index is of this many copies, each converted anew.")


class VisibleText(html.parser.HTMLParser):
    text = ""

    def handle_data(self, data: str) -> None:
        self.text += "" if self.cdata_elem in ("script", "style") else f" {data}"


def reference_text(path: Path) -> str:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if suffix_of(path) == ".pdf":
        return subprocess.run(["pdftotext", "-", "-"], input=content, capture_output=True, check=True).stdout.decode()
    if suffix_of(path) == ".docx":
        body = xml.etree.ElementTree.fromstring(zipfile.Path(path, "word/document.xml").read_bytes())
        return " ".join("".join(t.text or "" for t in p.iterfind(".//{*}t")) for p in body.iterfind(".//{*}p"))
    if "htm" in suffix_of(path):
        (parser := VisibleText()).feed(content.decode(errors="replace"))
        return parser.text
    return content.decode(errors="replace")


def words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}", unicodedata.normalize("NFKC", text).lower()))


def index(corpus: Path, scratch: Path) -> Path:
    output, start = scratch / f"index-{corpus.name}", time.perf_counter()
    command = [sys.executable, "-m", "boundary_jax", "index", f"--corpus={corpus}", f"--output={output}"]
    process = subprocess.Popen(command, env=os.environ | {"BOUNDARY_JAX_CACHE": str(scratch / f"cache-{corpus.name}")})
    usage = os.wait4(process.pid, 0)[2]
    seconds = f"{time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time"
    print(f"It took {seconds}, and {usage.ru_maxrss / 1024:.0f} MB.", flush=True)
    return output


def main(_: list[str]) -> None:
    corpus = Path(CORPUS.value)
    files = sorted(path for path in corpus.rglob("*") if path.is_file() and suffix_of(path) in DOCUMENT_SUFFIXES)
    with tempfile.TemporaryDirectory() as folder:
        found, shares = collections.defaultdict(set), collections.defaultdict(list)
        for passage in open_folder(index(corpus, Path(folder))).passages:
            found[passage.source] |= words(f"{passage.title} {passage.text}")
        for path in files:
            if (ours := found.get(name := str(path.relative_to(corpus)))) and (theirs := words(reference_text(path))):
                kind = ".rst" if name.endswith(".rst.txt") else suffix_of(path)
                shares[kind].append((len(ours & theirs) / len(theirs), len(ours & theirs) / len(ours), name))
        rows = [
            (kind, len(own), np.median([s[0] for s in own]), np.median([s[1] for s in own]), *min(own)[::2])
            for kind, own in shares.items()
        ]
        print(tabulate(rows, ("kind", "files", "words kept", "words known", "least kept", "in"), floatfmt=".3f"))
        for copy in range(COPIES.value):
            for path in files:
                target = Path(folder, "copies", str(copy), path.relative_to(corpus))
                target.parent.mkdir(parents=True, exist_ok=True)
                # Trailing spaces make it another file to the converter's cache.
                padding = gzip.compress(b" " * copy) if path.suffix == ".gz" else b" " * copy
                target.write_bytes(path.read_bytes() + padding)
        if COPIES.value:
            index(Path(folder, "copies"), Path(folder))


if __name__ == "__main__":
    app.run(main)
