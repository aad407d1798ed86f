"""These checks let a command overwrite only the files that the same command wrote."""

import hashlib
import re
from pathlib import Path

from boundary_jax.data.jsonl import write_atomically
from boundary_jax.digests import file_digest
from boundary_jax.errors import InputError

_RECEIPTS = ".boundary-jax"
_OPENING_BYTES = 1 << 16


def check_by_opening(path: Path, command: str, opening: bytes) -> None:
    """Refuses an existing file unless it begins with `opening`, a pattern that only the command's files match."""
    if _holds_something(path):
        with path.open("rb") as file:
            if not re.match(opening, file.read(_OPENING_BYTES), re.DOTALL):
                raise _refusal(path, command)


def check_by_receipt(path: Path, command: str) -> None:
    """Refuses an existing file unless the command wrote it and it has not been edited since.

    Questions, rollouts and tables look the same whoever wrote them, so a hidden receipt beside them has to say.
    """
    if _holds_something(path):
        receipts = _receipts(path).read_text().splitlines() if _receipts(path).is_file() else []
        if f"{command} {file_digest(path)}" not in receipts:
            raise _refusal(path, command)


def write_with_receipt(path: Path, command: str, content: str | bytes) -> None:
    """Writes the file, unless that would lose one which the command did not write."""
    content = content.encode() if isinstance(content, str) else content
    new = hashlib.sha256(content).hexdigest()
    if not (path.is_file() and file_digest(path) == new):
        check_by_receipt(path, command)
    _add_receipt(path, command, new)  # It comes first, so that a kill leaves no file without one.
    write_atomically(path, content)


def adopt(path: Path, command: str) -> None:
    """Gives a first receipt to a file that the command is known to have written."""
    if not _receipts(path).exists():
        _add_receipt(path, command, file_digest(path))


def _add_receipt(path: Path, command: str, sha256: str) -> None:
    _receipts(path).parent.mkdir(parents=True, exist_ok=True)
    with _receipts(path).open("a") as file:
        file.write(f"{command} {sha256}\n")


def _receipts(path: Path) -> Path:
    return path.parent / _RECEIPTS / f"{path.name}.sha256"


def _holds_something(path: Path) -> bool:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file, so it cannot be written")
    return path.exists() and path.stat().st_size > 0


def _refusal(path: Path, command: str) -> InputError:
    return InputError(
        f"{path} is not a file as `{command}` wrote it, and this would overwrite it; move it away, or write elsewhere"
    )
