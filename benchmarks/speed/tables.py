"""Figures as Markdown tables."""

from dataclasses import dataclass

type Row = dict[str, str | int | float | None]


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    note: str = ""

    def __str__(self) -> str:
        headings = list(dict.fromkeys(heading for row in self.rows for heading in row))
        lines = [f"| {' | '.join(_format_cell(row.get(heading)) for heading in headings)} |" for row in self.rows]
        head = [f"### {self.title}", "", f"| {' | '.join(headings)} |", f"|{'---|' * len(headings)}"]
        return "\n".join([*head, *lines, "", *([self.note, ""] if self.note else [])])


def _format_cell(value: str | int | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return f"{value:,}" if isinstance(value, int) else value or ""
