"""Users of the web app, their tokens, and the audit trail."""

import datetime as dt

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column, relationship

from db.states import UserRole
from db.tables.base import Base, utc_now


class User(Base):
    """An account of the web app and the API."""

    __tablename__ = "users"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    role: Mapped[UserRole]
    password_hash: Mapped[str]

    tokens: Mapped[list[Token]] = relationship(back_populates="user", cascade="all, delete-orphan")


class Token(Base):
    """A browser session or an API key. Only its hash is stored."""

    __tablename__ = "tokens"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    is_session: Mapped[bool]
    expires_at: Mapped[dt.datetime]

    user: Mapped[User] = relationship(back_populates="tokens")


class AuditEntry(Base):
    """One action of a user or the node, including read access to a patient."""

    __tablename__ = "audit"
    __table_args__ = (Index("ix_audit_patient_id", "patient_id", "at"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    recorded_at: Mapped[dt.datetime] = mapped_column("at", default=utc_now)
    actor: Mapped[str]
    action: Mapped[str]
    patient_id: Mapped[int | None] = mapped_column(ForeignKey("patients.id"))
    detail: Mapped[str] = mapped_column(default="")
