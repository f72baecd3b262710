"""Cross-validation folds. No patient is in both training and validation, not even through a synthetic case."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from pipelines.errors import UnusableInputError
from pipelines.research.labels.datasets import CaseFiles

FOLDS = ("0", "1", "2", "3", "4")


@dataclass(frozen=True)
class Fold:
    """The training and validation cases of one fold."""

    name: str
    training_cases: list[CaseFiles]
    validation_cases: list[CaseFiles]


def create_fold(cases: Sequence[CaseFiles], name: str) -> Fold:
    """Split `cases` by patient for the fold `name`: one of `FOLDS`, or "all". Held-out cases are in no fold."""
    real_cases = [case for case in cases if not case.is_held_out and not case.source_patients]
    patients = sorted({case.patient for case in real_cases}, key=lambda text: hashlib.sha256(text.encode()).digest())
    if len(patients) < (1 if name == "all" else len(FOLDS)):
        raise UnusableInputError(f"There are {len(patients)} patients to train on, which is too few for fold {name}.")
    validation_patients = set() if name == "all" else set(patients[int(name) :: len(FOLDS)])
    excluded_patients = validation_patients | {case.patient for case in cases if case.is_held_out}
    eligible = [case for case in cases if not case.is_held_out]
    training_cases = [case for case in eligible if excluded_patients.isdisjoint((case.patient, *case.source_patients))]
    return Fold(name, training_cases, [case for case in real_cases if case.patient in validation_patients])
