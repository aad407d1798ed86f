"""Fingerprints and cache keys are made of these SHA-256 digests."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_PRESENTATION = (
    "analysis",
    "cli",
    "configs",
    "serving",
)  # These show results or choose settings, and compute no result.


def digest(value: object) -> str:
    """Returns the digest of a value's JSON, in which the order of keys counts."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_digest(paths: Iterable[Path]) -> str:
    return digest(list(map(file_digest, paths)))


@functools.cache
def package_digest(folder: str = "") -> str:
    """Returns the digest of the package's source, or of one folder's. A version number would miss most changes."""
    files = sorted((PACKAGE / folder).rglob("*.py"))
    return files_digest(path for path in files if path.relative_to(PACKAGE).parts[0] not in _PRESENTATION)
