"""This module reads rollout files: a summary of every row, and the full text of chosen rows."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from boundary_jax.errors import InputError
from boundary_jax.rewards.answers import exact_match

_FIELDS = pa.schema(
    {
        "question_id": pa.string(),
        "question_index": pa.int64(),
        "question": pa.string(),
        "golden_answers": pa.list_(pa.string()),
        "prediction": pa.string(),
        "label": pa.string(),
        "tool_calls": pa.int64(),
        **dict.fromkeys(("search_enabled", "frozen", "abstained"), pa.bool_()),
    }
)
_BLOCK_BYTES = 1 << 26  # A block must hold a whole row.


def is_right(prediction: str | None, abstained: bool, golds: Sequence[str]) -> bool:
    """An answer is right by exact match. A question with no golds is unanswerable, and only abstaining is right."""
    return not abstained and exact_match(prediction, golds) == 1 if len(golds) else abstained


def read_summaries(files: Mapping[int, Path]) -> pd.DataFrame:
    """The table has a row for each rollout, with its `step`, whether it is `right`, and its `offset` in its file."""
    tables = [_summarize(step, path) for step, path in files.items()]
    return pa.concat_tables(tables or [_with_columns(_FIELDS.empty_table(), 0, [])]).to_pandas()


def read_rows(path: Path, offsets: Iterable[int]) -> list[dict[str, Any]]:
    """The result holds the whole rows that start at these offsets, or none if the file is gone."""
    try:
        with path.open("rb") as file:
            rows = []
            for offset in offsets:
                file.seek(offset)
                rows.append(json.loads(file.readline()))
            return rows
    except FileNotFoundError:  # A run that is still training deletes some of its older files.
        return []


def _summarize(step: int, path: Path) -> pa.Table:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    if not (offsets := _row_offsets(content)):
        return _with_columns(_FIELDS.empty_table(), step, offsets)
    # Arrow skips the long texts many times faster than Python would parse them.
    read = pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES)
    parse = pyarrow.json.ParseOptions(_FIELDS, unexpected_field_behavior="ignore")
    try:
        return _with_columns(pyarrow.json.read_json(pa.BufferReader(content), read, parse), step, offsets)
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _row_offsets(content: bytes) -> list[int]:
    offsets, start = [], content.find(b"{")
    while start >= 0:
        offsets.append(start)
        end = content.find(b"\n", start)
        start = content.find(b"{", end) if end >= 0 else -1
    return offsets


def _with_columns(table: pa.Table, step: int, offsets: Sequence[int]) -> pa.Table:
    answers = (table[name].to_pylist() for name in ("prediction", "abstained", "golden_answers"))
    return (
        table.drop_columns(["prediction", "golden_answers"])
        .append_column("right", pa.array(list(map(is_right, *answers, strict=True)), pa.bool_()))
        .append_column("step", pa.array(np.full(len(table), step)))
        .append_column("offset", pa.array(offsets, pa.int64()))
    )
