"""This module streams the rows of a file in any format: JSON Lines, JSON, parquet, csv or tsv."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator

from boundary_jax.data import files
from boundary_jax.data.columns import Columns
from boundary_jax.data.json_document import document_rows
from boundary_jax.data.jsonl import Row, jsonl_rows
from boundary_jax.data.tables import table_rows
from boundary_jax.errors import InputError

_PARQUET_BATCH = 256


def stream_rows(name: str, stream: io.BufferedReader, columns: Columns) -> Iterator[Row]:
    return _unnested(_records(name, stream, columns), columns)


def _unnested(rows: Iterable[Row], columns: Columns) -> Iterator[Row]:
    """Replaces a record that is no row by the rows of the one list that it holds, as in SQuAD's nested articles."""
    for where, record in rows:
        if "qas" in record and "text" in columns.required:
            record = {"text": record.get("context")} | record
        if list not in map(type, record.values()) or columns.is_row(record):
            yield where, record
        elif len(holders := [key for key, items in record.items() if _holds_rows(key, items, columns)]) > 1:
            raise InputError(f"{where}: the rows may be under {' or '.join(holders)}; save one list as its own file")
        else:
            title = {"title": record["title"]} if "title" in record else {}
            inner = [(f"{where} ({key} {n})", title | row) for key in holders for n, row in enumerate(record[key], 1)]
            yield from _unnested(inner, columns) if holders else [(where, record)]


def _holds_rows(key: str, items: object, columns: Columns) -> bool:
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return False
    return key == "qas" or any("qas" in item or columns.is_row(item) for item in items)


def _records(name: str, stream: io.BufferedReader, columns: Columns) -> Iterator[Row]:
    suffix = files.suffix_of(name)
    with files.reading(name):
        is_parquet = suffix == ".parquet" or stream.peek().startswith(b"PAR1")
    if is_parquet:
        return _parquet_rows(name, stream)
    lines, blanks = files.lines_of(name, stream), 0
    while (first := next(lines, "")).isspace():
        blanks += 1
    if not first:
        return iter(())
    if first.startswith("version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer; fetch its content with git lfs pull")
    lines = itertools.chain(itertools.repeat("\n", blanks), [first], lines)
    if suffix in files.TABLE_SUFFIXES or not (suffix in files.JSON_SUFFIXES or first.lstrip().startswith(("{", "["))):
        return table_rows(name, lines, columns)
    # Both .json and .jsonl are used for both layouts, so the first line decides.
    return jsonl_rows(name, lines) if _is_row_line(first, columns) else document_rows(name, lines, columns)


def _is_row_line(line: str, columns: Columns) -> bool:
    try:
        return line.lstrip().startswith("{") and columns.is_row(json.loads(line))
    except ValueError, RecursionError:
        return False


def _parquet_rows(name: str, stream: io.BufferedReader) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    numbers = itertools.count(1)
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(_PARQUET_BATCH, use_threads=False):
            row_names = [f"{name} (row {next(numbers)})" for _ in range(len(batch))]
            for index, where in enumerate(row_names if batch.nbytes > files.MAX_ROW else ()):
                if batch.slice(index, 1).nbytes > files.MAX_ROW:
                    raise files.too_large(where)
            yield from zip(row_names, batch.to_pylist(), strict=True)
    except (pyarrow.ArrowException, UnicodeError, *files.READ_ERRORS) as error:
        raise InputError(f"cannot read {name} as parquet: {error}") from error
