"""Deletion of a patient's rows from a database of any format: the site's database, or a pre-upgrade copy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Engine, MetaData, Table, inspect, or_, select, tuple_
from sqlalchemy.exc import DatabaseError

from db.compaction import compact_database
from db.copying import reflect_tables
from db.database import create_database_engine
from db.states import InstanceState
from db.tables import Patient
from node.site import DATABASE_FILE, Site, get_sqlite_url
from pipelines.errors import SetupError

_BATCH_SIZE = 5000


class PatientKey(NamedTuple):
    """The patient ID and issuer that identify a patient record."""

    dicom_id: str
    issuer: str

    @property
    def title(self) -> str:
        return Patient(dicom_id=self.dicom_id, issuer=self.issuer).title


@dataclass(frozen=True)
class RowSelection:
    """The rows to delete. It contains no row IDs, because those can differ between the database and its copies."""

    keys: set[PatientKey]
    hashes: set[str]
    study_uids: set[str]
    output_uids: set[str]
    """The SOP instance UIDs of the outputs that name the patient in other patients' exams."""
    replacement_names: dict[PatientKey, str]


def delete_rows(connection: Connection, metadata: MetaData, selection: RowSelection) -> None:
    """Delete the rows of `selection` from the tables in `metadata`.

    Exams are also matched by their images, because a copy can have an exam under the ID that it was moved from.
    """
    tables = metadata.tables
    patients, exams, series, instances = (tables[name] for name in ("patients", "exams", "series", "instances"))
    for hashes in batched(selection.hashes, _BATCH_SIZE, strict=False):
        is_erased = instances.c.sha256.in_(hashes)
        query = select(series.c.exam_id).join(instances).where(is_erased, instances.c.state == InstanceState.IN_USE)
        _delete_with_dependents(connection, exams, exams.c.id.in_(set(connection.scalars(query))))
        _delete_with_dependents(connection, instances, is_erased)
    _delete_with_dependents(connection, patients, _match_keys(patients, selection.keys))
    for key, name in selection.replacement_names.items():
        connection.execute(patients.update().where(_match_keys(patients, {key})).values(name=name))
    if "searches" not in tables:  # format 0001 has no priors, outputs or audit trail either
        return
    outputs, searches, priors, audit = (tables[name] for name in ("outputs", "searches", "priors", "audit"))
    _delete_with_dependents(connection, outputs, outputs.c.sop_instance_uid.in_(selection.output_uids))
    is_unshared = searches.c.dicom_id.not_in(select(patients.c.dicom_id))
    has_id = searches.c.dicom_id.in_({key.dicom_id for key in selection.keys})
    _delete_with_dependents(connection, searches, or_(_match_keys(searches, selection.keys), has_id & is_unshared))
    has_no_exam = priors.c.study_instance_uid.not_in(select(series.c.study_instance_uid))
    for study_uids in batched(selection.study_uids, _BATCH_SIZE, strict=False):
        _delete_with_dependents(connection, priors, priors.c.study_instance_uid.in_(study_uids) & has_no_exam)
    # Another patient's audit entry for a merge or a move contains the erased ID.
    titles = "|".join(re.escape(key.title) for key in selection.keys)
    entries = select(audit.c.id, audit.c.detail).where(audit.c.action.in_(("merge", "unmerge", "move")))
    for entry_id, detail in connection.execute(entries).all():
        if re.search(rf"(^| and | from | to )({titles})($| and | to )", detail):
            connection.execute(audit.update().where(audit.c.id == entry_id).values(detail=""))


def find_issuers_in_copies(site: Site, patient_id: str) -> set[str]:
    """Return the issuers of `patient_id` in the database copies of `site`."""
    issuers: set[str] = set()
    for path in _list_copies(site):
        with _open_copy(path) as engine, engine.connect() as connection:
            if inspect(connection).has_table("patients"):
                issuers.update(connection.scalars(select(Patient.issuer).where(Patient.dicom_id == patient_id)))
    return issuers


def erase_from_copies(site: Site, selection: RowSelection) -> None:
    """Delete `selection` from the database copies of `site`, which stay usable for all other patients."""
    for path in site.storage.upgrade_backups.glob(".*.sqlite*"):  # left by an interrupted upgrade
        path.unlink()
    for path in _list_copies(site):
        with _open_copy(path) as engine:
            with engine.begin() as connection:
                if "patients" in (table_names := inspect(connection).get_table_names()):
                    delete_rows(connection, reflect_tables(connection, table_names), selection)
            compact_database(engine)


def _list_copies(site: Site) -> list[Path]:
    paths = list(site.storage.upgrade_backups.rglob("[!.]*.sqlite"))
    return paths if site.database.engine.name == "sqlite" else [*paths, *site.storage.root.glob(DATABASE_FILE)]


@contextmanager
def _open_copy(path: Path) -> Iterator[Engine]:
    """Yield an engine for the copy at `path`. Opening it as a `Database` would upgrade it."""
    engine = create_database_engine(get_sqlite_url(path))
    try:
        yield engine
    except DatabaseError as error:
        raise SetupError(
            f"The database copy {path} may hold the patient, and cannot be edited: {error.orig}. "
            "Delete it, and repeat this command."
        ) from error
    finally:
        engine.dispose()


def _match_keys(table: Table, keys: set[PatientKey]) -> ColumnElement[bool]:
    return tuple_(table.c.dicom_id, table.c.issuer).in_(list(map(tuple, keys)))


def _delete_with_dependents(connection: Connection, table: Table, condition: ColumnElement[bool]) -> None:
    """Delete the rows of `table` that match `condition`, and all rows that depend on them.

    Every foreign key is followed, so a new table is covered automatically. A self-reference (a merge) is set to NULL.
    """
    for dependent in reversed(table.metadata.sorted_tables):
        for foreign_key in (key for key in dependent.foreign_keys if key.column.table is table):
            is_dependent = foreign_key.parent.in_(select(foreign_key.column).where(condition).correlate(None))
            if dependent is table:
                connection.execute(table.update().where(is_dependent).values({foreign_key.parent: None}))
            else:
                _delete_with_dependents(connection, dependent, is_dependent)
    connection.execute(table.delete().where(condition))
