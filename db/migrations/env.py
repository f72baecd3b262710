"""Alembic's entry point. It runs inside the transaction that `Database` has opened."""

from alembic import context

from db.tables import Base

context.configure(context.config.attributes["connection"], target_metadata=Base.metadata, render_as_batch=True)
context.run_migrations()
