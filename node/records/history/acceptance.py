"""Implicit acceptances, which list no lesions: those of masks with unnumbered lesions, and those stored by 0.3.0."""

from collections.abc import Sequence

from db.states import ReviewState
from db.tables import Exam, Result
from pipelines.quality.findings import FindingCode
from pipelines.vocabulary import TUMOUR_LABELS, Label

ALL_LESIONS_KEY = f"{FindingCode.NEW_LESION}:*"
"""The placeholder in `Result.accepted_findings` of an accepted mask, until follow-up stores the lesions' keys."""


def is_implicit_acceptance(result: Result) -> bool:
    """Return whether `result` is accepted without a list of the accepted lesions."""
    keys = result.accepted_findings
    return result.review is ReviewState.ACCEPTED and (keys is None or ALL_LESIONS_KEY in keys)


def get_implicitly_accepted_labels(result: Result, exams: Sequence[Exam]) -> tuple[Label, ...]:
    """Return the labels whose new lesions count as accepted. `exams` are the patient's, in date order.

    There are none once an earlier exam's result has changed, since that can make an old lesion new.
    """
    if not is_implicit_acceptance(result):
        return ()
    accepted_at = result.reviewed_at or result.created_at
    for earlier in (earlier for exam in exams[: exams.index(result.exam)] for earlier in exam.results):
        rejected_at = earlier.reviewed_at if earlier.review is ReviewState.REJECTED else None
        if max(filter(None, (earlier.created_at, earlier.superseded_at, rejected_at))) > accepted_at:
            return ()
    return (Label.CE,) if result.accepted_findings is None else TUMOUR_LABELS  # 0.3.0 tracked no NE lesions
