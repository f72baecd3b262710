"""Reading of delimited text tables, as spreadsheet programs export them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pipelines.errors import UnusableInputError
from pipelines.limits import MAX_TABLE_BYTES


def normalise_key(name: str) -> str:
    """Return `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_table(
    path: Path, columns: Sequence[str], optional: Sequence[str] = (), synonyms: Mapping[str, Sequence[str]] = {}
) -> list[dict[str, str]]:
    """Return the rows of `path` by column name, each with its line number under "line".

    The header is the first row that names all `columns` or their `synonyms`, in any case and order. Absent `optional`
    columns are read as "". Empty rows and repeated headers are skipped.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UnusableInputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES // 10**6} MB. Split it.")
    names = {
        column: {normalise_key(name) for name in (column, *synonyms.get(column, ()))}
        for column in (*columns, *optional)
    }
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
        for separator in "\t,;|":
            reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
            for row in reader:
                if all(not names[column].isdisjoint(map(normalise_key, row)) for column in columns):
                    rows = _iterate_rows(path, lines, start, separator)
                    header = next(rows)[1]
                    indices = {column: _find_column(path, header, column, names[column]) for column in names}
                    data_rows = ((line, cells) for line, cells in rows if any(cells) and cells != header)
                    return [_to_record(path, cells, header, indices, line) for line, cells in data_rows]
                start = reader.line_num
    except UnicodeDecodeError as error:
        raise UnusableInputError(f"{path} is not a text table in UTF-8. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise UnusableInputError(f"{path} is not a table, or a quote is not closed. Save it as CSV UTF-8.") from error
    raise UnusableInputError(f"{path} has no header with the columns {', '.join(columns)}. Add one.")


def _iterate_rows(path: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of the first line and the cells of each row, from the line index `start`."""
    reader, offset = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True), start
    for row in reader:
        # An unclosed quote can only affect a multi-line row. In other rows, a space after a quote is tolerated.
        if len(row_lines := lines[offset : start + reader.line_num]) > 1:
            try:
                next(csv.reader(row_lines, delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error as error:
                raise UnusableInputError(f"{path.name}, line {offset + 1}: a quote is not closed. Close it.") from error
        yield offset + 1, [cell.strip() for cell in row]
        offset += len(row_lines)


def _find_column(path: Path, header: list[str], column: str, names: set[str]) -> int | None:
    """Return the index of `column` in `header`, or None. Its own name takes precedence over the synonyms in `names`."""
    matches = [index for index, name in enumerate(header) if normalise_key(name) in names]
    matches = [index for index in matches if normalise_key(header[index]) == normalise_key(column)] or matches
    if len(matches) > 1:
        raise UnusableInputError(
            f'In {path.name}, the columns "{header[matches[0]]}" and "{header[matches[1]]}" could both be {column}. '
            f"Name the right one {column}, and no other."
        )
    return matches[0] if matches else None


def _to_record(
    path: Path, row: list[str], header: list[str], indices: Mapping[str, int | None], line: int
) -> dict[str, str]:
    if any(row[len(header) :]):  # caused, for example, by an unquoted decimal comma
        raise UnusableInputError(f"{path.name}, line {line}: it has more cells than the header. Put text in quotes.")
    cells = {column: row[index] if index is not None and index < len(row) else "" for column, index in indices.items()}
    return cells | {"line": str(line)}
