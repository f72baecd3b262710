"""30 senders at once, a backlog of 200 exams, and what the queue costs.

    python -m benchmarks.load [EXAMS] [--postgresql]

The node is a real process. Fixed masks replace the models, so that all but the networks is measured.
"""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import select

from db.tables import Exam, Result
from tests.support.environment import find_debian_program, run_glionode, wait_until
from tests.support.images import create_visit, flatten_series, save_images
from tests.support.peers import ScriptedPacs, write_config
from tests.support.postgresql import Postgresql
from tests.support.processes import StubNodeProcess

SENDER_COUNT = 30


def get_memory_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6


def send_concurrently(node: StubNodeProcess, directories: list[Path]) -> None:
    command = [find_debian_program("storescu"), "-aec", "GLIONODE", "+sd", "+r", "127.0.0.1", str(node.port)]
    senders = [subprocess.Popen([*command, directory], env={"TCP_NODELAY": "1"}) for directory in directories]
    assert [sender.wait() for sender in senders] == [0] * len(directories)


def measure_backlog(directory: Path, exam_count: int, top_settings: str, pacs: ScriptedPacs) -> None:
    """The first exam holds the worker until all have arrived: the imported half first, then those of today."""
    for number in range(exam_count):
        target = directory / "imported" if number % 2 else directory / "sent" / str(number // 2 % SENDER_COUNT)
        save_images(flatten_series(create_visit(PatientID=f"WAIT-{number}")), target)
    with StubNodeProcess(write_config(directory, pacs.port, "quiet_seconds = 20", top=top_settings)) as node:

        def count_exams(*states: str) -> int:
            with node.site.database.begin_read() as session:
                return sum(map(Counter(session.scalars(select(Exam.state))).__getitem__, states))

        assert run_glionode("import", directory / "imported", "--no-wait", "--config", node.config).returncode == 0
        send_concurrently(node, list((directory / "sent").iterdir()))
        wait_until(lambda: count_exams("queued", "processing") == exam_count, 3600)
        print(
            f"{SENDER_COUNT} senders, {exam_count} exams queued: {get_memory_mb(node.process.pid):.0f} MB",
            flush=True,
        )
        (directory / "go").touch()
        started = time.monotonic()
        for finished in range(exam_count // 4, exam_count + 1, exam_count // 4):
            wait_until(lambda finished=finished: count_exams("ready", "delivered") >= finished, 3600)
            print(
                f"After {finished} exams: {get_memory_mb(node.process.pid):.0f} MB, {time.monotonic() - started:.0f} s"
            )
        wait_until(lambda: count_exams("delivered") == (exam_count + 1) // 2, 3600)
        with node.site.database.begin_read() as session:
            results = session.scalars(select(Result).order_by(Result.id)).all()
        order = [result.is_for_pacs for result in results[1:]]
        print("Today's exams went first:", order == sorted(order, reverse=True))
        processing_s = sum(sum(result.summary.timings_s.values()) for result in results)
        between_s = (results[-1].created_at - results[0].created_at).total_seconds() - processing_s
        print(f"Between two exams, a worker spends {between_s / (exam_count - 1):.2f} s on queue, database and files.")
        node.log.write_text("")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("exams", type=int, nargs="?", default=200)
    parser.add_argument("--postgresql", action="store_true")
    arguments, pacs = parser.parse_args(), ScriptedPacs()
    with ExitStack() as stack:
        pacs.start()
        stack.callback(pacs.entity.shutdown)
        url = f"{stack.enter_context(Postgresql()).url}/postgres" if arguments.postgresql else ""
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        measure_backlog(directory, arguments.exams, f'database_url = "{url}"', pacs)


if __name__ == "__main__":
    main()
