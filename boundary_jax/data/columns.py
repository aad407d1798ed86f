"""This module says which columns a reader looks for, by their usual names or by the user's choice."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@functools.lru_cache(maxsize=4096)
def key_of(name: str) -> str:
    """Returns one spelling for `Question ID`, `QuestionId` and `question_id`."""
    return re.sub(r"[\s_:?-]", "", name).casefold()


def clean(text: str) -> str:
    """Returns the text stripped and with its accents composed, so that equal words compare equal."""
    return unicodedata.normalize("NFC", text).strip()


def listed(names: Iterable[str]) -> str:
    return f"{', '.join(names) or 'no fields':.200}"


@dataclass(frozen=True)
class Columns:
    aliases: Mapping[str, tuple[str, ...]]  # These are the usual names of each role, such as question or answer.
    required: tuple[str, ...]  # The first of these roles tells a row from an object that holds rows.
    chosen: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # The user gave these names, or numbers from 1.

    def names(self, role: str) -> tuple[str, ...]:
        return self.chosen.get(role) or self.aliases[role]

    def roles_in(self, names: Iterable[str]) -> set[str]:
        keys = set(map(key_of, names))
        return {role for role in self.aliases if not keys.isdisjoint(map(key_of, self.names(role)))}

    def is_row(self, names: Iterable[str]) -> bool:
        return self.required[0] in self.roles_in(names)
