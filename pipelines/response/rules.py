"""The configurable thresholds, the response categories, and the suggestion that a rule set gives."""

from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pipelines.quality.findings import FindingCode, QualityFinding, Severity

RisePercent = Annotated[Decimal, Field(gt=0, le=1000)]
FallPercent = Annotated[Decimal, Field(gt=0, le=100)]
Amount = Annotated[Decimal, Field(ge=0, le=1000)]
Days = Annotated[int, Field(ge=0, le=1000)]


class Rules(BaseModel):
    """The response thresholds. Every limit is inclusive."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Literal["volume", "2d"] = "volume"
    progression_volume_percent: RisePercent = Decimal(40)
    partial_volume_percent: FallPercent = Decimal(65)
    minor_volume_percent: FallPercent = Decimal(40)
    progression_2d_percent: RisePercent = Decimal(25)
    partial_2d_percent: FallPercent = Decimal(50)
    minor_2d_percent: FallPercent = Decimal(25)
    confirmation_days: Days = 28
    radiotherapy_window_days: Days = 84
    sudden_drop_percent: FallPercent = Decimal(50)
    small_lesion_ml: Amount = Decimal(1)
    replacement_steroid_mg: Amount = Decimal("1.5")
    volumetric_ce_percent: RisePercent = Decimal(40)
    volumetric_ne_percent: RisePercent = Decimal(40)
    volumetric_ne_glioblastoma_percent: RisePercent = Decimal(100)
    volumetric_least_ml: Amount = Decimal(1)


class Category(StrEnum):
    """The outcome that a rule set suggests for a visit."""

    BASELINE = "baseline"
    NO_BASELINE = "no baseline"
    NOT_ASSESSED = "not assessed"
    NOT_EVALUABLE = "not evaluable"
    NOT_COMPARABLE = "not comparable"
    PENDING = "comparison pending"
    COMPLETE = "complete response"
    PARTIAL = "partial response"
    MINOR = "minor response"
    STABLE = "stable disease"
    NO_PROGRESSION = "no progression"
    REVIEW = "needs review"
    NEW_FOCUS = "possible new lesion, needs review"
    WINDOW_UNKNOWN = "progression threshold met, radiotherapy date unknown"
    GRADE_UNKNOWN = "progression if lower-grade, diagnosis unknown"
    PROGRESSION = "progressive disease"


RESPONSES = (Category.MINOR, Category.PARTIAL, Category.COMPLETE)
# The categories that need a reader's attention, most severe first.
ALARMS = (Category.PROGRESSION, Category.WINDOW_UNKNOWN, Category.GRADE_UNKNOWN, Category.NEW_FOCUS, Category.REVIEW)
# The threshold is met, whether or not a later scan has to confirm it.
PROGRESSIONS = (Category.PROGRESSION, Category.WINDOW_UNKNOWN)


class Certainty(StrEnum):
    """The confirmation state of a category. PLAIN means that confirmation does not apply."""

    PLAIN = ""
    PRELIMINARY = "preliminary"
    CONFIRMED = "confirmed"


@dataclass(frozen=True)
class Suggestion:
    """The category that one rule set gives a visit, with its reason and findings."""

    category: Category
    reason: str
    certainty: Certainty = Certainty.PLAIN
    info_findings: tuple[QualityFinding, ...] = ()
    review_findings: tuple[QualityFinding, ...] = ()
    """The causes of the review, if `category` is REVIEW or NEW_FOCUS."""
    progression_date: date | None = None
    confirmed_response: Category | None = None
    """The deepest response that the visit confirms. It can rank below a preliminary `category`."""

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(finding.message for finding in self.info_findings)

    def add_findings(self, *findings: QualityFinding) -> Self:
        """Return a copy with `findings` appended to `info_findings`, without duplicates."""
        return replace(self, info_findings=tuple(dict.fromkeys((*self.info_findings, *findings)))) if findings else self

    @property
    def is_preliminary(self) -> bool:
        return self.certainty is Certainty.PRELIMINARY

    @property
    def is_progression(self) -> bool:
        return self.category in PROGRESSIONS

    @property
    def label(self) -> str:
        return f"{self.certainty} {self.category}".strip()

    @property
    def tone(self) -> str:
        """The colour class with which the suggestion is displayed."""
        if self.category in ALARMS:
            return "bad" if self.category is Category.PROGRESSION else "doubtful"
        return "good" if self.category in RESPONSES else "neutral"


def create_info(code: FindingCode, message: str) -> QualityFinding:
    """Return a finding of severity INFO with `code` and `message`."""
    return QualityFinding(code, Severity.INFO, message)


def create_review(code: FindingCode, message: str, *exam_ids: int) -> QualityFinding:
    """Return a finding of severity REVIEW with `code` and `message`, whose subject is `exam_ids`."""
    return QualityFinding(code, Severity.REVIEW, message, subject=" ".join(map(str, exam_ids)))


def request_review(code: FindingCode, reason: str, *other_exam_ids: int) -> Suggestion:
    """Return a REVIEW suggestion with `reason` and a finding with `code` about `other_exam_ids`.

    Without `other_exam_ids`, the finding is about the visit's own outline, so any acceptance of the visit resolves it.
    """
    return Suggestion(Category.REVIEW, reason, review_findings=(create_review(code, reason, *other_exam_ids),))
