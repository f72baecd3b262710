"""Request and response schemas of the API. Row schemas have the columns of `volumes` and `export`."""

import datetime as dt
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import Path, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from db.states import ReviewState, UserRole
from node.records.views.cohort import EXAM_TABLE, LESION_TABLE
from node.records.views.rows import LESION_COLUMNS
from pipelines.quality.findings import FindingRecord, Severity
from pipelines.response.visits import EventKind

_MAX_ID = 2**31 - 1
RowId = Annotated[int, Path(ge=1, le=_MAX_ID)]
PatientFilter = Annotated[int | None, Query(ge=1, le=_MAX_ID, description="A patient's number, from /api/patients.")]
Cursor = Annotated[int, Query(ge=0, le=_MAX_ID, description="`next` of the previous page.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
ShortText = Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]
ReviewToken = Annotated[
    str | None,
    Query(description="The exam's `review_token` as the reader saw it. If it has changed since, the status is 409."),
]


class Finding(BaseModel):
    code: str
    severity: Severity
    message: str
    lesion: str | None = Field(default=None, exclude_if=lambda lesion: lesion is None)


def _create_row_model(name: str, columns: Mapping[str, type]) -> Any:
    annotations: dict[type, Any] = {list: list[str], FindingRecord: list[Finding]}
    fields: dict[str, Any] = {
        key: (annotations.get(column_type, column_type) | None, ...) for key, column_type in columns.items()
    }
    return create_model(name, **fields)


if TYPE_CHECKING:
    VolumeRow = BaseModel
    LesionRow = BaseModel
    LesionInExam = BaseModel
else:
    VolumeRow, LesionRow = _create_row_model("VolumeRow", EXAM_TABLE), _create_row_model("LesionRow", LESION_TABLE)
    LesionInExam = _create_row_model("LesionInExam", LESION_COLUMNS)


class Page[Item](BaseModel):
    items: list[Item]
    next: int | None = Field(description="Pass it as `after`. It is null on the last page.")


class Problem(BaseModel):
    detail: str


class Patient(BaseModel):
    patient: int
    patient_id: str
    issuer: str
    name: str


class Event(BaseModel):
    number: int
    date: dt.date
    event: EventKind
    value: str


class PatientDetails(Patient):
    other_ids: list[str]
    events: list[Event]
    volumes: list[VolumeRow]
    notes: list[str]
    sentence: str | None


class Exam(VolumeRow):
    patient: int
    name: str
    reason: str
    needs: str = Field(description="The action that a user must take, if any.")
    result: int | None
    review_token: str | None
    headline: str | None = Field(description="The suggestion, or the measured change where there is no category.")
    delivered: int
    to_deliver: int


class Series(BaseModel):
    series: int
    study_instance_uid: str
    series_instance_uid: str
    description: str
    images: int
    role: str
    selected: bool
    reason: str


class Delivery(BaseModel):
    destination: str
    kind: str
    sop_instance_uid: str
    state: str
    attempts: int
    status: int | None
    detail: str


UtcDatetime = Annotated[dt.datetime, AfterValidator(lambda timestamp: timestamp.replace(tzinfo=dt.UTC))]


class Result(BaseModel):
    result: int
    exam: int
    ce_ml: float | None
    ne_ml: float | None
    core_ml: float | None
    cavity_ml: float | None
    model_fingerprint: str
    correction: str | None
    author: str | None
    review: ReviewState
    reviewer: str | None
    reviewed_at: UtcDatetime | None
    created_at: UtcDatetime
    superseded_at: UtcDatetime | None


class ResultDetails(Result):
    findings: list[Finding]
    needs_review: bool
    files: list[str]


class ProposedVolume(BaseModel):
    label: str
    before_ml: float
    after_ml: float


class Proposal(BaseModel):
    proposal: int
    result: int
    origin: str
    problem: str
    volumes: list[ProposedVolume]
    created_at: UtcDatetime


class ExamDetails(Exam):
    series: list[Series]
    deliveries: list[Delivery]
    lesions: list[LesionInExam]
    ne_lesions: list[LesionInExam]
    results: list[Result]
    proposals: list[Proposal]


class AssessmentVersion(BaseModel):
    version: int
    created_at: UtcDatetime
    content: dict[str, Any]


class AuditEntry(BaseModel):
    number: int
    at: UtcDatetime
    actor: str
    action: str
    patient_id: str | None
    detail: str


class User(BaseModel):
    name: str
    role: UserRole


class _RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Decision(_RequestBody):
    decision: Literal["accepted", "rejected"]


class Relabelling(_RequestBody):
    label: Literal["none", "NE", "CORE", "CAVITY"] = Field(description='"none" removes the lesion.')


class SeriesChoice(_RequestBody):
    """The series UID to use for each sequence. A sequence that is omitted or empty is selected automatically."""

    t1: ShortText = ""
    t1c: ShortText = ""
    t2: ShortText = ""
    flair: ShortText = ""


class NewEvent(_RequestBody):
    date: ShortText = Field(examples=["2025-03-31"])
    event: EventKind
    value: ShortText = ""


class NewUser(_RequestBody):
    name: ShortText
    role: UserRole
    password: str


class NewPassword(_RequestBody):
    old_password: str
    password: str
