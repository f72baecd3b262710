"""The longitudinal tables: searches, priors, events, alignments, comparisons, remeasurements and assessments."""

import datetime as dt
from typing import Any

from sqlalchemy import ForeignKey, UniqueConstraint, exists, false, func, select
from sqlalchemy.orm import Mapped, column_property, mapped_column, relationship

from db.documents import AlignmentContent, ComparisonContent, Measurements, RemeasurementConditions
from db.states import FetchState, RemeasurementState
from db.tables.base import Base, DocumentType, utc_now
from db.tables.exams import Exam, Patient, Series
from db.tables.results import Result


class Search(Base):
    """A search of the archive for one patient's earlier studies."""

    __tablename__ = "searches"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    dicom_id: Mapped[str] = mapped_column(index=True)
    issuer: Mapped[str | None]
    """None if a user gave only the ID."""
    before: Mapped[dt.date | None]
    state: Mapped[FetchState] = mapped_column(default=FetchState.PENDING, index=True)
    was_answered: Mapped[bool] = mapped_column(default=False)
    failure_count: Mapped[int] = mapped_column("failures", default=0)
    error_message: Mapped[str] = mapped_column("problem", default="")
    note: Mapped[str] = mapped_column(default="")
    """Describes the studies that the archive has and that were not retrieved."""
    created_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
    due_at: Mapped[dt.datetime | None] = mapped_column(default=utc_now, index=True)

    priors: Mapped[list[Prior]] = relationship(order_by="Prior.date.desc()")

    @property
    def is_automatic(self) -> bool:
        return self.before is not None


class Prior(Base):
    """A study that a search found or that was imported, so that it is known as a prior when it arrives."""

    __tablename__ = "priors"

    study_instance_uid: Mapped[str] = mapped_column(primary_key=True)
    search_id: Mapped[int | None] = mapped_column(ForeignKey("searches.id"), index=True)
    date: Mapped[dt.date | None]
    state: Mapped[FetchState] = mapped_column(default=FetchState.PENDING)
    is_indexed: Mapped[bool] = mapped_column(default=False, server_default=false())
    """An object of the study has been indexed, whether or not it joined an exam."""
    was_sent: Mapped[bool] = mapped_column(default=False, server_default=false())
    """The study was sent to the node and is retrieved only to complete its exam, so its result is delivered."""
    has_exam: Mapped[bool] = column_property(exists().where(Series.study_instance_uid == study_instance_uid))
    unmoved_exam_id: Mapped[int | None] = column_property(
        select(func.min(Exam.id))
        .join(Series, Series.exam_id == Exam.id)
        .where(Series.study_instance_uid == study_instance_uid, ~Exam.was_moved)
        .scalar_subquery()
    )
    """The ID of the exam that contains the study, unless a user has assigned that exam to a patient."""

    @property
    def is_unfetched(self) -> bool:
        """Whether the study is neither part of an exam nor was set aside or discarded on arrival."""
        return not self.has_exam and not (self.is_indexed and self.state in (FetchState.DONE, FetchState.SKIPPED))


class Event(Base):
    """A dated clinical event of a patient, such as the end of radiotherapy."""

    __tablename__ = "events"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    date: Mapped[dt.date]
    kind: Mapped[str]
    value: Mapped[str]

    patient: Mapped[Patient] = relationship(back_populates="events")


class Alignment(Base):
    """The cached registration of two results. It takes seconds to compute, and is valid as long as both are."""

    __tablename__ = "alignments"

    earlier_id: Mapped[int] = mapped_column(ForeignKey("results.id"), primary_key=True)
    later_id: Mapped[int] = mapped_column(ForeignKey("results.id"), primary_key=True, index=True)
    content: Mapped[AlignmentContent] = mapped_column(DocumentType(AlignmentContent))


class Comparison(Base):
    """The lesions of a result, tracked from the previous exam."""

    __tablename__ = "comparisons"

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), primary_key=True)
    root_patient_id: Mapped[int] = mapped_column("person_id", ForeignKey("patients.id"), index=True)
    """The patient from whose sequence the lesion numbers were taken."""
    basis: Mapped[str]
    """A hash of the results up to this one. The comparison is valid only while it is unchanged."""
    frame: Mapped[int]
    content: Mapped[ComparisonContent] = mapped_column(DocumentType(ComparisonContent))


class Remeasurement(Base):
    """A result's aligned images, measured again under the conditions of another exam."""

    __tablename__ = "remeasurements"
    __table_args__ = (UniqueConstraint("result_id", "key"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"))
    key: Mapped[str]
    """The identifier of `conditions`."""
    conditions: Mapped[RemeasurementConditions] = mapped_column(DocumentType(RemeasurementConditions))
    """The model's fingerprint, the sequences and the slices to simulate."""
    state: Mapped[RemeasurementState] = mapped_column(default=RemeasurementState.PENDING, index=True)
    due_at: Mapped[dt.datetime | None] = mapped_column(default=utc_now, index=True)
    """None once its task is enqueued."""
    interruption_count: Mapped[int] = mapped_column(default=0)
    summary: Mapped[Measurements] = mapped_column(DocumentType(Measurements), default=Measurements())
    """The volumes, their alternatives and the lesions, under the keys of result.json."""
    labels: Mapped[bytes | None] = mapped_column(deferred=True)
    """The compressed label map. It is small, and in a row it is erased and backed up with its result."""

    result: Mapped[Result] = relationship(back_populates="remeasurements")


class Assessment(Base):
    """A stored version of an exam's assessment. Each change adds a version, with or without a new result."""

    __tablename__ = "assessments"

    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"), index=True)
    version: Mapped[int]
    content: Mapped[dict[str, Any]]
    created_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
