"""The numbers of an erased patient and their results are not given again. PostgreSQL never did that."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    connection = op.get_bind()
    if connection.engine.name != "sqlite":
        return
    # Alembic's batch mode would rename a new table into place, which does not make up for the rows that were dropped.
    op.execute("PRAGMA defer_foreign_keys = ON")
    for name in ("patients", "results"):
        table = sa.Table(name, sa.MetaData(), autoload_with=connection, sqlite_autoincrement=True)
        op.execute(f"CREATE TABLE kept AS SELECT * FROM {name}")
        table.drop(connection)
        table.create(connection)
        op.execute(f"INSERT INTO {name} SELECT * FROM kept")
        op.drop_table("kept")
