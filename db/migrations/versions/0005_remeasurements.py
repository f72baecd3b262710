"""Remeasurements of stored exams under the conditions of another exam."""

from datetime import UTC, datetime
from uuid import uuid4

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "remeasurements",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("result_id", sa.Integer(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("conditions", sa.JSON(), nullable=False),
        sa.Column("state", sa.String(20), nullable=False),
        sa.Column("due_at", sa.DateTime()),
        sa.Column("interruption_count", sa.Integer(), nullable=False),
        sa.Column("summary", sa.JSON(), nullable=False),
        sa.Column("labels", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id", name="pk_remeasurements"),
        sa.ForeignKeyConstraint(["result_id"], ["results.id"], name="fk_remeasurements_result_id"),
        sa.UniqueConstraint("result_id", "key", name="uq_remeasurements_result_id"),
        sqlite_autoincrement=True,
    )
    for column in ("state", "due_at"):
        op.create_index(f"ix_remeasurements_{column}", "remeasurements", [column])
    # The follow-up step requests the remeasurements, and resolves the acceptances that name no lesion.
    revision_value = sa.bindparam("revision", uuid4(), type_=sa.Uuid())
    now = sa.bindparam("now", datetime.now(UTC).replace(tzinfo=None), type_=sa.DateTime())
    statement = sa.text("UPDATE patients SET revision = :revision, due_at = :now WHERE merged_into_id IS NULL")
    op.execute(statement.bindparams(revision_value, now))
