"""Which studies count as unfetched, and which are retrieved again."""

from datetime import date, timedelta

import pytest

from db import queries
from db.tables import Patient
from node.dicom.archive import StudyRetrievalError
from node.records.history.unfetched import get_unfetched_exams
from node.review import exam_actions, merges
from node.stages.ingest.indexing import index_received_instances
from node.stages.priors import retrieval
from pipelines.errors import TryAgainError
from tests.support.ingest import copy_with_tags, create_rejection_note, get_states

UNFETCHED_MESSAGE = "The study of {} has not been retrieved from the archive"


class MemoryArchive:
    """An archive client that searches `images`, and retrieves into the node's inbox."""

    def __init__(self, node):
        self.node, self.images, self.retrieved_dates = node, [], []
        self.is_down = self.fails_to_send = False

    def find_matches(self, level, keys):
        if self.is_down:
            raise TryAgainError("It is down.")
        key = "PatientID" if level == "STUDY" else "StudyInstanceUID"
        matches = copy_with_tags([image for image in self.images if image.get(key) == keys[key]])
        for match in matches:
            match.StudyDate = match.StudyDate.strftime("%Y%m%d")
        return list({match.get(f"{level.title()}InstanceUID"): match for match in matches}.values())

    def retrieve_study(self, study_instance_uid):
        if self.fails_to_send:
            raise StudyRetrievalError("It failed to send a study.")
        images = [image for image in self.images if image.StudyInstanceUID == study_instance_uid]
        self.retrieved_dates.append(images[0].StudyDate.isoformat())
        self.node.receive_images(images)
        return 0


@pytest.fixture
def node(make_node, pacs):
    address = f'ae_title = "PACS"\nhost = "127.0.0.1"\nport = {pacs.port}'
    return make_node(rest=f"[archive]\n{address}\npause_seconds = 0\nmax_visits = 1")


@pytest.fixture
def archive(node, monkeypatch):
    archive = MemoryArchive(node)
    monkeypatch.setattr(retrieval, "create_archive_client", lambda _: archive)
    return archive


def load_unfetched(node, date_shift=timedelta()):
    with node.site.database.begin_read() as session:
        (patient,) = queries.preload_patients(session, [session.get_one(Patient, 1).root_patient])
    return get_unfetched_exams(patient, date_shift)


def run_fetch(node, patient_id="P1"):
    retrieval.request_prior_search(node.site, patient_id, None)
    return node.run_until_idle()


def test_unfetched_study_counts_until_indexed_and_each_change_schedules_comparison(node, archive):
    archive.images = node.scan_visit("2024-06-10")
    node.receive_images(node.scan_visit("2025-01-29"))
    steps = [lambda: index_received_instances(node.site), *[lambda: retrieval.fetch_next_prior(node.site, 1)] * 2]
    actual, revisions = [], set()
    for step in [*steps, steps[0]]:
        step()
        actual.append([(exam.date, exam.before) for exam in load_unfetched(node, timedelta(days=1))])
        with node.site.database.begin_read() as session:
            revisions.add(session.get_one(Patient, 1).revision)
    assert actual == [[(None, date(2025, 1, 30))], *[[(date(2024, 6, 11), None)]] * 2, []]
    assert len(revisions - {None}) == 4


def test_study_beyond_max_visits_is_unfetched_and_is_delivered_once_sent(node, archive, pacs):
    archive.images = (oldest := node.scan_visit("2024-01-10")) + node.scan_visit("2024-06-10")
    node.run_until_idle(node.scan_visit("2025-01-29"))
    (exam,) = load_unfetched(node)
    assert (exam.description, exam.subject) == (UNFETCHED_MESSAGE.format("2024-01-10"), load_unfetched(node)[0].subject)
    node.run_until_idle(oldest)
    pacs.start()
    node.attempt_deliveries()
    assert (load_unfetched(node), {dataset.StudyDate for dataset in pacs.stored}) == ([], {"20240110", "20250129"})


def test_failed_search_counts_until_later_search_is_answered(node, archive):
    archive.is_down = True
    node.run_until_idle(node.scan_visit("2025-01-29"))
    retrieval.record_search_failure(node.site, 1, "It is down.")
    assert [(exam.date, exam.before) for exam in load_unfetched(node)] == [(None, date(2025, 1, 29))]
    archive.is_down = False
    node.run_until_idle(node.scan_visit("2025-04-23"))
    assert load_unfetched(node) == []


def test_failed_study_of_merged_id_counts_until_archive_omits_it(node, archive):
    archive.images, archive.fails_to_send = node.scan_visit("2024-06-10", PatientID="P2"), True
    node.run_until_idle(node.scan_visit("2025-01-29") + node.scan_visit("2025-04-23", PatientID="P2"))
    retrieval.record_search_failure(node.site, 2, "It failed to send a study.")
    merges.merge_patients(node.site, ("P2", None), ("P1", None), force=False)
    assert [exam.description for exam in load_unfetched(node)] == [UNFETCHED_MESSAGE.format("2024-06-10")]
    archive.images = []
    run_fetch(node, "P2")
    assert load_unfetched(node) == []


def test_unfetched_exams_omit_study_that_is_unused_or_rejected_on_arrival(node, archive):
    archive.images = node.scan_visit("2024-06-10", BodyPartExamined="", SeriesDescription="t2", InversionTime=None)
    archive.images += (rejected := node.scan_visit("2024-06-10"))
    exams = node.run_until_idle([create_rejection_note(rejected), *node.scan_visit("2025-01-29")])
    assert (len(exams), len(archive.retrieved_dates), load_unfetched(node)) == (1, 2, [])


def test_fetch_completes_incomplete_prior_and_then_skips_it(node, archive):
    archive.images = (prior := node.scan_visit("2024-06-10"))[:-7]
    assert get_states(node.run_until_idle(node.scan_visit("2025-01-29"))) == ["ready", "held"]
    archive.images = prior
    assert get_states(run_fetch(node)) == ["ready", "ready"]
    assert (run_fetch(node)[1]["deliveries"], archive.retrieved_dates) == ([], ["2024-06-10"] * 2)


def test_automatic_search_completes_earlier_exam_with_missing_slice(node, archive, pacs):
    archive.images = node.scan_visit("2024-06-10")
    assert get_states(node.run_until_idle(archive.images[:3] + archive.images[4:])) == ["held"]
    node.run_until_idle(node.scan_visit("2025-01-29"))
    pacs.start()
    node.attempt_deliveries()
    assert get_states(node.list_exams()) == ["delivered", "delivered"]


@pytest.mark.parametrize("is_whole_exam", [False, True])
def test_discarded_images_are_not_retrieved_again(node, archive, is_whole_exam):
    archive.images = node.scan_visit("2024-06-10")[:-7]
    node.run_until_idle(node.scan_visit("2025-01-29"))
    exam_actions.discard_exam(node.site, 2, [] if is_whole_exam else [archive.images[0].SeriesInstanceUID])
    node.run_until_idle(node.scan_visit("2025-04-23"))
    run_fetch(node)
    assert (archive.retrieved_dates, load_unfetched(node)) == (["2024-06-10"], [])


def test_prior_under_another_issuer_is_missing_until_the_patients_are_merged(node, archive):
    archive.images = node.scan_visit("2024-06-10")
    node.run_until_idle(node.scan_visit("2025-01-29", IssuerOfPatientID="North"))
    (missing_exam,) = load_unfetched(node)
    assert "2024-06-10 came from the archive under another patient ID or issuer" in missing_exam.description
    merges.merge_patients(node.site, ("P1", ""), ("P1", "North"), force=False)
    assert load_unfetched(node) == []


def test_failed_search_after_an_answered_one_withholds_nothing(node, archive):
    node.run_until_idle(node.scan_visit("2025-01-29"))
    archive.is_down = True
    run_fetch(node)
    assert load_unfetched(node) == []
