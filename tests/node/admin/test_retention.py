from datetime import timedelta

import pytest
from pydicom import uid
from sqlalchemy import select, update

from db.tables import Exam, Instance, utc_now
from node.admin.retention import apply_retention
from node.review import exam_actions
from pipelines.errors import SetupError
from pipelines.vocabulary import Role
from tests.support.images import create_series

DIFFUSION = {"SeriesDescription": "DWI", "ScanningSequence": "EP", "ContrastBolusAgent": ""}


def add_diffusion_series(images):
    keys = ("PatientID", "StudyInstanceUID", "StudyDate", "StudyTime", "SeriesDate", "SeriesTime")
    return [*images, *create_series(Role.T2, **DIFFUSION | {key: images[0].get(key) for key in keys})]


def apply_retention_after(node, days):
    with node.site.database.begin_write() as session:
        session.execute(update(Instance).values(received_at=utc_now() - timedelta(days=days)))
        session.execute(update(Exam).values(last_received_at=utc_now() - timedelta(days=days)))
    for _ in range(2):
        apply_retention(node.site)


def count_stored_objects(node):
    with node.site.database.begin_read() as session:
        hashes = set(session.scalars(select(Instance.sha256)))
    assert hashes == {path.stem for path in node.site.storage.root.glob("images/*/*")}
    return len(hashes), {exam["patient_id"]: len(exam["series"]) for exam in node.list_exams()}


def test_retention_prunes_only_unused_series_of_finished_exams(node, pacs):
    pacs.start()
    node.run_until_idle(add_diffusion_series(node.scan_visit("2025-01-29", (5, 2, 2))))
    node.run_until_idle(add_diffusion_series(node.scan_visit("2025-01-29", (5, 2, 2), PatientID="COMMITTED")))
    with node.site.database.begin_write() as session:
        session.execute(update(Instance).where(Instance.id > 39).values(is_committed=True))
    node.attempt_deliveries()
    node.run_until_idle(add_diffusion_series(node.scan_visit("2025-01-29", (5, 2, 2), PatientID="UNSENT")))
    node.run_until_idle(add_diffusion_series(node.scan_visit("2025-01-29", (5, 2, 2), PatientID="HELD")[:-8]))
    node.run_until_idle(create_series(SOPClassUID=uid.CTImageStorage))
    file_count, series_counts = count_stored_objects(node)

    apply_retention_after(node, 29)
    assert count_stored_objects(node) == (file_count, series_counts)
    apply_retention_after(node, 31)
    assert count_stored_objects(node) == (file_count - 14, {"P1": 4, "COMMITTED": 5, "UNSENT": 5, "HELD": 4})
    exam_actions.reprocess_exam(node.site, 1, None)
    node.run_until_idle()
    assert (node.job_count, node.get_volume_fields("ce_ml")) == (4, [3.375])


@pytest.mark.parametrize("setting", ['"Never"', "365"])
def test_retention_keeps_objects_when_disabled_or_not_due(make_node, setting):
    node = make_node(rest=f"[retention]\nunused_series_days = {setting}")
    node.run_until_idle(create_series(SOPClassUID=uid.CTImageStorage))
    apply_retention_after(node, 100)
    assert count_stored_objects(node)[0] == 7


def test_retention_keeps_all_series_of_exam_awaiting_review(make_node):
    node = make_node(top='release = "after-review"')
    node.run_until_idle(add_diffusion_series(node.scan_visit("2025-01-29", (5, 2, 2))))
    apply_retention_after(node, 100)
    assert count_stored_objects(node)[1] == {"P1": 5}


@pytest.mark.parametrize(
    "setting",
    [
        "[retention]\nunused_series_days = false",
        "[retention]\nunused_series_days = 0",
        "[delivery]\ngive_up_days = false",
    ],
)
def test_retention_periods_reject_false_and_zero(make_node, setting):
    with pytest.raises(SetupError, match="_days: give a number"):
        make_node(rest=setting)
