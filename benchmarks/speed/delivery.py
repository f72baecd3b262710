"""From the last image to all results in PACS, beside the stock chain's conversion and registration alone."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import select

from benchmarks.speed.inputs import Inputs, Sample
from benchmarks.speed.servers import Receiver, run_node, run_orthanc
from benchmarks.speed.tables import Row, Table
from benchmarks.speed.usage import monitor_usage, time_program
from db.tables import Exam
from node.settings.output_kinds import DEFAULT_OUTPUT_KINDS
from tests.support.peers import NodeProcess, write_config

_QUIET_S = 2


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    samples = inputs.exams
    with run_orthanc(work_directory / "pacs") as pacs:
        config = write_config(
            work_directory, pacs.port, f"quiet_seconds = {_QUIET_S}", objects=json.dumps(DEFAULT_OUTPUT_KINDS)
        )
        with run_node(config) as node:
            rows = [_measure_delivery(node, sample) for sample in samples]
    stock = time_program(
        sys.executable, "-m", "benchmarks.speed.scripts.stock_chain", work_directory, *inputs.series_directories
    )
    stock_s, glionode_usage = sum(json.loads(stock.output)["timings_s"].values()), rows[samples.index(inputs.upenn)]
    note = (
        f"The stock chain takes {stock_s:.1f} s and {stock.peak_gb:.2f} GB only to convert and register UPENN, "
        f"{stock_s / glionode_usage['Seconds']:.2f} times as long."
    )
    yield Table("From the last image to results in PACS, with the offline models", rows, note)


def _measure_delivery(node: NodeProcess, sample: Sample) -> Row:
    def is_newest_finished() -> bool:
        with node.site.database.begin_read() as session:  # a light query, since it shares the cores
            states = session.scalars(select(Exam.state).order_by(Exam.id)).all()
        return len(states) > earlier_count and states[-1] in ("delivered", "held", "failed")

    earlier_count = len(node.list_exams())
    Receiver.from_node(node).send_files(sample.files)
    with monitor_usage(node.process.pid) as usage:
        node.wait_for(is_newest_finished)
    exam = node.list_exams()[0]
    assert exam["state"] == "delivered", exam["reason"]
    volumes = {"CE mL": exam["ce_ml"], "NE mL": exam["ne_ml"]}
    return sample.row | {"Seconds": usage.seconds - _QUIET_S, "Peak GB": usage.peak_gb} | volumes
