"""Small and large inputs into the node, by C-STORE and by STOW-RS."""

import time
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

import pydicom
from dicomweb_client.api import DICOMwebClient

from benchmarks.speed.inputs import Inputs, Sample
from benchmarks.speed.servers import NO_PROCESSING, Receiver, create_auth_headers, run_node, wait_until_indexed
from benchmarks.speed.tables import Row, Table
from benchmarks.speed.usage import monitor_usage
from db.queries import count_instances
from db.states import InstanceState, UserRole
from node.web.server import get_base_url
from tests.support.peers import NodeProcess, write_config

SendFunction = Callable[[list[Path]], None]


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    samples = [*inputs.exams, inputs.tenfold]
    for name, create_sender in {"C-STORE": _create_c_store_sender, "STOW-RS": _create_stow_sender}.items():
        (work_directory / name).mkdir()
        with run_node(write_config(work_directory / name, listener=NO_PROCESSING)) as node:
            send = create_sender(node)
            rows = [_measure_upload(node, send, sample) for sample in samples]
            with node.site.database.begin_read() as session:
                counts = {state: count_instances(session, state) for state in InstanceState}
        yield Table(f"{name}, by size of input", rows)
        assert counts[InstanceState.IN_USE] == sum(len(sample.files) for sample in samples), counts


def _measure_upload(node: NodeProcess, send: SendFunction, sample: Sample) -> Row:
    row = sample.row
    with monitor_usage(node.process.pid, with_children=False) as usage:
        start = time.perf_counter()
        send(sample.files)
        response_s = time.perf_counter() - start
        wait_until_indexed(node)
    return row | {
        "Answered, s": response_s,
        "In the database, s": usage.seconds,
        "ms a file": 1000 * usage.seconds / len(sample.files),
        "Peak GB": usage.peak_gb,
    }


def _create_c_store_sender(node: NodeProcess) -> SendFunction:
    return Receiver.from_node(node).send_files


def _create_stow_sender(node: NodeProcess) -> SendFunction:
    address = f"{get_base_url(node.site.settings.web)}/dicom-web"
    client = DICOMwebClient(address, headers=create_auth_headers(node.site, UserRole.ADMIN))

    def send(files: list[Path]) -> None:
        for _, paths in groupby(files, lambda path: path.parent):
            response = client.store_instances(images := list(map(pydicom.dcmread, paths)))
            stored = len(response.pop("ReferencedSOPSequence").value)
            assert stored == len(images), f"{stored} of {len(images)} images were stored: {response}"

    return send
