"""Copies all rows between two databases, which may use different engines."""

from collections.abc import Iterable

from sqlalchemy import Connection, MetaData, Table, func, select, text

_BATCH_SIZE = 2000
_GET_SEQUENCE = {
    "sqlite": "SELECT seq FROM sqlite_sequence WHERE name = :table",
    "postgresql": "SELECT pg_sequence_last_value(pg_get_serial_sequence(:table, :key))",
}
_SET_SEQUENCE = {
    "sqlite": ("DELETE FROM sqlite_sequence WHERE name = :table", "INSERT INTO sqlite_sequence VALUES (:table, :last)"),
    "postgresql": ("SELECT setval(pg_get_serial_sequence(:table, :key), :last)",),
}


def reflect_tables(connection: Connection, table_names: Iterable[str]) -> MetaData:
    """Reflect the tables in `table_names` from `connection`, with engine-independent column types."""
    metadata = MetaData()
    metadata.reflect(connection, only=[name for name in table_names if name != "alembic_version"])
    for column in (column for table in metadata.tables.values() for column in table.columns):
        column.type = column.type.as_generic()
    return metadata


def copy_rows(source: Connection, target: Connection, metadata: MetaData) -> None:
    """Copy the rows of the tables in `metadata` from `source` to `target`.

    The tables of `target` must exist and be empty. `source` should be in a transaction with a consistent snapshot.
    """
    for table in metadata.sorted_tables:
        # A patient can be merged into a later row, so self-references are set after all rows are inserted.
        self_references = [key.parent for key in table.foreign_keys if key.column.table is table]
        null_references = dict.fromkeys(column.name for column in self_references)
        for rows in source.execute(select(table).execution_options(yield_per=_BATCH_SIZE)).mappings().partitions():
            target.execute(table.insert(), [dict(row) | null_references for row in rows])
        for column in self_references:
            for row_id, parent_id in source.execute(select(table.c.id, column).where(column.is_not(None))):
                target.execute(table.update().where(table.c.id == row_id).values({column: parent_id}))
        _copy_sequence(source, target, table)


def _copy_sequence(source: Connection, target: Connection, table: Table) -> None:
    """Copy the ID sequence of `table`. Users quote these IDs, so those of deleted rows must not be reused."""
    if table.autoincrement_column is None:
        return
    parameters = {"table": table.name, "key": table.autoincrement_column.name}
    sequence_value = source.scalar(text(_GET_SEQUENCE[source.engine.name]), parameters)
    if last_id := max(sequence_value or 0, source.scalar(select(func.max(table.autoincrement_column))) or 0):
        for statement in _SET_SEQUENCE[target.engine.name]:
            target.execute(text(statement), parameters | {"last": last_id})
