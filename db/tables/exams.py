"""Patients, exams, and the received series and instances."""

import datetime as dt
from collections.abc import Iterable
from typing import TYPE_CHECKING
from uuid import UUID, uuid4

from sqlalchemy import JSON, ForeignKey, Index, UniqueConstraint, false, true
from sqlalchemy.orm import Mapped, mapped_column, relationship

from db.states import UNFINISHED_STATES, Attention, DeliveryState, ExamState, InstanceState, ReviewState
from db.tables.base import Base, utc_now

if TYPE_CHECKING:
    from db.tables.followup import Assessment, Event, Search
    from db.tables.results import Delivery, Output, Proposal, Result


class Patient(Base):
    """A patient record, identified by its patient ID and issuer."""

    __tablename__ = "patients"
    __table_args__ = (UniqueConstraint("dicom_id", "issuer"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    dicom_id: Mapped[str]
    issuer: Mapped[str]
    name: Mapped[str]
    tracking_key: Mapped[UUID] = mapped_column(default=uuid4)
    """The secret from which the patient's tracking UIDs are derived."""
    merged_into_id: Mapped[int | None] = mapped_column(ForeignKey("patients.id"), index=True)
    """The record that this one is merged into. A merge moves no rows, so it can be undone after new arrivals."""
    last_lesion_number: Mapped[int] = mapped_column("lesions_numbered", default=0, server_default="0")
    last_ne_lesion_number: Mapped[int] = mapped_column("ne_lesions_numbered", default=0, server_default="0")
    revision: Mapped[UUID | None] = mapped_column(index=True)
    """Replaced on each change that affects the comparison of the exams. None once they are compared."""
    due_at: Mapped[dt.datetime | None] = mapped_column(index=True)
    discarded_studies: Mapped[list[str] | None] = mapped_column(JSON)
    """The UIDs of the studies of which a user has discarded images. No search retrieves them again."""

    exams: Mapped[list[Exam]] = relationship(back_populates="patient", order_by="Exam.id")
    events: Mapped[list[Event]] = relationship(
        back_populates="patient", order_by="Event.id", cascade="all, delete-orphan"
    )
    merged_into: Mapped[Patient | None] = relationship(back_populates="aliases", remote_side=id)
    aliases: Mapped[list[Patient]] = relationship(back_populates="merged_into", order_by="Patient.id")
    searches: Mapped[list[Search]] = relationship(
        primaryjoin="Patient.dicom_id == foreign(Search.dicom_id)", order_by="Search.id", viewonly=True
    )
    """All searches for `dicom_id`, regardless of issuer."""

    @property
    def title(self) -> str:
        return f"{self.dicom_id} ({self.issuer})" if self.issuer else self.dicom_id

    @property
    def root_patient(self) -> Patient:
        """The record that this one resolves to through its merges, or itself."""
        return self.merged_into.root_patient if self.merged_into else self

    @property
    def records(self) -> list[Patient]:
        """This record, followed by all that are merged into it."""
        return [self, *(record for alias in self.aliases for record in alias.records)]

    @property
    def all_exams(self) -> list[Exam]:
        """The exams of all records of `root_patient`, in date order."""
        exams = (exam for record in self.root_patient.records for exam in record.exams)
        return sorted(exams, key=lambda exam: (exam.date or dt.date.min, exam.started_at or dt.datetime.min, exam.id))

    def matches_id(self, dicom_id: str, issuer: str) -> bool:
        """Return whether this record has `dicom_id` and `issuer`. An empty issuer on either side matches any."""
        return self.dicom_id == dicom_id and len({self.issuer, issuer} - {""}) < 2

    def schedule_comparison(self, delay_s: float = 0) -> None:
        """Give `root_patient` a new revision, and make its follow-up task due in at most `delay_s`."""
        patient, due_at = self.root_patient, utc_now() + dt.timedelta(seconds=delay_s)
        patient.revision, patient.due_at = uuid4(), min(patient.due_at or due_at, due_at)


class Exam(Base):
    """The series of one visit, which may span several studies."""

    __tablename__ = "exams"
    # Users quote exam IDs, so autoincrement prevents their reuse.
    __table_args__ = (
        Index("ix_exams_attention", "attention", "id"),
        Index("ix_exams_state_attention", "state", "attention", "id"),
        Index("ix_exams_was_thinned", "was_thinned", "last_received_at"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    state: Mapped[ExamState] = mapped_column(default=ExamState.RECEIVING, index=True)
    reason: Mapped[str] = mapped_column(default="")
    hold_code: Mapped[str] = mapped_column(default="", server_default="")
    """While the exam is held or failed, the code of the quality finding whose message is `reason`."""
    date: Mapped[dt.date | None]
    started_at: Mapped[dt.datetime | None]
    last_received_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
    revision: Mapped[UUID] = mapped_column(default=uuid4)
    """Replaced on each change of the images. A task that started under another revision is outdated."""
    due_at: Mapped[dt.datetime | None] = mapped_column(index=True)
    """When the validation of this revision is due. None once its task is enqueued."""
    is_rerun_requested: Mapped[bool] = mapped_column("rerun_wanted", default=False)
    was_moved: Mapped[bool] = mapped_column(default=False)
    """A user has assigned it to its patient, which overrides its headers."""
    result_is_withdrawn: Mapped[bool] = mapped_column(default=False)
    """Set from a hold or failure until it is processed again, since the cause may also affect an earlier result."""
    is_background: Mapped[bool] = mapped_column("is_quiet", default=False, server_default=false())
    """Its next result has low priority and is not sent, because it is a prior or is only rerun for a new model."""
    attention: Mapped[int] = mapped_column(default=Attention.IN_PROGRESS, server_default="0")
    series_overrides: Mapped[dict[str, str] | None] = mapped_column("chosen_series")
    """The UID of the series that a user has selected, by role."""
    interruption_count: Mapped[int] = mapped_column("mishaps", default=0, server_default="0")
    """The number of worker crashes, timeouts and missed heartbeats since it last finished."""
    is_pruned: Mapped[bool] = mapped_column("was_thinned", default=False, server_default=false())
    """The retention policy has been applied to its images."""
    is_brain: Mapped[bool] = mapped_column(default=False, server_default=true())
    """Its headers show a head, or it has the sequences for a model. The search for priors waits for that."""
    overruled_copies: Mapped[list[str] | None] = mapped_column(JSON)
    """The fingerprints of the copies of its images that a user has overruled."""

    patient: Mapped[Patient] = relationship(back_populates="exams")
    series: Mapped[list[Series]] = relationship(back_populates="exam", order_by="Series.id")
    results: Mapped[list[Result]] = relationship(back_populates="exam", order_by="Result.id")
    outputs: Mapped[list[Output]] = relationship(back_populates="exam", order_by="Output.id", cascade="all")
    """The series of all its results, and its notices, in the order of issue."""
    assessments: Mapped[list[Assessment]] = relationship(order_by="Assessment.id", cascade="all, delete-orphan")
    proposals: Mapped[list[Proposal]] = relationship(back_populates="exam", order_by="Proposal.id")

    @property
    def study_uids(self) -> set[str]:
        return {series.study_instance_uid for series in self.series}

    @property
    def result(self) -> Result | None:
        """The current result, which is the one that is not superseded."""
        return next((result for result in self.results if result.superseded_at is None), None)

    @property
    def result_series_uids(self) -> set[str]:
        """The UIDs of the source series of the current result."""
        sources = self.result.summary.series.values() if self.result else ()
        return {source.series_instance_uid for source in sources}

    @property
    def trusted_result(self) -> Result | None:
        """The current result, unless it is withheld or rejected. Only this one counts in the volume curve."""
        result = self.result
        return None if self.is_withheld or not result or result.review is ReviewState.REJECTED else result

    @property
    def is_withheld(self) -> bool:
        """Whether a hold, a failure or the comparison with an earlier exam keeps the result from counting."""
        return self.result_is_withdrawn or bool(self.result and self.result.coverage_error)

    @property
    def current_notices(self) -> list[Output]:
        return [output for output in self.outputs if output.is_notice and output.superseded_at is None]

    @property
    def deliveries(self) -> list[Delivery]:
        """The deliveries of the current notices, followed by those of the current result."""
        notice_deliveries = [delivery for notice in self.current_notices for delivery in notice.deliveries]
        return [*notice_deliveries, *(self.result.deliveries if self.result else ())]

    @property
    def has_correction(self) -> bool:
        """Whether the current result is a reader's correction, which no rerun may replace."""
        return bool(self.result and self.result.author and self.result.review is not ReviewState.REJECTED)

    @property
    def open_proposals(self) -> list[Proposal]:
        return [proposal for proposal in self.proposals if proposal.review is ReviewState.UNREVIEWED]

    @property
    def is_unfinished(self) -> bool:
        return self.state in UNFINISHED_STATES

    @property
    def pending_deliveries(self) -> list[Delivery]:
        pending = (delivery for delivery in self.deliveries if delivery.state is DeliveryState.PENDING)
        return [delivery for delivery in pending if delivery.output.is_notice or not self.is_withheld]

    def add_overruled_copies(self, fingerprints: Iterable[str]) -> None:
        """Add `fingerprints` to `overruled_copies`."""
        self.overruled_copies = sorted({*(self.overruled_copies or ()), *fingerprints})


class Series(Base):
    """A DICOM series of an exam, with its identified role."""

    __tablename__ = "series"

    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"), index=True)
    study_instance_uid: Mapped[str] = mapped_column(index=True)
    series_instance_uid: Mapped[str] = mapped_column(index=True)
    description: Mapped[str]
    birth_date: Mapped[str]
    sex: Mapped[str]
    last_acquired_at: Mapped[dt.datetime | None]
    role: Mapped[str] = mapped_column(default="")
    selected: Mapped[bool] = mapped_column(default=False)
    reason: Mapped[str] = mapped_column(default="")

    exam: Mapped[Exam] = relationship(back_populates="series")


class Instance(Base):
    """A received DICOM object, whether or not it is used."""

    __tablename__ = "instances"

    id: Mapped[int] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    """The hash of the data set as received. It is the stem of the file name."""
    series_id: Mapped[int | None] = mapped_column(ForeignKey("series.id"), index=True)
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    study_instance_uid: Mapped[str | None] = mapped_column(index=True)
    """Empty for a damaged file. None until `node.stages.ingest.backfill` has read a file from an older format."""
    state: Mapped[InstanceState] = mapped_column(index=True)
    received_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
    """The start of its retention period: its arrival, or the last call of `mark_unused`."""
    is_declared_brain: Mapped[bool] = mapped_column(default=False, server_default=false())
    """A user has declared that its study shows a brain, which overrides the headers."""
    is_committed: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its storage was committed to its sender, which may have deleted its own copy."""

    series: Mapped[Series | None] = relationship()

    def mark_unused(self, state: InstanceState) -> None:
        """Set `state`, which must not be IN_USE, and restart the retention period."""
        self.state, self.received_at = state, utc_now()


class Rejection(Base):
    """One object that a rejection note names, whether or not it has arrived."""

    __tablename__ = "rejections"

    id: Mapped[int] = mapped_column(primary_key=True)
    note_id: Mapped[int] = mapped_column(ForeignKey("instances.id", ondelete="CASCADE"), index=True)
    series_instance_uid: Mapped[str]
    """Empty if the note omits it."""
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    dicom_id: Mapped[str | None]
    """If it is not None, a copy under another patient ID is a correction and is not rejected."""
