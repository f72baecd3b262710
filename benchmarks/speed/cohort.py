"""A node's database of synthetic patients, with ten exams each."""

from datetime import date, timedelta
from pathlib import Path
from uuid import uuid4

from sqlalchemy import insert

from db.documents import ComparisonContent, ResultSummary
from db.tables import Comparison, Event, Exam, LabelVolume, Patient, Result
from node.records.history.patient_history import extend_basis
from node.site import Site
from tests.support.peers import write_config

VISIT_COUNT = 10
ROLES, MATRIX = ("t1", "t1c", "t2", "flair"), [[0.12345678] * 4] * 4
SERIES = {
    "study_instance_uid": "1." * 25,
    "series_instance_uid": "1." * 25,
    "description": "T1 MPRAGE",
    "reason": "by name",
}
SERIES |= {"slices_rows_columns": [176, 256, 256], "spacing_mm": [1, 1, 1]}
LESION = {"volume_ml": 5, "side": "left", "long_mm": 30.0, "short_mm": 20.0, "is_measurable": True}
LESION |= {"centre_lps": [1, 2, 3], "long_axis_lps": [[1, 2, 3]] * 2, "short_axis_lps": [[1, 2, 3]] * 2}
SUMMARY = ResultSummary(
    study_instance_uid="1." * 25,
    brain_ml=1400,
    warnings=[],
    series=dict.fromkeys(ROLES, SERIES),
    transforms=dict.fromkeys(ROLES, MATRIX),
    models={"tumour": {"name": "synthetic", "fingerprint": "synthetic:0"}},
    lesions=[LESION],
    ne_lesions=[LESION],
)


def create_synthetic_site(directory: Path, exam_count: int) -> Path:
    """Create a site with `exam_count` exams and return its configuration file. Every other patient has a held exam."""
    directory.mkdir()
    site, patient_count = Site.open(config := write_config(directory)), exam_count // VISIT_COUNT
    rows = {table: [] for table in (Patient, Event, Exam, Result, LabelVolume, Comparison)}
    for patient in range(1, patient_count + 1):
        rows[Patient].append({"id": patient, "dicom_id": str(patient), "issuer": "", "name": f"Phantom^{patient:05}"})
        rows[Event].append({"patient_id": patient, "date": date(2020, 1, 1), "kind": "radiotherapy-end", "value": ""})
        basis = str(patient)
        for visit in range(VISIT_COUNT):
            row_id, ml, exam_date = (
                visit * patient_count + patient,
                5.0 + visit % 4,
                date(2020, 1, 29) + timedelta(90 * visit),
            )
            lesion = LESION | {"number": 1, "fate": "grown", "volume_ml": ml, "parents": [1] * bool(visit)}
            basis = extend_basis(basis, row_id, "synthetic:0")
            state = "held" if patient % (2 * VISIT_COUNT) == 2 * visit else "delivered"
            rows[Exam].append(
                {
                    "id": row_id,
                    "patient_id": patient,
                    "date": exam_date,
                    "state": state,
                    "attention": 5 * (state == "held"),
                    "revision": uuid4(),
                }
            )
            rows[Result].append(
                {"id": row_id, "exam_id": row_id, "directory": "", "inputs_sha256": "", "summary": SUMMARY}
            )
            rows[LabelVolume] += [{"result_id": row_id, "label": label, "volume_ml": ml} for label in ("CE", "NE")]
            comparison = {"result_id": row_id, "root_patient_id": patient, "basis": basis, "frame": 1}
            rows[Comparison].append(comparison | {"content": ComparisonContent(from_frame=MATRIX, lesions=[lesion])})
    with site.database.begin_write() as session:
        for table, values in rows.items():
            session.execute(insert(table), values)
    return config
