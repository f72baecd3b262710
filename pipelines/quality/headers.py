"""Checks of an exam's DICOM headers and of the choice of its series."""

from collections.abc import Iterator, Mapping

from pipelines.dicom.series import Stack
from pipelines.identification.exams import DicomExam
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import Role, get_reference_role

_ADULT_YEARS = 18


def check_headers(exam: DicomExam, stacks: Mapping[Role, Stack]) -> Iterator[QualityFinding]:
    """Check the headers and the selection of `stacks`, the series of `exam` that were segmented."""
    for role, stack in stacks.items():
        if any(instance.is_lossy for instance in stack.instances):
            message = f"The {role.clinical_name} came with lossy compression, which can change volumes."
            yield QualityFinding(FindingCode.LOSSY_COMPRESSION, Severity.REVIEW, message)
        if any(choice.stack is stack and choice.contradicts_name for choice in exam.selection.choices):
            message = f"The {role.clinical_name} was chosen by its timings, against its name. Check the series."
            yield QualityFinding(FindingCode.SERIES_NAME_CONFLICT, Severity.REVIEW, message)
    for choice in exam.selection.choices:
        if choice.role in stacks and choice.stack and choice.stack.geometry_error:
            message = f"Another {choice.role.clinical_name} was left out, because {choice.stack.geometry_error}."
            yield QualityFinding(FindingCode.SERIES_EXCLUDED, Severity.INFO, message)
    age_years = stacks[get_reference_role(stacks)].series.header.age_years
    if age_years is not None and age_years < _ADULT_YEARS:
        message = "The patient is a child, and the models were trained on adults."
        yield QualityFinding(FindingCode.PAEDIATRIC_PATIENT, Severity.REVIEW, message)
