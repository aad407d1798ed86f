"""A URL may carry an API key, in its query or before its host. What is saved or shown has those parts hidden."""

import re

QUERY_VARIABLE = "RETRIEVAL_QUERY"  # It stands in for the hidden query of `retrieval.url`.
HIDDEN = "..."

_IN_TEXT = re.compile(r"https?://[^\s'\"]+", re.IGNORECASE)


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(?i)https?://[^\s?]+(\?.*)?", value.strip()))


def hide_keys(url: str) -> str:
    """Returns the URL with its query, user name and password replaced by dots."""
    address, _, query = url.partition("?")
    return re.sub(r"://[^/]*@", f"://{HIDDEN}@", address) + f"?{HIDDEN}" * bool(query)


def is_hidden(url: str) -> bool:
    return url.endswith(f"?{HIDDEN}") or f"://{HIDDEN}@" in url


def hide_keys_in(text: str) -> str:
    """Returns the text with the keys of every URL in it hidden."""
    return _IN_TEXT.sub(lambda found: hide_keys(found[0]), text)
