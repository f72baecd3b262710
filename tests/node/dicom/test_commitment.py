"""Storage commitment with a faulty peer. test_orthanc.py covers a conforming one."""

import threading
from datetime import timedelta

import pytest
from pydicom import Dataset
from pynetdicom import AE, build_role, evt
from sqlalchemy import select, update

from db.tables import Commitment, Delivery, Instance, utc_now
from node.dicom.commitment import STORAGE_COMMITMENT, CommitmentReport, parse_references
from node.site import Site
from node.stages.ingest.indexing import index_received_instances
from tests.support.environment import wait_until
from tests.support.images import create_series
from tests.support.stepped import SteppedNode

INSTANCE_UID = "1.2.840.10008.1.20.1.1"


class CommitmentPeer:
    """Adds storage commitment, in both roles, to the scripted `pacs`."""

    def __init__(self, pacs):
        self.pacs, self.requests, self.reports, self.status, self.reports_immediately = pacs, [], [], 0, False
        pacs.entity.add_supported_context(STORAGE_COMMITMENT, scu_role=True, scp_role=True)
        self.handlers = [(evt.EVT_N_ACTION, self._handle_request), (evt.EVT_N_EVENT_REPORT, self._handle_report)]
        pacs.handlers += self.handlers

    def _handle_request(self, event):
        self.requests.append(request := event.action_information)
        if self.reports_immediately:
            threading.Timer(
                0.2, event.assoc.send_n_event_report, (request, 1, STORAGE_COMMITMENT, INSTANCE_UID)
            ).start()
        return self.status, None

    def _handle_report(self, event):
        self.reports.append((event.event_type, event.event_information))
        return self.status, None

    def open_association(self, node, roles=()):
        caller, port = AE("PACS"), node.site.settings.listener.port
        for sop_class in (STORAGE_COMMITMENT, create_series()[0].SOPClassUID):
            caller.add_requested_context(sop_class)
        return caller.associate("127.0.0.1", port, ae_title="GLIONODE", ext_neg=list(roles), evt_handlers=self.handlers)

    def send_report(self, node, report):
        with node.start_listener():
            association = self.open_association(node, [build_role(STORAGE_COMMITMENT, scp_role=True)])
            assert association.accepted_contexts[0].as_scp
            status, _ = association.send_n_event_report(
                report.to_dataset(), report.event_type, STORAGE_COMMITMENT, INSTANCE_UID
            )
            association.release()
        assert status.Status == 0

    def get_request(self, index):
        return self.requests[index].TransactionUID, parse_references(self.requests[index].ReferencedSOPSequence)


@pytest.fixture
def peer(pacs):
    return CommitmentPeer(pacs)


@pytest.fixture
def requestor(tmp_path, pacs, peer, monkeypatch):
    """A node with a result for a destination that requires commitment."""
    monkeypatch.setattr("node.dicom.commitment.REPORT_WAIT_S", 0)
    pacs.start()
    node = SteppedNode(tmp_path, pacs.port, destination="commitment = true")
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    return node


def get_delivery_states(node):
    return [delivery["state"] for delivery in node.list_exams()[0]["deliveries"]]


def restart_node(node):
    node.site = Site.open(node.config)


def request_commitment(association, images):
    references = [(image.SOPClassUID, image.SOPInstanceUID) for image in images]
    request = CommitmentReport("1.2.3", references, {}).to_dataset()
    assert association.send_n_action(request, 1, STORAGE_COMMITMENT, INSTANCE_UID)[0].Status == 0


def read_column(node, column):
    with node.site.database.begin_read() as session:
        return session.scalars(select(column)).all()


@pytest.mark.slow
def test_scu_retries_refused_request_and_accepts_report_on_same_association(requestor, peer, monkeypatch):
    peer.status = 0x0213
    assert 5 <= min(requestor.attempt_deliveries()) < 30
    assert get_delivery_states(requestor) == ["pending"] * 2
    assert "refuses the commitment request with status 0x0213" in requestor.list_exams()[0]["reason"]
    peer.status, peer.reports_immediately = 0, True
    monkeypatch.setattr("node.dicom.commitment.REPORT_WAIT_S", 30)
    assert (requestor.attempt_deliveries(), requestor.list_exams()[0]["state"]) == ([], "delivered")


@pytest.mark.slow
def test_scu_resends_only_uncommitted_instances(requestor, peer, pacs):
    assert requestor.attempt_deliveries() == [pytest.approx(3600, abs=5)]
    assert get_delivery_states(requestor) == ["pending"] * 2
    assert requestor.list_exams()[0]["reason"] == "It is stored, and waits for the commitment of pacs."
    transaction, (seg, sr) = peer.get_request(0)
    restart_node(requestor)
    peer.send_report(requestor, CommitmentReport("2.25.1.2", [seg, sr], {}))
    assert get_delivery_states(requestor) == ["pending"] * 2
    peer.send_report(requestor, CommitmentReport(transaction, [sr], {seg: 0x0112}))
    assert get_delivery_states(requestor) == ["pending", "delivered"]
    assert "reason 0x0112" in requestor.list_exams()[0]["reason"]
    requestor.attempt_deliveries()
    assert (pacs.offered_uids, peer.get_request(1)[1]) == ([seg[1], sr[1], seg[1]], [seg])
    peer.send_report(requestor, CommitmentReport(*peer.get_request(1), {}))
    assert (requestor.list_exams()[0]["state"], read_column(requestor, Delivery.due_at)) == ("delivered", [None] * 2)


@pytest.mark.slow
def test_scu_resends_then_fails_without_report_but_accepts_late_one(requestor, peer, pacs):
    requestor.attempt_deliveries()
    requestor.attempt_deliveries()
    assert pacs.offered_uids[:2] == pacs.offered_uids[2:]
    assert "no commitment report came" in requestor.list_exams()[0]["reason"]
    assert peer.get_request(0)[0] != peer.get_request(1)[0]
    with requestor.site.database.begin_write() as session:
        session.execute(update(Delivery).values(first_attempt_at=utc_now() - timedelta(days=7)))
    assert requestor.attempt_deliveries() == []
    assert (get_delivery_states(requestor), len(pacs.offered_uids)) == (["failed"] * 2, 4)
    peer.send_report(requestor, CommitmentReport(*peer.get_request(0), {}))
    assert requestor.list_exams()[0]["state"] == "delivered"


def test_scp_report_awaits_indexing_survives_restart_and_is_retried(node, peer, pacs):
    stored, deleted = images = create_series()[:2]
    node.receive_images(images)
    with node.start_listener():
        request_commitment(association := peer.open_association(node), images)
        association.release()
    restart_node(node)
    assert (node.send_commitment_reports(), read_column(node, Commitment.attempt_count)) == (1, [0])  # not indexed yet
    index_received_instances(node.site)
    with node.site.database.begin_read() as session:
        sha256 = session.scalar(select(Instance.sha256).where(Instance.sop_instance_uid == deleted.SOPInstanceUID))
    node.site.storage.get_image_path(sha256).unlink()
    assert node.send_commitment_reports() == 1  # the PACS is down
    pacs.start()
    peer.status = 0x0110
    assert (node.send_commitment_reports(), read_column(node, Commitment.attempt_count)) == (1, [2])
    peer.status = 0
    assert node.send_commitment_reports() == 0
    event_type, report = peer.reports[-1]
    assert (event_type, report.TransactionUID, report.FailedSOPSequence[0].FailureReason) == (2, "1.2.3", 0x0112)
    assert parse_references(report.ReferencedSOPSequence) == [(stored.SOPClassUID, stored.SOPInstanceUID)]
    assert sorted(read_column(node, Instance.is_committed)) == [False, True]


def test_scp_reports_on_open_association_to_caller_without_address(tmp_path, peer, caplog):
    node, (first, second) = SteppedNode(tmp_path, None, rest="[delivery]\ngive_up_days = 0"), create_series()[:2]
    with node.start_listener():
        association = peer.open_association(node)
        assert association.send_c_store(first).Status == 0
        request_commitment(association, [first])
        index_received_instances(node.site)
        wait_until(lambda: not read_column(node, Commitment.id), 10)
        assert [(kind, len(report.ReferencedSOPSequence)) for kind, report in peer.reports] == [(1, 1)]
        assert association.send_c_store(second).Status == 0
        incomplete = Dataset()
        incomplete.TransactionUID = "1.2.4"
        statuses = [
            association.send_n_action(incomplete, action, STORAGE_COMMITMENT, INSTANCE_UID)[0].Status
            for action in (1, 2)
        ]
        assert statuses == [0x0115, 0x0123]
        request_commitment(association, [second])
        association.release()
    assert node.send_commitment_reports() == 0
    assert "is given up" in caplog.text
    assert "Add it to report_to" in caplog.text
