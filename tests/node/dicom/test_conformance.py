"""Compares the tables of docs/conformance.md with the node's behaviour."""

import re
from types import SimpleNamespace
from urllib.parse import urlsplit

from pydicom import Dataset, uid
from pynetdicom import AE, build_context

from node.dicom import archive, network, sender
from node.dicom.commitment import STORAGE_COMMITMENT, CommitmentStatus, FailureReason
from node.dicom.inbox import StoreStatus
from node.dicom.web_archive import WebArchive
from node.settings.dicom import ArchiveSettings, Destination, ListenerSettings
from node.stages.priors.study_selection import StudyCriteria, select_studies
from node.web import dicomweb
from pipelines.dicom.header import MR_CLASSES
from pipelines.dicom.pixels import can_decode
from pipelines.limits import MAX_OBJECT_BYTES
from tests.support.environment import ROOT
from tests.support.images import create_series
from tests.support.web_peers import MULTIPART_CONTENT_TYPE, build_multipart_body, run_mock_service


def read_table(heading):
    """Return the rows of the table whose first column is titled `heading`."""
    text = (ROOT / "docs" / "conformance.md").read_text().replace("`", "")
    (lines,) = re.findall(rf"\n\n\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines()]


def get_marked_uids(rows, column):
    return {row[1] for row in rows if row[column] == "yes"}


def test_statement_lists_sop_classes_and_roles(node):
    rows = read_table("SOP class")
    assert [row[0] for row in rows] == [uid.UID(row[1]).name for row in rows]
    expected = {
        network.VERIFICATION,
        STORAGE_COMMITMENT,
        archive.STUDY_ROOT_FIND,
        archive.STUDY_ROOT_MOVE,
        archive.STUDY_ROOT_GET,
        *sender.SOP_CLASSES.values(),
    }
    assert get_marked_uids(rows, 2) == expected
    assert {row[1] for row in rows if row[4] == "Processed"} == set(MR_CLASSES)
    uses_by_class = {row[1]: row[4].split(", ") for row in rows}
    assert all(kind in uses_by_class[sop_class] for kind, sop_class in sender.SOP_CLASSES.items())
    with node.start_listener():
        contexts = [build_context(row[1]) for row in rows]
        association = AE().associate("127.0.0.1", node.site.settings.listener.port, contexts, "GLIONODE")
        association.release()
    assert {context.abstract_syntax for context in association.accepted_contexts} == get_marked_uids(rows, 3)


def test_statement_lists_transfer_syntaxes():
    rows = read_table("Transfer syntax")
    assert {row[1] for row in rows} == set(filter(can_decode, uid.AllTransferSyntaxes))
    assert (get_marked_uids(rows, 2), get_marked_uids(rows, 3)) == (
        set(network.UNCOMPRESSED_SYNTAXES),
        set(archive.C_GET_SYNTAXES),
    )


def test_statement_lists_limits():
    tables = {"listener": ListenerSettings, "destinations": Destination, "archive": ArchiveSettings}
    rows = read_table("Limit")
    defaults = [tables[name].model_fields[key].default for name, key in (row[2].split(".") for row in rows if row[2])]
    constants = network.MAX_PDU_BYTES, MAX_OBJECT_BYTES, network.MAX_BUFFERED_BYTES
    assert [row[1] for row in rows] == [f"{limit:,}" for limit in (*defaults, *constants)]


def test_statement_lists_statuses():
    assert {int(row[0], 16) for row in read_table("Status")} == set(StoreStatus)
    codes = {("Response", code) for code in CommitmentStatus} | {("Failure reason", code) for code in FailureReason}
    assert {(row[1], int(row[0], 16)) for row in read_table("Code")} == codes
    handler_statuses = set(re.findall(r"\b[245]0\d\b|\b41\d\b", (ROOT / "node" / "web" / "dicomweb.py").read_text()))
    auth_statuses = {"401", "403"}
    assert {
        status for row in read_table("HTTP status") for status in row[0].split(", ")
    } == handler_statuses | auth_statuses


def test_statement_lists_query_keys():
    study, queries = Dataset(), []
    study.PatientID, study.StudyInstanceUID = "P1", "1.2"
    recorder = SimpleNamespace(find_matches=lambda level, keys: queries.append((level, keys)) or [study])
    select_studies(recorder, StudyCriteria("P1", None, "", "", None, ()), 1)
    assert read_table("Level") == [
        [level, *(", ".join(key for key in keys if bool(keys[key]) == is_matched) for is_matched in (True, False))]
        for level, keys in queries
    ]


def test_statement_lists_endpoints(storage):
    image = create_series(StudyInstanceUID="1.2")[0]

    def get_response(request):
        if request.path.endswith("1.2"):
            return 200, {"Content-Type": MULTIPART_CONTENT_TYPE}, build_multipart_body(image)
        return 204, {}, b""

    with run_mock_service(get_response) as (url, requests):
        peer = WebArchive(ArchiveSettings(url=url), storage)
        list(sender.send_instances([image], peer.settings, ""))
        peer.probe_services(), peer.find_matches("SERIES", {"StudyInstanceUID": "1.2"}), peer.retrieve_study("1.2")
    request_lines = {f"{request.command} {urlsplit(request.path).path}" for request in requests}
    requested = {
        ("User agent", line.replace("/dicom-web", "{url}").replace("1.2", "{study}")) for line in request_lines
    }
    offered = {
        ("Origin server", f"{method} {route.path}") for route in dicomweb.router.routes for method in route.methods
    }
    assert {(role, request) for _, role, request in read_table("Service")} == requested | offered
