"""The typed outcome of every quality check."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NotRequired, TypedDict


class Severity(StrEnum):
    """`pipelines.quality.policy` defines the effect of each value."""

    ERROR = "error"
    """The volume would be wrong, or may be another patient's."""
    REVIEW = "review"
    """The outline or the comparison is in doubt."""
    INFO = "info"
    """The finding cannot change the response category."""


class FindingCode(StrEnum):
    """Which check produced a finding. The values are part of the public interface."""

    # Checks of one exam.
    UNUSABLE_INPUT = "unusable_input"
    PATIENT_IDENTITY = "patient_identity"
    PROCESSING_FAILED = "processing_failed"
    EXAM_WITHDRAWN = "exam_withdrawn"
    RESULT_REJECTED = "result_rejected"
    MISSING_SEQUENCE = "missing_sequence"
    FIELD_OF_VIEW = "field_of_view"
    THICK_SLICES = "thick_slices"
    BRAIN_VOLUME = "brain_volume"
    BRAIN_TRUNCATED = "brain_truncated"
    INCOMPLETE_COVERAGE = "incomplete_coverage"
    POOR_ALIGNMENT = "poor_alignment"
    CONTRAST_UNCONFIRMED = "contrast_unconfirmed"
    CONTRAST_UNCHECKED = "contrast_unchecked"
    TUMOUR_TRUNCATED = "tumour_truncated"
    CE_AT_BRAIN_SURFACE = "ce_at_brain_surface"
    SMALL_CE_VOLUME = "small_ce_volume"
    LESION_NOT_ENHANCING = "lesion_not_enhancing"
    LESION_IN_SKULL = "lesion_in_skull"
    UNCERTAIN_OUTLINE = "uncertain_outline"
    SECOND_READER = "second_reader"
    BRAIN_MASK_DISAGREEMENT = "brain_mask_disagreement"
    LOSSY_COMPRESSION = "lossy_compression"
    SERIES_NAME_CONFLICT = "series_name_conflict"
    SERIES_EXCLUDED = "series_excluded"
    DAMAGED_FILES = "damaged_files"
    PAEDIATRIC_PATIENT = "paediatric_patient"
    MODEL_LIMITATION = "model_limitation"
    # Checks of the comparison with other exams.
    LESION_OUTSIDE_FIELD_OF_VIEW = "lesion_outside_field_of_view"
    MISSING_EXAM = "missing_exam"
    PROTOCOL_CHANGE = "protocol_change"
    SEQUENCE_CHANGE = "sequence_change"
    POSSIBLE_BLOOD = "possible_blood"
    METHOD_CHANGE = "method_change"
    UNCERTAIN_CATEGORY = "uncertain_category"
    BRAIN_MODEL_CHANGE = "brain_model_change"
    MANUAL_CORRECTION = "manual_correction"
    REFERENCE_UNDER_REVIEW = "reference_under_review"
    RESPONSE_CONTRAST_UNCHECKED = "response_contrast_unchecked"
    NEW_LESION = "new_lesion"
    NEW_LESION_NOT_MEASURABLE = "new_lesion_not_measurable"
    NEW_LESION_GROWTH = "new_lesion_growth"
    POSSIBLY_MISSED_LESION = "possibly_missed_lesion"
    SUDDEN_DROP = "sudden_drop"
    NON_TARGET_GROWTH = "non_target_growth"
    TOTAL_CE_GROWTH = "total_ce_growth"
    TOTAL_NE_GROWTH = "total_ne_growth"
    TARGET_MERGED = "target_merged"
    SMALL_LESION_CHANGE = "small_lesion_change"
    UNCONFIRMED_PROGRESSION = "unconfirmed_progression"
    RADIOTHERAPY_TIMING = "radiotherapy_timing"
    BASELINE_TIMING = "baseline_timing"
    NEW_BASELINE = "new_baseline"
    STEROID_DOSE = "steroid_dose"
    STEROID_DOSE_UNKNOWN = "steroid_dose_unknown"
    ANTI_ANGIOGENIC_DRUG = "anti_angiogenic_drug"


class FindingRecord(TypedDict):
    """A finding as `result.json`, the commands and the API give it."""

    code: str
    severity: str
    message: str
    lesion: NotRequired[str]


@dataclass(frozen=True)
class QualityFinding:
    """One outcome of a quality check."""

    code: FindingCode
    severity: Severity
    message: str
    lesion: str | None = None
    """The name of the lesion concerned, such as "L2"."""
    subject: str = ""
    """For a finding about a comparison, a stable identifier of its cause, such as the other exam's ID."""

    @property
    def key(self) -> str:
        """Identifies the finding across evaluations, however its message is worded. A reader accepts a set of keys."""
        return f"{self.code}:{self.subject}"

    def to_record(self) -> FindingRecord:
        """Return the finding's public fields."""
        record = FindingRecord(code=self.code.value, severity=self.severity.value, message=self.message)
        if self.lesion:
            record["lesion"] = self.lesion
        return record
