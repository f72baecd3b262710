"""The effect of each severity. The response rules, delivery, pages and exports all decide through this module.

| Severity | Effect |
|---|---|
| error | The exam is held and has no volume. Destinations get a notice with the cause |
| review | Until a reader accepts or corrects the result, it has no response category, is no baseline or nadir, and its DICOM objects are titled as unverified |
| info | None: it is only shown |
"""  # noqa: E501

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pipelines.errors import UnusableInputError
from pipelines.quality.findings import QualityFinding, Severity

UNVERIFIED_TITLE = "UNVERIFIED"
UNVERIFIED_NOTE = f"{UNVERIFIED_TITLE}: this result has no response category until a reader accepts or corrects it."


class QualityError(UnusableInputError):
    """Raised for a finding of severity `error`."""

    def __init__(self, finding: QualityFinding) -> None:
        super().__init__(finding)  # pickle rebuilds an exception from its `args`
        self.finding = finding

    def __str__(self) -> str:
        return self.finding.message


def enforce_findings(findings: Iterable[QualityFinding]) -> list[QualityFinding]:
    """Return `findings` as a list, or raise QualityError for the first one that holds the exam."""
    findings = list(findings)
    for finding in findings:
        if finding.severity is Severity.ERROR:
            raise QualityError(finding)
    return findings


@dataclass(frozen=True)
class Verification:
    """What a reader has verified about a result."""

    is_outline_verified: bool = False
    """A reader has accepted or corrected the result, which resolves every finding without a `subject`."""
    accepted_keys: Collection[str] = frozenset()
    """The keys of the comparison findings that the reader saw. One that arises later needs another review."""

    def resolves_finding(self, finding: QualityFinding) -> bool:
        """Return whether the reader's verification covers `finding`."""
        return finding.key in self.accepted_keys if finding.subject else self.is_outline_verified


UNVERIFIED = Verification()


def get_open_findings(
    findings: Iterable[QualityFinding], verification: Verification = UNVERIFIED
) -> list[QualityFinding]:
    """Return the `findings` that `verification` does not resolve, and that withhold the response category."""
    review_findings = (finding for finding in findings if finding.severity is Severity.REVIEW)
    return [finding for finding in review_findings if not verification.resolves_finding(finding)]


def needs_review(findings: Iterable[QualityFinding], verification: Verification = UNVERIFIED) -> bool:
    """Return whether any of `findings` is still open after `verification`."""
    return bool(get_open_findings(findings, verification))
