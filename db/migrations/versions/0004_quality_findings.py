"""Quality findings, notices to destinations, numbers for NE lesions, rejection notes and body parts."""

from datetime import UTC, datetime
from uuid import uuid4

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("patients", sa.Column("ne_lesions_numbered", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("exams", sa.Column("hold_code", sa.Text(), nullable=False, server_default=""))
    op.add_column("results", sa.Column("accepted_findings", sa.JSON()))
    for name in ("coverage_basis", "coverage_error"):
        op.add_column("results", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    _attach_outputs_to_exams()
    _add_intake_columns()
    _create_rejections()
    _schedule_comparisons()


def _schedule_comparisons() -> None:
    """The new checks can withdraw a category that PACS has, so the node compares every patient's exams again."""
    revision_value = sa.bindparam("revision", uuid4(), type_=sa.Uuid())
    now = sa.bindparam("now", datetime.now(UTC).replace(tzinfo=None), type_=sa.DateTime())
    statement = sa.text("UPDATE patients SET revision = :revision, due_at = :now WHERE merged_into_id IS NULL")
    op.execute(statement.bindparams(revision_value, now))


def _add_intake_columns() -> None:
    for table, name in (("priors", "is_indexed"), ("priors", "was_sent"), ("instances", "is_declared_brain")):
        op.add_column(table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute("UPDATE priors SET is_indexed = true WHERE state = 'done'")
    op.add_column("patients", sa.Column("discarded_studies", sa.JSON()))
    op.add_column("exams", sa.Column("is_brain", sa.Boolean(), nullable=False, server_default=sa.true()))
    op.add_column("exams", sa.Column("overruled_copies", sa.JSON()))
    op.add_column("instances", sa.Column("study_instance_uid", sa.Text()))
    # The others stay NULL, which makes the node read their headers: see node/stages/ingest/backfill.py.
    op.execute(
        "UPDATE instances SET study_instance_uid = (SELECT study_instance_uid FROM series WHERE series.id = series_id) "
        "WHERE state = 'in use' "
        "AND series_id IN (SELECT id FROM series WHERE exam_id IN (SELECT exam_id FROM results))"
    )
    op.create_index("ix_instances_study_instance_uid", "instances", ["study_instance_uid"])
    # The time of a discard was not recorded, so its retention period starts now.
    now = sa.bindparam("now", datetime.now(UTC).replace(tzinfo=None), type_=sa.DateTime())
    op.execute(sa.text("UPDATE instances SET received_at = :now WHERE state = 'overruled'").bindparams(now))


def _create_rejections() -> None:
    op.create_table(
        "rejections",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("note_id", sa.Integer(), nullable=False),
        sa.Column("series_instance_uid", sa.Text(), nullable=False),
        sa.Column("sop_instance_uid", sa.Text(), nullable=False),
        sa.Column("dicom_id", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="pk_rejections"),
        sa.ForeignKeyConstraint(["note_id"], ["instances.id"], name="fk_rejections_note_id", ondelete="CASCADE"),
    )
    for column in ("note_id", "sop_instance_uid"):
        op.create_index(f"ix_rejections_{column}", "rejections", [column])


def _attach_outputs_to_exams() -> None:
    """A notice is an output of an exam that need not have a result."""
    is_sqlite = op.get_bind().engine.name == "sqlite"
    op.add_column("outputs", sa.Column("content", sa.LargeBinary()))
    op.add_column("outputs", sa.Column("exam_id", sa.Integer()))
    op.execute("UPDATE outputs SET exam_id = (SELECT exam_id FROM results WHERE results.id = outputs.result_id)")
    if is_sqlite:  # batch mode drops the table, which fails while deliveries refer to its rows
        op.execute("CREATE TABLE deliveries_copy AS SELECT * FROM deliveries")
        op.execute("DELETE FROM deliveries")
    with op.batch_alter_table("outputs") as table:
        table.alter_column("exam_id", nullable=False)
        table.alter_column("result_id", nullable=True)
        table.create_foreign_key("fk_outputs_exam_id", "exams", ["exam_id"], ["id"])
        table.create_index("ix_outputs_exam_id", ["exam_id"])
    if is_sqlite:
        op.execute("INSERT INTO deliveries SELECT * FROM deliveries_copy")
        op.drop_table("deliveries_copy")
