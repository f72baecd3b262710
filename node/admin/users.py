"""Users, passwords, session tokens and API tokens."""

import hashlib
import re
import secrets
import threading
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from db.states import UserRole
from db.tables import Token, User, utc_now
from node.site import Site
from pipelines.errors import NotFoundError, UnusableInputError

PASSWORD_LENGTHS = range(12, 257)
_HASHER = PasswordHasher()
_HASH_SEMAPHORE = threading.Semaphore(2)  # each hash computation takes 64 MB


@dataclass(frozen=True)
class UserIdentity:
    """The name and role of a user, independent of a database session."""

    name: str
    role: UserRole


def generate_password() -> str:
    """Return a random password of 20 characters."""
    return secrets.token_urlsafe(15).replace("-", "x")


def list_users(site: Site) -> list[UserIdentity]:
    """Return the users of `site`, sorted by name."""
    with site.database.begin_read() as session:
        return [UserIdentity(user.name, user.role) for user in session.scalars(select(User).order_by(User.name))]


def add_user(site: Site, name: str, role: UserRole, password: str) -> None:
    """Add the user `name` with `role` and `password`. Raise UnusableInputError if `name` is invalid or taken."""
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name := _normalise_name(name)):
        raise UnusableInputError("A user's name has up to 64 letters, digits, dots, dashes and @, and no spaces.")
    password_hash = _hash_password(password)
    with site.database.begin_write() as session:
        if _find_user(session, name):
            raise UnusableInputError(f'The user "{name}" exists already.')
        session.add(User(name=name, role=role, password_hash=password_hash))
        site.add_audit_entry(session, "add user", None, f"{name} as {role}")


def update_user(site: Site, name: str, *, role: UserRole | None = None, password: str | None = None) -> None:
    """Set the `role` or `password` of the user `name`. A new password revokes the user's sessions and tokens."""
    password_hash = None if password is None else _hash_password(password)
    with site.database.begin_write() as session:
        user = _get_user(session, name)
        if role:
            user.role = role
            site.add_audit_entry(session, "change role", None, f"{user.name} to {role}")
        if password_hash:
            user.password_hash, user.tokens = password_hash, []
            site.add_audit_entry(session, "change password", None, user.name)


def remove_user(site: Site, name: str) -> None:
    """Delete the user `name`."""
    with site.database.begin_write() as session:
        session.delete(user := _get_user(session, name))
        site.add_audit_entry(session, "remove user", None, user.name)


def verify_password(site: Site, name: str, password: str) -> bool:
    """Return whether `password` belongs to the user `name`. The duration does not reveal whether the user exists."""
    with site.database.begin_read() as session:
        user = _find_user(session, name)
    try:
        with _HASH_SEMAPHORE:
            _HASHER.verify(user.password_hash if user else _get_dummy_hash(), password.encode(errors="replace"))
    except VerificationError:
        return False
    return user is not None


def issue_token(site: Site, name: str, lifetime: timedelta, *, is_session: bool) -> str:
    """Return a new session or API token for the user `name`, valid for `lifetime`. Only its hash is stored."""
    token = f"gn_{secrets.token_urlsafe(32)}"
    with site.database.begin_write() as session:
        session.execute(delete(Token).where(Token.expires_at < utc_now()))
        user = _get_user(session, name)
        session.add(Token(sha256=_hash_token(token), user=user, is_session=is_session, expires_at=utc_now() + lifetime))
        site.add_audit_entry(session, "log in" if is_session else "issue token", None, user.name)
    return token


def revoke_token(site: Site, token: str) -> None:
    """Invalidate `token`, if it exists."""
    with site.database.begin_write() as session:
        session.execute(delete(Token).where(Token.sha256 == _hash_token(token)))


def revoke_tokens(site: Site, name: str) -> None:
    """Invalidate all sessions and API tokens of the user `name`."""
    with site.database.begin_write() as session:
        _get_user(session, name).tokens = []
        site.add_audit_entry(session, "revoke tokens", None, _normalise_name(name))


def authenticate_token(site: Site, token: str, *, is_session: bool) -> UserIdentity | None:
    """Return the owner of `token`, or None if it is unknown, expired or not of the kind that `is_session` gives."""
    with site.database.begin_read() as session:
        row = session.get(Token, _hash_token(token))
        is_valid = row and row.is_session == is_session and row.expires_at > utc_now()
        return UserIdentity(row.user.name, row.user.role) if row and is_valid else None


def _normalise_name(name: str) -> str:
    return name.strip().casefold()


def _find_user(session: Session, name: str) -> User | None:
    return session.scalar(select(User).where(User.name == _normalise_name(name))) if name.isprintable() else None


def _get_user(session: Session, name: str) -> User:
    if user := _find_user(session, name):
        return user
    raise NotFoundError(f'There is no user "{name}". `glionode users list` names them.')


def _hash_password(password: str) -> str:
    if len(password) not in PASSWORD_LENGTHS:
        raise UnusableInputError(f"A password has {PASSWORD_LENGTHS[0]} to {PASSWORD_LENGTHS[-1]} characters.")
    with _HASH_SEMAPHORE:
        return _HASHER.hash(password.encode(errors="replace"))


@cache
def _get_dummy_hash() -> str:
    return _HASHER.hash(generate_password())


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
