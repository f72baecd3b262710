"""Loading of an SQLite file into a site's empty database, for a move to PostgreSQL or a restore."""

from pathlib import Path
from uuid import uuid4

from sqlalchemy import delete, select

from db.copying import copy_rows
from db.database import Database, NewerDatabaseError
from db.tables import Base, Patient, Worker
from node.records.orphaned_tasks import reschedule_orphaned_tasks
from node.site import DATABASE_FILE, Site, get_sqlite_url
from pipelines.errors import SetupError, UnusableInputError


def move_database(site: Site) -> Path:
    """Move the SQLite database in data_dir to the configured database. Return the directory that keeps its files."""
    source, storage = site.storage.root / DATABASE_FILE, site.storage
    if site.database.engine.name == "sqlite":
        raise UnusableInputError("Set database_url to the PostgreSQL database first.")
    if not source.exists():
        raise UnusableInputError(f"There is no {source} to move.")
    with storage.hold_serve_lock():
        check_database_empty(site, "Name an empty database in database_url.")
        load_database(site, source, "move database")
        archive_directory = storage.upgrade_backups / f"moved-{uuid4().hex[:8]}"
        archive_directory.mkdir(parents=True)
        for path in list(storage.root.glob("*.sqlite*")):
            path.rename(archive_directory / path.name)
    return archive_directory


def check_database_empty(site: Site, remedy: str) -> None:
    """Raise UnusableInputError, ending in `remedy`, if the database of `site` has a patient."""
    with site.database.begin_read() as session:
        if session.scalar(select(Patient.id).limit(1)):
            raise UnusableInputError(f"The database has patients already. {remedy}")


def load_database(site: Site, path: Path, action: str) -> None:
    """Copy the SQLite file at `path` into the database of `site` in one transaction, and audit it as `action`.

    Unfinished tasks are rescheduled from the copied rows.
    """
    try:
        source_database = Database(get_sqlite_url(path))
    except NewerDatabaseError as error:
        raise SetupError(f"That database is from a later release: {error}. Upgrade glionode.") from error
    with site.database.begin_write() as target, source_database.begin_read() as source:
        for table in reversed(Base.metadata.sorted_tables):  # deletes the initial user that `init` created
            target.execute(table.delete())
        copy_rows(source.connection(), target.connection(), Base.metadata)
        target.execute(delete(Worker))
        site.add_audit_entry(target, action, None)
    source_database.engine.dispose()
    reschedule_orphaned_tasks(site, [], counts_as_interruption=False)
