"""The enums of the state and role columns."""

from enum import IntEnum, StrEnum


class ExamState(StrEnum):
    """The state of an exam. `node.records.state_machine` defines the transitions."""

    RECEIVING = "receiving"
    QUEUED = "queued"
    PROCESSING = "processing"
    HELD = "held"
    FAILED = "failed"
    READY = "ready"
    DELIVERED = "delivered"


UNFINISHED_STATES = (ExamState.RECEIVING, ExamState.QUEUED, ExamState.PROCESSING)


# Values of `Exam.reason` while an exam is ready and has no report yet.
AWAITS_COMPARISON = "Its report waits for the comparison with earlier exams."
COMPARISON_FAILED = "The comparison with earlier exams failed, and is tried again every hour."


class Attention(IntEnum):
    """The priority of an exam in the worklist, which lists the highest value first."""

    NONE = 0
    IN_PROGRESS = 1
    REVIEW = 2
    DELIVERY = 3
    PROPOSAL = 4
    STOPPED = 5

    @property
    def required_action(self) -> str:
        return ("", "", "review", "check delivery", "check proposed mask", "fix and rerun")[self]


class InstanceState(StrEnum):
    """Whether a received object is used, and if not, why."""

    IN_USE = "in use"
    CONFLICTING = "conflicting"
    """It has the SOP instance UID of another image. A user must select one of the two."""
    SET_ASIDE = "set aside"
    """It is stored but belongs to no exam, because it is a duplicate, not an MR image, or pruned by retention."""
    OVERRULED = "overruled"
    """A user discarded it or selected another copy. It is indexed again if it is sent again."""
    OTHER_BODY_PART = "other body part"
    """An MR image of a study that shows no head. It joins an exam if a later image of the study does."""
    REJECTED = "rejected"
    """A rejection note has withdrawn it."""
    REJECTION_NOTE = "rejection note"
    """It never expires, since its rejections are deleted with it."""
    DAMAGED = "damaged"


class DeliveryState(StrEnum):
    """The state of the delivery of one output to one destination."""

    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"
    CANCELLED = "cancelled"


class FetchState(StrEnum):
    """The state of an archive search, or of the retrieval of one study."""

    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"
    PARTIAL = "partial"
    """For studies only. The archive sent some of its objects and failed to send others."""
    SKIPPED = "skipped"
    """For studies only. It was not retrieved because of `max_visits`."""


class RemeasurementState(StrEnum):
    """The state of a remeasurement."""

    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"


class ReviewState(StrEnum):
    UNREVIEWED = "unreviewed"
    ACCEPTED = "accepted"
    REJECTED = "rejected"


class UserRole(StrEnum):
    """In ascending order of permissions, except that only SENDER and ADMIN may store images."""

    SENDER = "sender"
    VIEWER = "viewer"
    REVIEWER = "reviewer"
    ADMIN = "admin"

    def includes_role(self, other: UserRole) -> bool:
        """Return whether this role has all permissions of `other`."""
        if other is UserRole.SENDER:
            return self in (UserRole.SENDER, UserRole.ADMIN)
        return list(UserRole).index(self) >= list(UserRole).index(other)
