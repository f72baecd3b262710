"""One installation: its settings, its files and its database."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self
from uuid import uuid4

from sqlalchemy import URL, select
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from db.database import Database, NewerDatabaseError
from db.tables import AuditEntry, Instance, Patient
from node.settings import Settings, load_settings
from node.storage import Storage, replace_atomically, sync_path
from pipelines.errors import SetupError

DATABASE_FILE = "glionode.sqlite"


def _get_shell_actor() -> str:
    return f"{os.environ.get('SUDO_USER') or os.environ.get('USER') or os.getuid()} (command line)"


@dataclass(frozen=True)
class Site:
    """The settings, storage and database of one installation, as used by `actor`."""

    settings: Settings
    storage: Storage
    database: Database
    actor: str = field(default_factory=_get_shell_actor)
    """The name that audit entries record."""

    def add_audit_entry(self, session: Session, action: str, patient: Patient | None, detail: str = "") -> None:
        """Add to `session` an entry that `actor` performed `action` on `patient`, with `detail`."""
        session.add(AuditEntry(actor=self.actor, action=action, patient_id=patient and patient.id, detail=detail))

    def check_database_matches_storage(self) -> None:
        """Raise SetupError if the storage has indexed images and the database has none.

        With the wrong database, every patient would appear to be new.
        """
        with self.database.begin_read() as session:
            is_empty = session.scalar(select(Instance.id).limit(1)) is None
        if is_empty and self.storage.has_indexed_images():
            raise SetupError(
                f"{self.storage.root} holds images, and the database knows none. Check database_url. "
                "To move to PostgreSQL, run `glionode move-database`; to start a new site, choose a new data_dir."
            )

    @classmethod
    def open(cls, config: Path) -> Self:
        """Open the site of the configuration file `config`, and create or upgrade its database.

        Raise SetupError if the database cannot be opened or is from a later release.
        """
        settings = load_settings(config)
        storage = _create_private_storage(settings)
        try:
            url = settings.database_url or get_sqlite_url(settings.data_dir / DATABASE_FILE)
            database = Database(url, partial(_copy_before_upgrade, storage))
        except NewerDatabaseError as error:
            raise SetupError(f"The database is from a later release: {error}. Upgrade glionode.") from error
        except (ArgumentError, ModuleNotFoundError) as error:
            raise SetupError(
                f"Correct database_url in {config}. It looks like postgresql+psycopg://user@host/name."
            ) from error
        except DBAPIError as error:
            raise SetupError(
                f"The database cannot be opened: {error.orig}. Check data_dir and database_url."
            ) from error
        return cls(settings, storage, database)


def _create_private_storage(settings: Settings) -> Storage:
    """Open the storage of `settings`, and set the umask so that only the owner can read what this process writes."""
    os.umask(0o077)
    inbox = settings.data_dir / "inbox"
    if os.geteuid() == 0 and inbox.exists() and inbox.stat().st_uid != 0:
        raise SetupError(
            f"The node could not read what root writes into {settings.data_dir}. "
            f"Run this as its owner: sudo -u '#{inbox.stat().st_uid}' glionode ..."
        )
    for path in settings.data_dir.glob("*.sqlite*"):
        with suppress(FileNotFoundError):
            if path.stat().st_mode & 0o077:
                path.chmod(0o600)
    return Storage(settings.data_dir, settings.retention.reserve_gb)


def _copy_before_upgrade(storage: Storage, database: Database, format_name: str) -> None:
    if storage.is_served():
        raise SetupError(f"A node of an earlier release is serving {storage.root}. Stop it, and start this release.")
    with replace_atomically(storage.upgrade_backups / f"format-{format_name}-{uuid4().hex[:8]}.sqlite") as path:
        database.copy_to_sqlite(path)
        sync_path(path)


def get_sqlite_url(path: Path) -> URL:
    """Return the database URL of the SQLite file `path`."""
    return URL.create("sqlite", database=str(path))
