"""This module makes text safe to print."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The result is on one line, and cannot drive a terminal."""
    return _CONTROL.sub("", " ".join(text.split()))
