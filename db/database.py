"""Connections, transactions and upgrades."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session

from db.copying import copy_rows, reflect_tables

if TYPE_CHECKING:
    from alembic.config import Config

# Duplicated here so that a command can check for pending migrations without importing Alembic.
LATEST_MIGRATION = "0005"
# Without these, a connection to an unreachable server blocks for hours.
POSTGRESQL_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}


class NewerDatabaseError(Exception):
    """A later release has upgraded the database."""


def create_database_engine(url: str | URL) -> Engine:
    """Create an engine for `url`. Its errors omit statement parameters, which can contain patient data."""
    is_sqlite = make_url(url).get_backend_name() == "sqlite"
    connect_args = {} if is_sqlite else POSTGRESQL_TIMEOUTS
    engine = create_engine(url, pool_pre_ping=True, hide_parameters=True, connect_args=connect_args)
    if is_sqlite:
        event.listen(engine, "connect", _configure_sqlite)
    return engine


def is_outage(error: BaseException) -> bool:
    """Return whether `error` is an operational error of the database, a pool timeout or a lost connection."""
    return isinstance(error, OperationalError | PoolTimeoutError) or (
        isinstance(error, DBAPIError) and error.connection_invalidated
    )


def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in ("busy_timeout = 60000", "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
    connection.execute("PRAGMA secure_delete = ON")  # overwrites deleted rows, instead of only unlinking them


def create_alembic_config(connection: Connection) -> Config:
    """Return an Alembic configuration that runs the migrations on `connection`."""
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


class Database:
    """The database at `url`. The constructor creates or upgrades its tables, or raises NewerDatabaseError.

    Before an upgrade, `before_upgrade` is called with the database and the ID of its current migration.
    """

    idle_timeout_s: float = 0
    """PostgreSQL ends a write transaction that is idle for this long, so that a dead machine releases the lock."""

    def __init__(self, url: str | URL, before_upgrade: Callable[[Database, str], None] | None = None) -> None:
        self.engine = create_database_engine(url)
        with self.begin_read() as session:
            migration = _get_current_migration(session.connection())
        if migration > LATEST_MIGRATION:
            raise NewerDatabaseError(f"its format is {migration}, and this release supports up to {LATEST_MIGRATION}")
        if migration < LATEST_MIGRATION:
            from alembic import command

            if migration and before_upgrade:
                before_upgrade(self, migration)
            with self.begin_write() as session:
                command.upgrade(create_alembic_config(session.connection()), "head")

    def copy_to_sqlite(self, path: Path) -> None:
        """Copy the database in its current format, from either engine, to the empty SQLite file `path`."""
        if self.engine.name == "sqlite":
            self._execute_autocommit("VACUUM INTO :copy", copy=str(path))
            return
        from alembic import command

        target_engine = create_database_engine(URL.create("sqlite", database=str(path)))
        with self.begin_read() as session, target_engine.begin() as target:
            source = session.connection()
            command.upgrade(create_alembic_config(target), _get_current_migration(source))
            copy_rows(source, target, reflect_tables(source, inspect(target).get_table_names()))
        target_engine.dispose()

    def is_reachable(self) -> bool:
        """Return whether the database executes a trivial query."""
        try:
            self._execute_autocommit("SELECT 1")
        except DBAPIError, PoolTimeoutError:
            return False
        return True

    def _execute_autocommit(self, statement: str, **parameters: str) -> None:
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text(statement), parameters)

    @contextmanager
    def begin_read(self) -> Iterator[Session]:
        """Yield a session that reads a consistent snapshot and never waits for a writer."""
        with self._begin_transaction("BEGIN", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ") as session:
            yield session

    @contextmanager
    def begin_write(self) -> Iterator[Session]:
        """Yield a session that holds the global write lock, so that what it reads stays valid until it commits."""
        timeout = f"set_config('idle_in_transaction_session_timeout', '{self.idle_timeout_s * 1000:.0f}', true)"
        with self._begin_transaction("BEGIN IMMEDIATE", f"SELECT {timeout}, pg_advisory_xact_lock(11112)") as session:
            yield session

    @contextmanager
    def _begin_transaction(self, sqlite_statement: str, postgresql_statement: str) -> Iterator[Session]:
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.execute(text(sqlite_statement if self.engine.name == "sqlite" else postgresql_statement))
            yield session


def _get_current_migration(connection: Connection) -> str:
    if not inspect(connection).has_table("alembic_version"):
        return ""
    return connection.scalar(text("SELECT version_num FROM alembic_version")) or ""
