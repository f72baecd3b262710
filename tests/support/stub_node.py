"""`glionode serve` and `worker` as real processes, with fixed masks in place of the models.

A patient's ID says how the exam behaves: CRASH ends the process that has it, FATAL the whole node, HANG never
returns, and WAIT stays until the file `go` is beside data_dir. The models fail to load once the file that BROKEN_IF
names is there. With LOW_LIMITS, a task fails after one recovery, and finished workflows are deleted at once.
"""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

from pipelines.provenance import ModelIdentity
from pipelines.stopwatch import Stopwatch


def serve_stub_jobs(pipe):
    """Runs in the child process. Each start of a node imports this module twice, so the slow imports are local."""
    from node.outputs.aligned_images import read_segmentation, write_aligned_images
    from node.outputs.result import write_result
    from node.stages.processing.jobs import RemeasurementJob, create_remeasurement_output
    from tests.support.images import create_processed_exam

    pipe.recv()
    if os.environ.get("BROKEN_IF") and Path(os.environ["BROKEN_IF"]).exists():
        os._exit(1)
    response = [ModelIdentity("drawn", os.environ.get("DRAWN_WEIGHTS", "0") * 64, device="paper")]
    while True:
        pipe.send(response)
        job = pipe.recv()
        if isinstance(job, RemeasurementJob):
            response = create_remeasurement_output(read_segmentation(job.directory, job.summary))
            continue
        patient = job.exam.series[0].header.patient.id
        if patient.startswith("FATAL"):
            os.kill(os.getppid(), signal.SIGKILL)
        if patient.startswith(("CRASH", "FATAL")):
            os._exit(1)
        while patient.startswith("HANG") or (
            patient.startswith("WAIT") and not (job.output_directory.parents[2] / "go").exists()
        ):
            time.sleep(0.05)
        result = create_processed_exam(job.exam, needed=job.exam.selection.selected, input_findings=job.input_findings)
        write_aligned_images(result.segmentation, job.output_directory)
        response = write_result(result, job.output_directory, job.tracking_key, Stopwatch())


if __name__ == "__main__":
    from node.cli.main import main
    from node.runtime import model_process as compute
    from tests.support import stub_node

    compute._serve_jobs = stub_node.serve_stub_jobs
    if os.environ.get("LOW_LIMITS"):
        from node.runtime import queues as workflow

        workflow._MAX_RECOVERY_ATTEMPTS, workflow._WORKFLOW_RETENTION = 1, timedelta()
    main()
