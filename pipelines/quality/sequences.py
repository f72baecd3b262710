"""The findings of an exam that lacks a sequence."""

from collections.abc import Collection, Iterator

from pipelines.identification.selection import SeriesSelection
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import Role, format_roles


def check_missing_sequences(
    missing_roles: Collection[Role], selection: SeriesSelection | None = None, *, has_damaged_files: bool = False
) -> Iterator[QualityFinding]:
    """Yield one finding if there are `missing_roles`.

    It requests a review if an unused series in `selection`, or a damaged file, could hold a missing sequence.
    """
    if not missing_roles:
        return
    causes = [
        f"An unused series could be the {role.clinical_name}: check the choice of series."
        for role in missing_roles
        if selection and selection.has_unused_candidate(role)
    ]
    causes += ["The damaged files could hold what is missing."] * has_damaged_files
    message = " ".join([f"The exam lacks {format_roles(missing_roles)}, so its volumes are less certain.", *causes])
    yield QualityFinding(FindingCode.MISSING_SEQUENCE, Severity.REVIEW if causes else Severity.INFO, message)
