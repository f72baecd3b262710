"""The processes of a site, and the alerts that were sent to its administrator."""

import datetime as dt

from sqlalchemy.orm import Mapped, mapped_column

from db.tables.base import Base, utc_now

SERVE_PROCESS = "serve"
"""The `Worker.name` of the process that runs the listener. Its row remains after it stops."""


class Worker(Base):
    """A `serve` or `worker` process and its last heartbeat."""

    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    device: Mapped[str]
    """The inference device. Empty if the process runs no models."""
    setup: Mapped[dict[str, str]]
    """The values that must be equal in all processes of the site."""
    started_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
    seen_at: Mapped[dt.datetime | None]
    """The time of the last heartbeat, by the process's own clock. None once it has stopped."""


class Alert(Base):
    """A fault that was reported to the webhook. The row is deleted once the fault is resolved."""

    __tablename__ = "alerts"

    kind: Mapped[str] = mapped_column(primary_key=True)
    subject_id: Mapped[int] = mapped_column("number", primary_key=True, autoincrement=False)
