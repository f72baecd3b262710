from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from db.database import LATEST_MIGRATION, Database, NewerDatabaseError, create_alembic_config
from db.tables import Base, Exam, Patient


@pytest.fixture
def database(tmp_path):
    return Database(f"sqlite:///{tmp_path}/test.sqlite")


def test_migrations_create_schema_of_orm_tables(database):
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
        assert ScriptDirectory.from_config(create_alembic_config(connection)).get_current_head() == LATEST_MIGRATION
        assert connection.scalar(text("PRAGMA journal_mode")) == "wal"


def test_database_rejects_format_of_later_release(database):
    with database.begin_write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(NewerDatabaseError):
        Database(database.engine.url)


def test_constraints_reject_duplicate_patient_and_exam_without_patient(database):
    with database.begin_write() as session:
        session.add_all(Patient(dicom_id="1", issuer=issuer, name="") for issuer in ("North", "South", ""))
    for row in (Patient(dicom_id="1", issuer="", name="Other"), Exam(patient_id=99)):
        with pytest.raises(IntegrityError), database.begin_write() as session:
            session.add(row)


def test_begin_write_serialises_concurrent_updates(database):
    def append_to_name(_):
        with database.begin_write() as session:
            session.get_one(Patient, 1).name += "x"

    with database.begin_write() as session:
        session.add(Patient(dicom_id="1", issuer="", name=""))
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(append_to_name, range(40)))
    with database.begin_read() as session:
        assert session.get_one(Patient, 1).name == "x" * 40
