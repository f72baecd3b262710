"""The node and the programs around it, all on loopback."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from benchmarks.speed.usage import time_program
from db.states import UserRole
from node.admin.users import add_user, generate_password, issue_token
from node.demo.run import find_free_ports
from node.site import Site
from tests.support.environment import ROOT, find_debian_program, wait_until
from tests.support.peers import NodeProcess, is_port_open

# Otherwise DCMTK, which Orthanc uses too, waits 40 ms for each image, and every receiver is as slow as the next.
_NO_DELAY = {"TCP_NODELAY": "1"}
NO_PROCESSING = "quiet_seconds = 3600"


@dataclass(frozen=True)
class Receiver:
    pid: int
    port: int
    ae_title: str = "PACS"

    @classmethod
    def from_node(cls, node: NodeProcess) -> Receiver:
        return cls(node.process.pid, node.port, node.site.settings.listener.ae_title)

    def send_files(self, files: list[Path]) -> None:
        """Send `files` over one association, and return after the last response."""
        time_program(
            find_debian_program("storescu"), "-aec", self.ae_title, "127.0.0.1", self.port, *files, **_NO_DELAY
        )


@contextmanager
def run_node(config: Path) -> Iterator[NodeProcess]:
    """Run a node with `config`, and yield once its models are loaded."""
    node = NodeProcess(config)
    try:
        node.start()
        node.wait_for(lambda: "Ready." in node.log.read_text())
        yield node
    finally:
        node.process.kill()
        node.process.wait()


def wait_until_indexed(node: NodeProcess) -> None:
    node.wait_for(lambda: not any(node.site.storage.inbox.iterdir()))


def create_auth_headers(site: Site, role: UserRole) -> dict[str, str]:
    add_user(site, "benchmark", role, generate_password())
    return {"Authorization": f"Bearer {issue_token(site, 'benchmark', timedelta(1), is_session=False)}"}


@contextmanager
def run_orthanc(directory: Path) -> Iterator[Receiver]:
    """Run Orthanc in `directory` with its defaults, which sync each file and its index."""
    (port,) = find_free_ports(1)
    settings = {"DicomAet": "PACS", "DicomPort": port, "HttpServerEnabled": False, "StorageDirectory": str(directory)}
    directory.mkdir()
    (directory / "orthanc.json").write_text(json.dumps(settings))
    with _run_server(port, find_debian_program("Orthanc"), directory / "orthanc.json") as receiver:
        yield receiver


@contextmanager
def run_storescp(directory: Path) -> Iterator[Receiver]:
    (port,) = find_free_ports(1)
    command = sys.executable, "-m", "benchmarks.speed.scripts.storescp", port, "-ba", "127.0.0.1", "-od", directory
    with _run_server(port, *command) as receiver:
        yield receiver


@contextmanager
def _run_server(port: int, *command: object) -> Iterator[Receiver]:
    options = {"cwd": ROOT, "env": os.environ | _NO_DELAY, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            wait_until(lambda: is_port_open(port), 60)
            yield Receiver(process.pid, port)
        finally:
            process.kill()
