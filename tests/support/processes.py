"""Processes of tests.support.stub_node, or of the real program."""

import os
import signal
import subprocess
import sys

from tests.support.environment import ROOT, VENV_BIN, wait_until
from tests.support.peers import NodeProcess

STUB_COMMAND = (sys.executable, "-m", "tests.support.stub_node")
REAL_COMMAND = (VENV_BIN / "glionode",)


class Process:
    """A command that runs until it is stopped."""

    def __init__(self, program, command, config, log, **environment):
        self.log = log
        with log.open("a") as file:
            self.process = subprocess.Popen(
                [*program, command, "--config", config],
                stderr=file,
                stdout=file,
                cwd=ROOT,
                env=os.environ | environment,
            )

    def wait_for_log(self, text, times=1):
        wait_until(lambda: self.log.read_text().count(text) >= times or self.process.poll() is not None)
        assert self.log.read_text().count(text) >= times, self.log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        print(self.log.read_text())


class StubNodeProcess(NodeProcess):
    def __init__(self, config, program=STUB_COMMAND, **environment):
        super().__init__(config)
        self.program, self.environment = program, environment

    def start(self):
        self.log.touch()
        listening = self.log.read_text().count("Listening as")
        process_handle = Process(self.program, "serve", self.config, self.log, **self.environment)
        self.process = process_handle.process
        process_handle.wait_for_log("Listening as", listening + 1)

    def start_worker(self, name, **environment):
        return Process(self.program, "worker", self.config, self.config.with_name(f"{name}.txt"), **environment)

    def get_states(self):
        return {exam["patient_id"]: exam["state"] for exam in self.list_exams()}


def reorder_middle_slice_last(images):
    """A slice in the middle comes last, so a sender that is slow cannot be taken for one that has finished."""
    return [images[1], images[2], images[4], *images[5:], images[0], images[3]]
