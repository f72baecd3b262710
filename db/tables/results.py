"""Results, their DICOM outputs, the deliveries of those, and proposed corrections."""

import datetime as dt
from typing import TYPE_CHECKING

from sqlalchemy import JSON, ForeignKey, UniqueConstraint, false, true
from sqlalchemy.orm import Mapped, mapped_column, relationship

from db.documents import ResultSummary
from db.states import DeliveryState, ReviewState
from db.tables.base import Base, DocumentType, utc_now
from db.tables.exams import Exam

if TYPE_CHECKING:
    from db.tables.followup import Comparison, Remeasurement


class Result(Base):
    """One segmentation of an exam. Its measurements are immutable; it can only be reviewed or superseded."""

    __tablename__ = "results"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"), index=True)
    directory: Mapped[str] = mapped_column("folder")
    """The name of its directory under `Storage.results`."""
    inputs_sha256: Mapped[str]
    """The hash of the source images."""
    summary: Mapped[ResultSummary] = mapped_column(DocumentType(ResultSummary))
    """The content of its result.json."""
    created_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
    superseded_at: Mapped[dt.datetime | None]
    is_for_pacs: Mapped[bool] = mapped_column(default=True, server_default=true())
    destinations: Mapped[list[str] | None] = mapped_column(JSON)
    """The destinations configured when it was created or last resent. One that is added later gets no backlog."""
    author: Mapped[str] = mapped_column(default="", server_default="")
    """The user who made the correction. Empty for a model's result."""
    review: Mapped[ReviewState] = mapped_column(default=ReviewState.UNREVIEWED, server_default="unreviewed")
    reviewer: Mapped[str] = mapped_column(default="", server_default="")
    reviewed_at: Mapped[dt.datetime | None]
    awaits_review: Mapped[bool] = mapped_column("wants_review", default=False, server_default=false())
    """It is unreviewed, and either awaits release by a reader or has a suggestion that a reader must see."""
    accepted_findings: Mapped[list[str] | None] = mapped_column(JSON)
    """The keys of the comparison findings that a reader saw when accepting or correcting it."""
    coverage_basis: Mapped[str] = mapped_column(default="", server_default="")
    """Identifies the earlier results whose lesions were last checked against its field of view."""
    coverage_error: Mapped[str] = mapped_column(default="", server_default="")
    """Names the earlier lesions that lie outside its field of view. While it is not empty, the exam is held."""

    exam: Mapped[Exam] = relationship(back_populates="results", lazy="immediate")
    volumes: Mapped[list[LabelVolume]] = relationship(order_by="LabelVolume.label", cascade="all, delete-orphan")
    outputs: Mapped[list[Output]] = relationship(back_populates="result", order_by="Output.id")
    comparison: Mapped[Comparison | None] = relationship(cascade="all, delete-orphan")
    remeasurements: Mapped[list[Remeasurement]] = relationship(back_populates="result", cascade="all, delete-orphan")

    @property
    def title(self) -> str:
        return f"result {self.id} of exam {self.exam_id}"

    @property
    def model(self) -> str:
        """The fingerprint of the tumour model."""
        return self.summary.models["tumour"].fingerprint

    @property
    def sequences(self) -> list[str]:
        """The roles of the source series."""
        return list(self.summary.series)

    @property
    def has_anatomy(self) -> bool:
        """Whether it has lesions and aligned images. Results in format 0001 have neither."""
        return "lesions" in self.summary.model_fields_set

    @property
    def automatic_result(self) -> Result:
        """This result, or for a correction the model's result from the same images."""
        same_inputs = (row for row in self.exam.results if row.inputs_sha256 == self.inputs_sha256)
        return max((row for row in same_inputs if not row.author and row.id <= self.id), key=lambda row: row.id)

    @property
    def current_outputs(self) -> list[Output]:
        return [output for output in self.outputs if output.superseded_at is None]

    @property
    def deliveries(self) -> list[Delivery]:
        return [delivery for output in self.current_outputs for delivery in output.deliveries]

    def supersede(self) -> None:
        """Mark this result and its current outputs as superseded."""
        self.superseded_at = utc_now()
        for output in self.current_outputs:
            output.supersede()


class LabelVolume(Base):
    """The volume of one label in one result."""

    __tablename__ = "volumes"

    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), primary_key=True)
    label: Mapped[str] = mapped_column(primary_key=True)
    volume_ml: Mapped[float]


class Output(Base):
    """A DICOM series that belongs to a result, or a notice that the exam has no valid result."""

    __tablename__ = "outputs"

    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"), index=True)
    result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id"), index=True)
    """None for a notice."""
    kind: Mapped[str]
    directory: Mapped[str] = mapped_column("folder")
    """Empty for a notice."""
    content: Mapped[bytes | None] = mapped_column(deferred=True)
    """A notice's DICOM file, compressed with zlib. It is small, and is deleted with its exam."""
    sop_instance_uid: Mapped[str]
    """The UID of its first object."""
    content_key: Mapped[str] = mapped_column("gist", default="")
    """Its suggestion and a hash of the change that it reports, or a notice's finding code. A new key outdates it."""
    created_at: Mapped[dt.datetime] = mapped_column(default=utc_now)
    superseded_at: Mapped[dt.datetime | None]

    exam: Mapped[Exam] = relationship(back_populates="outputs")
    result: Mapped[Result | None] = relationship(back_populates="outputs")
    deliveries: Mapped[list[Delivery]] = relationship(back_populates="output", order_by="Delivery.id", cascade="all")

    @property
    def is_notice(self) -> bool:
        return not self.directory

    @property
    def may_be_in_pacs(self) -> bool:
        return any(delivery.was_attempted for delivery in self.deliveries)

    def supersede(self) -> None:
        """Mark this output as superseded, and cancel its pending deliveries."""
        self.superseded_at = utc_now()
        for delivery in self.deliveries:
            if delivery.state is DeliveryState.PENDING:
                delivery.state = DeliveryState.CANCELLED


class Delivery(Base):
    """The transfer of one output to one destination."""

    __tablename__ = "deliveries"
    __table_args__ = (UniqueConstraint("output_id", "destination"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    output_id: Mapped[int] = mapped_column(ForeignKey("outputs.id"))
    destination: Mapped[str]
    state: Mapped[DeliveryState] = mapped_column(default=DeliveryState.PENDING, index=True)
    attempts: Mapped[int] = mapped_column(default=0)
    status: Mapped[int | None]
    """The last C-STORE status from the destination, if any."""
    detail: Mapped[str] = mapped_column(default="")
    first_attempt_at: Mapped[dt.datetime | None]
    last_attempt_at: Mapped[dt.datetime | None]
    due_at: Mapped[dt.datetime | None] = mapped_column(default=utc_now, index=True)
    """When the next attempt is due. None once its task is enqueued."""
    transaction_uid: Mapped[str | None] = mapped_column(index=True)
    """The UID of the storage commitment request whose report is awaited."""

    output: Mapped[Output] = relationship(back_populates="deliveries")

    @property
    def was_attempted(self) -> bool:
        return bool(self.attempts or self.last_attempt_at)

    @property
    def kind(self) -> str:
        return self.output.kind

    @property
    def sop_instance_uid(self) -> str:
        return self.output.sop_instance_uid


class Proposal(Base):
    """A corrected mask that has no effect until a reviewer accepts it."""

    __tablename__ = "proposals"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"), index=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"))
    """The result that it was validated against."""
    origin: Mapped[str]
    directory: Mapped[str] = mapped_column("folder")
    volumes_ml: Mapped[dict[str, float]]
    error_message: Mapped[str] = mapped_column("problem", default="")
    """Why a mask that was received over the network is unusable."""
    review: Mapped[ReviewState] = mapped_column(default=ReviewState.UNREVIEWED, index=True)
    created_at: Mapped[dt.datetime] = mapped_column(default=utc_now)

    exam: Mapped[Exam] = relationship(back_populates="proposals")

    @property
    def blocking_reason(self) -> str:
        """Why it cannot be applied, if so. It stays applicable after edits and reruns of the same images."""
        base_result = next(result for result in self.exam.results if result.id == self.result_id)
        has_same_inputs = self.exam.result and self.exam.result.inputs_sha256 == base_result.inputs_sha256
        return self.error_message or ("" if has_same_inputs else "The exam's series have changed since it was drawn.")
