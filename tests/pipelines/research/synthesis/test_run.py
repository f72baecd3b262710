import json

import numpy as np
import pytest

from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import Volume
from pipelines.research.cases import Dataset
from pipelines.research.synthesis.paste import paste_lesion
from pipelines.research.synthesis.run import synthesize_cases
from pipelines.vocabulary import Label, Role
from tests.support.cases import write_cases
from tests.support.environment import invoke_cli


@pytest.fixture
def cases(tmp_path):
    return write_cases(tmp_path / "cases", 3, size=72)


@pytest.mark.slow
def test_synthesize_pastes_lesions_into_healthy_brain_and_labels_cavities(cases, tmp_path):
    report = json.loads(invoke_cli("synthesize", cases, "--out", tmp_path / "synthetic", "--count", 2, "--json").stdout)
    real, synthetic = Dataset.from_directory(cases), Dataset.from_directory(tmp_path / "synthetic")
    assert {patient for case in synthetic.cases for patient in case.source_patients} <= {"c0", "c1"}
    real_files = {files.name: files for files in real.cases}
    for files in synthetic.cases:
        case, host = synthetic.read_case(files), real.read_case(real_files[files.patient])
        added = (case.labels.array == Label.CE) & (host.labels.array == 0)
        assert added.sum() > 250
        assert np.array_equal(case.nonzero_mask, host.nonzero_mask)
        assert not case.labels.array[~host.nonzero_mask].any()
        assert np.median(case.images[Role.T1C].array[added]) == pytest.approx(950, abs=25)
        cavity = case.labels.array == Label.CAVITY
        assert cavity.sum() > 3000
        assert not case.select_target_labels("two-label").labels.array[cavity].any()
    assert (
        next(row for row in report["realism"] if (row["label"], row["sequence"]) == ("NE", "flair"))["distance"] < 0.55
    )


def test_synthesize_places_meningioma_inside_brain_mask(head, tmp_path):
    for name, array in (("m_t1c", head.signal[1]), ("m_gtv", (head.labels == Label.CE).astype(np.uint8))):
        write_nifti(Volume(array, head.grid), tmp_path / "cases" / "m" / f"{name}.nii.gz")
    synthesize_cases(
        Dataset.from_directory(tmp_path / "cases"), tmp_path / "synthetic", 1, 0, paste_lesion, print, surgery=False
    )
    added = (read_nifti(tmp_path / "synthetic" / "synthetic-00001" / "seg.nii.gz").array == 1) & (
        head.labels != Label.CE
    )
    assert added.sum() > 6000
    assert head.brain[added].mean() > 0.98
    assert Dataset.from_directory(tmp_path / "synthetic").is_gtv
