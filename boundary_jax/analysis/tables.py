"""This module lays out evaluations as tables. Whatever a cell holds stays text in each format."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from boundary_jax.analysis.terminal import printable
from boundary_jax.errors import InputError
from boundary_jax.evaluation.results import OVERLAPS, Estimate, Result, by_input, differences, estimates, row_counts

_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # After a row's \\, these would be its options.
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_HEADLINE = (
    "em", "f1", "cover_em", "precision", "idk_rate", "reliability", "tool_calls", "tool_productivity",
    "answered", "error_rate", "no_answer_rate", "calibration_error",
)  # fmt: skip

Cell = str | float | Estimate


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def render(table: Table, style: str = "text") -> str:
    if style == "csv":
        return _csv(table)

    def cell(value: Cell) -> str:
        if isinstance(value, Estimate):
            return "n/a" if math.isnan(value.value) else "{:.3f} [{:.3f}, {:.3f}]".format(*value)
        if not isinstance(value, str):
            return f"{value:g}"
        text = printable(value)
        if style == "markdown":
            return re.sub(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
        return text.translate(_LATEX) if style == "latex" else text

    layout = {"text": "simple", "markdown": "github", "latex": "latex_raw"}[style]
    rows = [list(map(cell, row)) for row in table.rows]
    return tabulate(rows, list(map(cell, table.headers)), layout, disable_numparse=True)


def _csv(table: Table) -> str:
    """An estimate takes three columns. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cells(value: Cell, wide: bool) -> list[object]:
        if isinstance(value, Estimate):
            return ["" if math.isnan(number) else round(number, 6) for number in value]
        text = re.sub(r"^(?=[=+\-@])", "'", printable(value)) if isinstance(value, str) else value
        return [text, *[""] * (2 * wide)]

    wide = [any(isinstance(row[column], Estimate) for row in table.rows) for column in range(len(table.headers))]
    headers = [
        f"{h}{end}" for h, w in zip(table.headers, wide, strict=True) for end in ("", " low", " high")[: 1 + 2 * w]
    ]
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    writer.writerow(cells(header, False)[0] for header in headers)
    writer.writerows([part for pair in zip(row, wide, strict=True) for part in cells(*pair)] for row in table.rows)
    return output.getvalue().removesuffix("\n")


def metric_table(results: Mapping[str, Result], metrics: Sequence[str] = ()) -> Table:
    """The table has a row for each input and metric. Later results also get their paired difference from the first."""
    parts = {name: by_input(result.rows) for name, result in results.items()}
    (first, baseline), *others = parts.items()
    rows, known = list[list[Cell]](), set[str]()
    for source in dict.fromkeys(source for part in parts.values() for source in part):
        columns = [estimates(part[source]) if source in part else {} for part in parts.values()]
        columns += [
            differences(part[source], baseline[source]) if source in part and source in baseline else {}
            for _, part in others
        ]
        names = list(dict.fromkeys(name for column in columns for name in column))
        known.update(names)
        absent = [name for name in OVERLAPS if not any(column[name].value for column in columns if name in column)]
        for name in metrics or [name for name in names if name in _HEADLINE or ("/" in name and name not in absent)]:
            rows.append([source, name, *(column.get(name, "") for column in columns)])
    if unknown := [name for name in metrics if name not in known]:
        raise InputError(f"there is no metric {unknown[0]!r}; choose from {', '.join(sorted(known))}")
    return Table(["input", "metric", *parts, *(f"{name} - {first}" for name, _ in others)], rows)


def question_table(results: Mapping[str, Result]) -> Table:
    rows = [
        [
            *(name, row["input"], row["question"], "; ".join(row["golden_answers"]), row["prediction"] or ""),
            *(row_counts(row)["em"], row["tool_calls"], "; ".join(search["query"] for search in row["searches"])),
        ]
        for name, result in results.items()
        for row in result.rows
    ]
    return Table(["result", "input", "question", "gold", "answer", "em", "searches", "queries"], rows)
