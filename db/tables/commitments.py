"""Requests for storage commitment."""

import datetime as dt

from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column

from db.tables.base import Base, utc_now


class Commitment(Base):
    """A caller's storage commitment request. The row is deleted once its report is sent or the retries end."""

    __tablename__ = "commitments"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    caller: Mapped[str]
    transaction_uid: Mapped[str]
    instances: Mapped[list[tuple[str, str]]] = mapped_column(JSON)
    """The SOP class UID and SOP instance UID of each requested object."""
    attempt_count: Mapped[int] = mapped_column("attempts", default=0)
    created_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
    due_at: Mapped[dt.datetime | None] = mapped_column(default=utc_now, index=True)
