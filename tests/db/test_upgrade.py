"""The database of each earlier release opens without loss."""

import json

import pytest
from alembic import command
from sqlalchemy import select

from db.database import LATEST_MIGRATION, Database, create_alembic_config, create_database_engine
from db.states import UNFINISHED_STATES, DeliveryState
from db.tables import Delivery, Exam, Instance, Patient, Result
from node.admin.retention import apply_retention
from node.records.orphaned_tasks import reschedule_orphaned_tasks
from node.site import Site, get_sqlite_url
from node.storage import Storage
from pipelines.errors import SetupError
from tests.db.record_format import FORMATS, snapshot_site
from tests.support.peers import write_config


def create_stored_site(directory, format_name, database_url):
    """Create a site in `directory` with the recorded database `format_name`, and return its configuration file."""
    (directory / "data").mkdir()
    with create_database_engine(database_url or f"sqlite:///{directory}/data/glionode.sqlite").begin() as connection:
        command.upgrade(create_alembic_config(connection), format_name)
        for statement in (FORMATS / f"{format_name}.sql").read_text().splitlines():
            connection.execution_options(no_parameters=True).exec_driver_sql(statement)
    return write_config(directory, top=f'database_url = "{database_url}"')


def select_expected_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, recursively."""
    if isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], value) for key, value in expected.items()}
    return (
        [select_expected_keys(*pair) for pair in zip(actual, expected, strict=True)]
        if isinstance(expected, list)
        else actual
    )


@pytest.mark.parametrize("format_name", [f"{version:04}" for version in range(1, int(LATEST_MIGRATION) + 1)])
def test_upgrade_preserves_views_and_pending_tasks_and_makes_backup(tmp_path, format_name, database_url):
    site = Site.open(create_stored_site(tmp_path, format_name, database_url))
    expected = json.loads((FORMATS / f"{format_name}.json").read_text())
    assert select_expected_keys(snapshot_site(site), expected) == expected
    reschedule_orphaned_tasks(site, [])
    with site.database.begin_read() as session:
        for due_column, is_pending in (
            (Exam.due_at, Exam.state.in_(UNFINISHED_STATES)),
            (Delivery.due_at, Delivery.state == DeliveryState.PENDING),
        ):
            assert {due_at is None for due_at in session.scalars(select(due_column).where(is_pending))} == {False}
        results = session.execute(select(Result.summary, Result.created_at).order_by(Result.id)).all()
    backup_paths = list(site.storage.upgrade_backups.glob(f"format-{format_name}-*"))
    assert len(backup_paths) == (format_name != LATEST_MIGRATION)
    for backup_path in backup_paths:
        with Database(get_sqlite_url(backup_path)).begin_read() as session:
            assert session.execute(select(Result.summary, Result.created_at).order_by(Result.id)).all() == results


def test_upgrade_from_0003_schedules_comparison_of_each_patient(tmp_path):
    with Site.open(create_stored_site(tmp_path, "0003", "")).database.begin_read() as session:
        patients = session.scalars(select(Patient).where(Patient.merged_into_id.is_(None))).all()
    assert [(patient.due_at is None, patient.revision is None) for patient in patients] == [(False, False)]


def test_retention_keeps_instances_of_format_0001(tmp_path):
    apply_retention(site := Site.open(create_stored_site(tmp_path, "0001", "")))
    with site.database.begin_read() as session:
        assert session.scalars(select(Instance.sha256)).all() == ["ab"]


def test_upgrade_is_refused_while_node_is_running(tmp_path):
    config = create_stored_site(tmp_path, "0001", "")
    with Storage(tmp_path / "data").hold_serve_lock(), pytest.raises(SetupError, match="earlier release is serving"):
        Site.open(config)
