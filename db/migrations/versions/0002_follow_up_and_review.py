"""Follow-up, review, workers and storage commitment. Deliveries move from results to their outputs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _create_tables()
    _add_columns()
    _move_deliveries()
    _add_commitment()
    # The queue of format 0001 is not resumed, so what was in it is due again.
    op.execute(
        "UPDATE exams SET due_at = last_received_at "
        "WHERE due_at IS NULL AND state IN ('receiving', 'queued', 'processing')"
    )


def _add_columns() -> None:
    op.add_column("exams", sa.Column("is_quiet", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("exams", sa.Column("attention", sa.Integer(), server_default="0", nullable=False))
    op.create_index("ix_exams_attention", "exams", ["attention", "id"])
    op.execute(
        "UPDATE exams SET attention = 5 WHERE state IN ('held', 'failed') AND id IN (SELECT exam_id FROM series)"
    )
    op.add_column("instances", sa.Column("is_committed", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.execute("UPDATE instances SET is_committed = true")  # they were stored when nothing was ever removed
    op.add_column("exams", sa.Column("mishaps", sa.Integer(), server_default="0", nullable=False))
    op.add_column("exams", sa.Column("was_thinned", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.create_index("ix_exams_state_attention", "exams", ["state", "attention", "id"])
    op.create_index("ix_exams_was_thinned", "exams", ["was_thinned", "last_received_at"])
    op.add_column("exams", sa.Column("chosen_series", sa.JSON()))
    # Alembic would rebuild the table on SQLite, which the exams' foreign key forbids.
    op.execute(
        "ALTER TABLE patients ADD merged_into_id INTEGER CONSTRAINT fk_patients_merged_into_id REFERENCES patients (id)"
    )
    op.add_column("patients", sa.Column("lesions_numbered", sa.Integer(), server_default="0", nullable=False))
    op.add_column("patients", sa.Column("revision", sa.Uuid()))
    op.add_column("patients", sa.Column("due_at", sa.DateTime()))
    op.create_index("ix_patients_revision", "patients", ["revision"])
    op.create_index("ix_patients_due_at", "patients", ["due_at"])
    op.create_index("ix_patients_merged_into_id", "patients", ["merged_into_id"])
    op.add_column("results", sa.Column("is_for_pacs", sa.Boolean(), server_default=sa.true(), nullable=False))
    op.add_column("results", sa.Column("destinations", sa.JSON()))
    op.add_column("results", sa.Column("author", sa.Text(), server_default="", nullable=False))
    op.add_column("results", sa.Column("review", sa.String(20), server_default="unreviewed", nullable=False))
    op.add_column("results", sa.Column("reviewer", sa.Text(), server_default="", nullable=False))
    op.add_column("results", sa.Column("reviewed_at", sa.DateTime()))
    op.add_column("results", sa.Column("wants_review", sa.Boolean(), server_default=sa.false(), nullable=False))


def _move_deliveries() -> None:
    for kind in ("seg", "sr"):
        uid = f"summary -> 'objects' ->> '{kind}'"
        if op.get_bind().engine.name == "sqlite":
            uid = f"json_extract(summary, '$.objects.{kind}')"
        op.execute(
            "INSERT INTO outputs (result_id, kind, folder, sop_instance_uid, gist, created_at, superseded_at) "
            f"SELECT id, '{kind}', folder, {uid}, '', created_at, superseded_at FROM results ORDER BY id"
        )
    op.add_column("deliveries", sa.Column("output_id", sa.Integer()))
    op.add_column("deliveries", sa.Column("due_at", sa.DateTime()))
    own = "FROM outputs WHERE outputs.result_id = deliveries.result_id AND outputs.kind = deliveries.kind"
    op.execute(f"UPDATE deliveries SET output_id = (SELECT id {own})")
    op.execute(f"UPDATE deliveries SET due_at = (SELECT created_at {own}) WHERE state = 'pending'")
    with op.batch_alter_table("deliveries") as table:
        table.alter_column("output_id", nullable=False)
        table.drop_constraint("uq_deliveries_result_id", type_="unique")
        table.drop_constraint("fk_deliveries_result_id", type_="foreignkey")
        for column in ("kind", "sop_instance_uid", "result_id"):
            table.drop_column(column)
        table.create_unique_constraint("uq_deliveries_output_id", ["output_id", "destination"])
        table.create_foreign_key("fk_deliveries_output_id", "outputs", ["output_id"], ["id"])
        table.create_index("ix_deliveries_due_at", ["due_at"])
        table.create_index("ix_deliveries_state", ["state"])


def _create_tables() -> None:
    op.create_table(
        "workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("setup", sa.JSON(), nullable=False),
        sa.Column("started_at", sa.DateTime(), nullable=False),
        sa.Column("seen_at", sa.DateTime()),
        sa.PrimaryKeyConstraint("name", name="pk_workers"),
    )
    op.create_table(
        "alerts",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("kind", "number", name="pk_alerts"),
    )
    op.create_table(
        "searches",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("dicom_id", sa.Text(), nullable=False),
        sa.Column("issuer", sa.Text(), nullable=True),
        sa.Column("before", sa.Date(), nullable=True),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("was_answered", sa.Boolean(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("problem", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("due_at", sa.DateTime(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_searches"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_searches_dicom_id", "searches", ["dicom_id"])
    op.create_index("ix_searches_due_at", "searches", ["due_at"])
    op.create_index("ix_searches_state", "searches", ["state"])
    op.create_table(
        "users",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.String(20), nullable=False),
        sa.Column("password_hash", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_users"),
        sa.UniqueConstraint("name", name="uq_users_name"),
    )
    op.create_table(
        "audit",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("patient_id", sa.Integer(), nullable=True),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["patient_id"], ["patients.id"], name="fk_audit_patient_id"),
        sa.PrimaryKeyConstraint("id", name="pk_audit"),
    )
    op.create_index("ix_audit_patient_id", "audit", ["patient_id", "at"])
    op.create_table(
        "events",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("patient_id", sa.Integer(), nullable=False),
        sa.Column("date", sa.Date(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["patient_id"], ["patients.id"], name="fk_events_patient_id"),
        sa.PrimaryKeyConstraint("id", name="pk_events"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_events_patient_id", "events", ["patient_id"])
    op.create_table(
        "priors",
        sa.Column("study_instance_uid", sa.Text(), nullable=False),
        sa.Column("search_id", sa.Integer(), nullable=True),
        sa.Column("date", sa.Date(), nullable=True),
        sa.Column("state", sa.String(20), nullable=False),
        sa.ForeignKeyConstraint(["search_id"], ["searches.id"], name="fk_priors_search_id"),
        sa.PrimaryKeyConstraint("study_instance_uid", name="pk_priors"),
    )
    op.create_index("ix_priors_search_id", "priors", ["search_id"])
    op.create_table(
        "tokens",
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Integer(), nullable=False),
        sa.Column("is_session", sa.Boolean(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_tokens_user_id"),
        sa.PrimaryKeyConstraint("sha256", name="pk_tokens"),
    )
    op.create_index("ix_tokens_user_id", "tokens", ["user_id"])
    op.create_table(
        "assessments",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_assessments_exam_id"),
        sa.PrimaryKeyConstraint("id", name="pk_assessments"),
    )
    op.create_index("ix_assessments_exam_id", "assessments", ["exam_id"])
    op.create_table(
        "alignments",
        sa.Column("earlier_id", sa.Integer(), nullable=False),
        sa.Column("later_id", sa.Integer(), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["earlier_id"], ["results.id"], name="fk_alignments_earlier_id"),
        sa.ForeignKeyConstraint(["later_id"], ["results.id"], name="fk_alignments_later_id"),
        sa.PrimaryKeyConstraint("earlier_id", "later_id", name="pk_alignments"),
    )
    op.create_index("ix_alignments_later_id", "alignments", ["later_id"])
    op.create_table(
        "comparisons",
        sa.Column("result_id", sa.Integer(), nullable=False),
        sa.Column("person_id", sa.Integer(), nullable=False),
        sa.Column("basis", sa.Text(), nullable=False),
        sa.Column("frame", sa.Integer(), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["person_id"], ["patients.id"], name="fk_comparisons_person_id"),
        sa.ForeignKeyConstraint(["result_id"], ["results.id"], name="fk_comparisons_result_id"),
        sa.PrimaryKeyConstraint("result_id", name="pk_comparisons"),
    )
    op.create_index("ix_comparisons_person_id", "comparisons", ["person_id"])
    op.create_table(
        "outputs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("result_id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("sop_instance_uid", sa.Text(), nullable=False),
        sa.Column("gist", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("superseded_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(["result_id"], ["results.id"], name="fk_outputs_result_id"),
        sa.PrimaryKeyConstraint("id", name="pk_outputs"),
    )
    op.create_index("ix_outputs_result_id", "outputs", ["result_id"])
    op.create_table(
        "proposals",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("result_id", sa.Integer(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("volumes_ml", sa.JSON(), nullable=False),
        sa.Column("problem", sa.Text(), nullable=False),
        sa.Column("review", sa.String(20), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["exam_id"], ["exams.id"], name="fk_proposals_exam_id"),
        sa.ForeignKeyConstraint(["result_id"], ["results.id"], name="fk_proposals_result_id"),
        sa.PrimaryKeyConstraint("id", name="pk_proposals"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_proposals_exam_id", "proposals", ["exam_id"])
    op.create_index("ix_proposals_review", "proposals", ["review"])


def _add_commitment() -> None:
    op.add_column("deliveries", sa.Column("transaction_uid", sa.Text()))
    op.create_index("ix_deliveries_transaction_uid", "deliveries", ["transaction_uid"])
    op.create_table(
        "commitments",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("caller", sa.Text(), nullable=False),
        sa.Column("transaction_uid", sa.Text(), nullable=False),
        sa.Column("instances", sa.JSON(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("due_at", sa.DateTime()),
        sa.PrimaryKeyConstraint("id", name="pk_commitments"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_commitments_due_at", "commitments", ["due_at"])
