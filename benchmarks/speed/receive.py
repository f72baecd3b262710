"""UPENN's files from storescu into the node, pynetdicom's storescp and Orthanc."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.servers import NO_PROCESSING, Receiver, run_node, run_orthanc, run_storescp, wait_until_indexed
from benchmarks.speed.tables import Table
from benchmarks.speed.usage import get_median_run, monitor_usage
from pipelines.dicom.directory import list_dicom_files
from tests.support.peers import write_config

_ROUNDS = 3


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    with (
        run_node(write_config(work_directory, listener=NO_PROCESSING)) as node,
        run_storescp(work_directory / "storescp") as pynetdicom,
        run_orthanc(work_directory / "orthanc") as pacs,
    ):
        receivers = {"glionode": Receiver.from_node(node), "pynetdicom's storescp": pynetdicom, "Orthanc": pacs}
        runs = {name: [] for name in receivers}
        for copy in range(_ROUNDS):  # new UIDs each time, since a known image is less work
            files = list_dicom_files(inputs.tenfold.directory / str(copy))
            for name, receiver in receivers.items():
                with monitor_usage(receiver.pid, with_children=False) as usage:
                    receiver.send_files(files)
                runs[name].append(usage)
                wait_until_indexed(node)
    usages = {name: get_median_run(usages) for name, usages in runs.items()}
    rows = [
        {"Receiver": name, "Seconds": usage.seconds, "Peak GB": usage.peak_gb}
        | {"Times glionode's": usage.seconds / usages["glionode"].seconds}
        for name, usage in usages.items()
    ]
    yield Table(f"Receiving {len(files)} files by C-STORE", rows, f"The median of {_ROUNDS} rounds, taken in turn.")
