"""This module reads csv and tsv files. It finds the separator and the header by the wanted columns' names."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from boundary_jax.data.columns import Columns, key_of, listed
from boundary_jax.data.files import MAX_ROW, numbered_lines, too_large
from boundary_jax.data.jsonl import Row
from boundary_jax.errors import InputError

Cells = tuple[int, list[str]]  # This holds the line on which a row starts, and its cells.

_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 100
_HEADER_ROWS = 20
_LIST = re.compile(r"\[\s*['\"].*\]", re.DOTALL)

log = logging.getLogger(__name__)


class TableRow(dict[str, str]):
    """A table's values have no types, so text in this row may stand for a list."""


def table_rows(name: str, lines: Iterator[str], columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW)
    head = [line for _, line in itertools.islice(numbered_lines(name, lines), _SAMPLE_LINES)]
    samples = {separator: _sample(name, head, separator) for separator in _SEPARATORS}
    numbered = [int(choice) for choices in columns.chosen.values() for choice in choices if choice.isdecimal()]
    header: list[str | None]  # None marks a column that must stay empty.
    if found := _find_header(samples, columns):
        separator, (top, names) = found
        _refuse_repeats(f"{name}:{top}", names, columns)
        start, header = top + 1, list(names[: max(index for index, column in enumerate(names) if column) + 1])
    else:
        separator, names = max(samples, key=lambda separator: _regularity(samples[separator])), []
        if numbered:
            top, header = 1, [""] * max((len(cells) for _, cells in samples[separator]), default=0)
        else:
            top, header = _guess_header(name, samples[separator], columns)
        start = top
    if any(line < top for line, _ in samples[separator]):
        log.warning("%s: the table begins on line %d; leaving out what is above it.", name, top)

    named = [(column, index) for index, column in enumerate(header) if column] + [(str(n), n - 1) for n in numbered]
    empty = [index for index, column in enumerate(header) if column is None]
    width = max([len(header), *numbered])
    for line, cells in _cells(name, itertools.chain(head, lines), separator):
        if line < start or cells == names:
            continue
        cells += [""] * (width - len(cells))
        # A value with no column is most often the rest of one that holds the separator.
        if any(cells[width:]) or (empty and any(cells[index] for index in empty)):
            raise InputError(
                f"{name}:{line}: a value is in no known column; put quotes round a value that holds {separator!r}, "
                "or name every column in a header"
            )
        yield f"{name}:{line}", TableRow({column: cells[index] for column, index in named})


def _cells(name: str, lines: Iterable[str], separator: str) -> Iterator[Cells]:
    """Yields the rows that are not empty."""
    parsed, raw = itertools.tee(text for _, text in numbered_lines(name, lines))
    reader = csv.reader(parsed, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(f"{name}:{line}") from error
            if separator != "\t" or reader.line_num > line:
                raise InputError(f"{name}:{line}: a value's quotes do not pair up ({error})") from error
            cells = next(raw).split("\t")  # Many tsv files quote nothing, so a value may begin with a quotation.
        else:
            tabs = [text.count("\t") for text in itertools.islice(raw, reader.line_num - line + 1) if text.strip()]
            if separator == "\t" and len(tabs) > 1 and min(tabs) >= len(cells) - 1 > 0:
                raise InputError(f'{name}:{line}: a quote joins lines that look like rows; write "a as """a"')
        if any(cells := [cell.strip() for cell in cells]):
            yield line, cells


def _sample(name: str, head: Sequence[str], separator: str) -> list[Cells]:
    rows = []
    with suppress(InputError):  # The separator is wrong, or the full reading will report the bad row.
        for row in _cells(name, head, separator):
            rows.append(row)
    return rows


def _find_header(samples: dict[str, list[Cells]], columns: Columns) -> tuple[str, Cells] | None:
    """Returns the separator and the header, which is the first candidate row that names the most roles."""
    candidates = [
        (separator, row)
        for separator, rows in samples.items()
        for row in rows[:_HEADER_ROWS]
        if _could_be_header(row[1], columns)
    ]
    return max(candidates, key=lambda found: (len(columns.roles_in(found[1][1])), -found[1][0]), default=None)


def _could_be_header(cells: Sequence[str], columns: Columns) -> bool:
    if by_name := {role for role in columns.required if not columns.names(role)[0].isdecimal()}:
        return by_name <= columns.roles_in(cells)
    # Numbers mean that there is no header, unless the main column holds one of its usual names.
    number = int(columns.names(columns.required[0])[0])
    return Columns(columns.aliases, columns.required).is_row(cells[number - 1 : number])


def _refuse_repeats(where: str, header: Sequence[str], columns: Columns) -> None:
    keys = list(map(key_of, header))
    for role in columns.aliases:
        for key in map(key_of, columns.names(role)):
            if len(numbers := [str(n) for n, other in enumerate(keys, start=1) if other == key]) > 1:
                raise InputError(
                    f"{where}: columns {' and '.join(numbers)} have the same name; "
                    f"choose by adding #{role}={numbers[0]} to the file's name"
                )


def _regularity(rows: Sequence[Cells]) -> int:
    """Returns how many rows have the commonest width of several cells."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _guess_header(name: str, rows: Sequence[Cells], columns: Columns) -> tuple[int, list[str | None]]:
    """Returns the first line of a table with no header, and names for its columns, if they are plain to see."""
    if not rows:
        raise InputError(f"{name}: no header or first row could be read; check that its quotes pair up")
    line, first = next((row for row in rows if sum(map(bool, row[1])) > 1 or "".join(row[1]).endswith("?")), rows[0])
    filled = sorted({index for at, cells in rows if at >= line for index, cell in enumerate(cells) if cell})
    if "question" in columns.required and not columns.chosen and (pair := _question_and_answer(first, filled)):
        log.info("%s has no header: taking column %d as the question.", name, pair[0] + 1)
        names = dict.fromkeys(filled, "") | dict(zip(pair, ("question", "answer"), strict=True))
        return line, [names.get(index) for index in range(filled[-1] + 1)]
    missing = [role for role in columns.required if role not in columns.roles_in(first)]
    wanted = " or ".join("+".join(columns.chosen.get(role, [role])) for role in missing)
    numbers = [str(index + 1) for index in filled]
    # The column with the most text is suggested, so that a column of ids is not.
    main = max(filled, key=lambda index: sum(len("".join(cells[index : index + 1])) for _, cells in rows))
    after = "+".join(numbers[filled.index(main) + 1 :])
    by_number = zip(columns.required, (str(main + 1), after or "NUMBER"), strict=False)
    raise InputError(
        f"{name}:{line}: no header names the {wanted} column; the row is: {listed(filter(None, first))}. "
        f"If that is a header, add #{','.join(f'{role}=NAME' for role in missing)} to the file's name. "
        f"If not, choose among columns {', '.join(numbers)}, as in #{','.join(map('='.join, by_number))}"
    )


def _question_and_answer(first: Sequence[str], filled: Sequence[int]) -> tuple[int, int] | None:
    """Guesses both columns. A list is the answers, as in DPR, and "?" marks the question. Of two, one clue will do."""
    lists = [index for index, cell in enumerate(first) if _LIST.fullmatch(cell)]
    asks = [index for index, cell in enumerate(first) if cell.endswith("?")]
    if len(filled) == 2 and len(lists) == 1:
        asks = [index for index in filled if index not in lists]
    elif len(filled) == 2 and not lists and asks == [filled[0]]:
        lists = [filled[1]]
    return (asks[0], lists[0]) if len(asks) == len(lists) == 1 else None
