"""The declarative base, the column types and the clock of all tables."""

import datetime as dt
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import JSON, DateTime, Dialect, Enum, MetaData, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase

from db.documents import Document


def utc_now() -> dt.datetime:
    """Return the current time as a naive UTC datetime, as the node stores it. Scanner times are stored unconverted."""
    return dt.datetime.now(dt.UTC).replace(tzinfo=None)


class DocumentType(TypeDecorator[Document]):
    """A JSON column that holds an instance of `document_class`."""

    impl, cache_ok = JSON, True

    def __init__(self, document_class: type[Document]) -> None:
        super().__init__()
        self.document_class = document_class

    def process_bind_param(self, value: Document | None, dialect: Dialect) -> object:
        return value and value.to_json()

    def process_result_value(self, value: object, dialect: Dialect) -> Document | None:
        return None if value is None else self.document_class.model_validate(value)


class Base(DeclarativeBase):
    """The base class of all tables, with the constraint naming convention and the column type map."""

    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: Text,
        dt.datetime: DateTime,
        dict[str, Any]: JSON,
        dict[str, str]: JSON,
        dict[str, float]: JSON,
        StrEnum: Enum(StrEnum, native_enum=False, length=20, values_callable=lambda states: [str(s) for s in states]),
    }
