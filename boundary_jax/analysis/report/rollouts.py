"""These functions turn a group's saved rows into what the page shows of each rollout."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from boundary_jax.analysis.format_rules import Spans, broken_rules
from boundary_jax.analysis.summaries import is_right
from boundary_jax.rewards.answers import exact_match
from boundary_jax.trajectory import variant_name

Row = Mapping[str, Any]
Square = tuple[str, int, tuple[str, ...]]  # It holds a rollout's outcome, its searches and its bonuses' names.

_COPIED = ("frozen", "prediction", "tool_calls", "ending", "reward", "advantage", "parts", "target")
_OF_TOOLS = "It called a tool that does not exist, or its last call got no result."
_QUERY = re.compile(r".*<search>(.*?)</search>", re.DOTALL)


def outcome_of(row: Row) -> str:
    if not row["valid"]:
        return "malformed"
    if row["abstained"]:
        return "abstained"
    return "right" if is_right(row["prediction"], row["abstained"], row["golden_answers"]) else "wrong"


def squares(rows: Sequence[Row]) -> list[Square]:
    """The list draws a square for each of these rollouts, and filters by its outcome, searches and bonuses.

    They are the policy's own rollouts with search or, for a method that samples none, the frozen model's.
    """
    searching = [row for row in rows if row["search_enabled"]]
    shown = [row for row in searching if not row["frozen"]] or searching
    return [(outcome_of(row), row["tool_calls"], tuple(row["parts"])) for row in shown]


def describe(row: Row, protocol: str, texts: dict[str, int]) -> dict[str, Any]:
    """A span's text becomes its number in `texts`, which gains any new one. Rollouts repeat most of their passages."""
    ends = itertools.accumulate(length for _, length in row["spans"])
    spans = [(author, row["response"][end - n : end]) for (author, n), end in zip(row["spans"], ends, strict=True)]
    turns = [
        (author, "".join(text for _, text in same)) for author, same in itertools.groupby(spans, lambda span: span[0])
    ]
    return {
        **{key: row[key] for key in _COPIED},
        # Rows of format 1 have neither of these.
        "variant": row.get("variant", variant_name(row["search_enabled"])),
        "greedy": row.get("greedy", False),
        "outcome": outcome_of(row),
        "broken": [] if row["valid"] else broken_rules(protocol, spans, row["prediction"]) or [_OF_TOOLS],
        "spans": [[author.replace("tool", "search"), texts.setdefault(text, len(texts))] for author, text in turns],
        "decisions": _decisions(row, turns),
    }


def _decisions(row: Row, turns: Spans) -> list[dict[str, Any]]:
    """Each decision gains its query. A search that was only explored has none, since its text is not saved."""
    if not row.get("decisions"):
        return []
    asking = (_QUERY.match(text) for (_, text), (author, _) in itertools.pairwise(turns) if author == "search")
    queries = (found and found[1].strip() for found in asking)
    return [
        {**decision, "right": exact_match(decision["draft"], row["golden_answers"]) == 1, "query": next(queries, None)}
        for decision in row["decisions"]
    ]
