"""Rewrites the files of a database so that they no longer contain deleted rows."""

import time
from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection, Engine, Text, inspect, text
from sqlalchemy.exc import OperationalError

TIMEOUT_S = 20.0
# A checkpoint or VACUUM FULL blocks the node while it waits for a reader, so each attempt has a short timeout.
_LOCK_TIMEOUT_MS, _RETRY_DELAY_S = 500, 0.2
_LOCK_NOT_AVAILABLE = "55P03"
# An open transaction in any database of the cluster lowers the horizon of this connection's snapshot, and so of VACUUM.
_OLDER_SNAPSHOTS = text(
    """
    SELECT holder FROM (
        SELECT 'PostgreSQL process ' || pid AS holder, backend_xmin AS xmin FROM pg_stat_activity
            WHERE (datname = current_database() OR datname IS NULL) AND pid <> pg_backend_pid()
        UNION ALL SELECT 'PostgreSQL process ' || pid, backend_xid FROM pg_stat_activity
        UNION ALL SELECT 'replication slot ' || slot_name, xmin FROM pg_replication_slots
        UNION ALL SELECT 'prepared transaction ' || gid, transaction FROM pg_prepared_xacts
    ) AS snapshots WHERE age(xmin) > age(CAST(:horizon AS xid))
    """
)


class CompactionBlockedError(Exception):
    """Another connection can still see the deleted rows, so they cannot be removed from the files."""


def compact_database(engine: Engine) -> None:
    """Rewrite the files of the database of `engine` without its deleted rows.

    Each step waits up to `TIMEOUT_S` for transactions that began before the deletion, and then raises
    CompactionBlockedError.
    """
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        try:
            (_compact_sqlite if engine.name == "sqlite" else _compact_postgresql)(connection)
        finally:
            connection.invalidate()  # its short lock timeout must not return to the pool


def _compact_sqlite(connection: Connection) -> None:
    def truncate_wal() -> str | None:
        is_busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
        return f"another reader of {connection.engine.url.database}" if is_busy else None

    connection.exec_driver_sql("VACUUM")  # for pages that were freed without secure_delete
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT_MS}")
    _retry_while_blocked(truncate_wal)


def _compact_postgresql(connection: Connection) -> None:
    """Rewrite all tables and pg_statistic, which holds sampled values.

    VACUUM FULL copies the dead rows that a snapshot can still see, so older snapshots must end first.
    """

    def execute_unless_locked(statement: str) -> str | None:
        try:
            connection.exec_driver_sql(statement)
        except OperationalError as error:
            if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                raise
            return f"another PostgreSQL session, whose lock blocks `{statement}`,"
        return None

    connection.exec_driver_sql(f"SET lock_timeout = {_LOCK_TIMEOUT_MS}")
    inspector, quote = inspect(connection), connection.dialect.identifier_preparer.quote
    table_names = inspector.get_table_names()
    for name in table_names:
        statement = f"ANALYZE {quote(name)}"
        if not connection.exec_driver_sql(f"SELECT EXISTS (SELECT FROM {quote(name)})").scalar():
            # ANALYZE keeps the statistics of an empty table. Setting a column's type drops them.
            columns = [column["name"] for column in inspector.get_columns(name) if isinstance(column["type"], Text)]
            if changes := ", ".join(f"ALTER {quote(column)} TYPE text" for column in columns):
                statement = f"ALTER TABLE {quote(name)} {changes}"
        _retry_while_blocked(partial(execute_unless_locked, statement))
    horizon = connection.exec_driver_sql("SELECT pg_current_xact_id()::xid::text").scalar()
    _retry_while_blocked(lambda: connection.scalar(_OLDER_SNAPSHOTS, {"horizon": horizon}))
    for name in (*table_names, "pg_statistic"):
        _retry_while_blocked(partial(execute_unless_locked, f"VACUUM FULL {quote(name)}"))


def _retry_while_blocked(attempt: Callable[[], str | None]) -> None:
    """Repeat `attempt`, which returns a description of its blocker or None on success, for up to `TIMEOUT_S`."""
    deadline = time.monotonic() + TIMEOUT_S
    while blocker := attempt():
        if time.monotonic() >= deadline:
            raise CompactionBlockedError(f"{blocker} has held a transaction for over {TIMEOUT_S:g} s")
        time.sleep(_RETRY_DELAY_S)
