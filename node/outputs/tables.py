"""Streaming writers for CSV, JSON and Parquet tables."""

import csv
import json
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from pipelines.quality.findings import FindingRecord

type Rows = Iterable[Mapping[str, Any]]
_ROWS_PER_GROUP = 5000


def format_cell(value: object) -> str:
    """Return `value` as one line without control characters. None becomes an empty string."""
    if isinstance(value, list):  # strings, or findings, whose messages are in a separate column
        value = " ".join(item if isinstance(item, str) else f"{item['severity']}:{item['code']}" for item in value)
    text = "" if value is None else str(value)
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def write_csv(rows: Rows, columns: Iterable[str], file: TextIO) -> None:
    """Write the `columns` of `rows` to `file` as CSV. Text that a spreadsheet would evaluate gets an apostrophe."""

    def escape_cell(value: object) -> str:
        text = format_cell(value)
        is_formula = not isinstance(value, int | float) and text.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{text}" if is_formula else text

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(names := list(columns))
    writer.writerows([escape_cell(row[name]) for name in names] for row in rows)


def write_json(rows: Rows, columns: Collection[str], file: TextIO) -> None:
    """Write the `columns` of `rows` to `file` as a JSON array, with one object per line."""
    file.write("[")
    for index, row in enumerate(rows):
        file.write(("," if index else "") + "\n" + json.dumps({name: row[name] for name in columns}))
    file.write("\n]\n")


def write_parquet(rows: Rows, columns: Mapping[str, type], path: Path) -> None:
    """Write `rows` to `path` as Parquet. `columns` maps each column name to its Python type."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    types = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_(), list: pa.list_(pa.string())}
    types[FindingRecord] = pa.list_(pa.struct(dict.fromkeys(FindingRecord.__annotations__, pa.string())))
    schema, remaining = pa.schema({name: types[kind] for name, kind in columns.items()}), iter(rows)
    with ParquetWriter(path, schema) as writer:
        while group := list(islice(remaining, _ROWS_PER_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def read_column_names(path: Path) -> list[str]:
    """Return the column names of the CSV or Parquet file at `path`, or an empty list if it cannot be parsed."""
    try:
        if path.suffix.lower() == ".parquet":
            from pyarrow.parquet import read_schema

            return list(read_schema(path).names)
        with path.open(encoding="utf-8-sig", newline="") as file:
            return next(csv.reader(file), [])
    except ValueError, csv.Error:
        return []
