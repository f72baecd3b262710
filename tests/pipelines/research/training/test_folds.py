from pipelines.research.labels.datasets import CaseFiles
from pipelines.research.training.folds import FOLDS, create_fold


def test_folds_separate_patients_including_synthetic_sources():
    real = [
        CaseFiles(f"{patient}-{visit}", None, {}, str(patient), patient == 10)
        for patient in range(11)
        for visit in "ab"
    ]
    synthetic = [
        CaseFiles(f"s{host}", None, {}, str(host), source_patients=(str(host), str(host + 1))) for host in range(10)
    ]
    folds = [create_fold(real + synthetic, name) for name in FOLDS]
    assert sorted(case.name for fold in folds for case in fold.validation_cases) == sorted(
        case.name for case in real[:20]
    )
    for fold in folds:
        training_patients = {
            patient for case in fold.training_cases for patient in (case.patient, *case.source_patients)
        }
        assert training_patients.isdisjoint({"10", *(case.patient for case in fold.validation_cases)})
        assert any(case.source_patients for case in fold.training_cases)
