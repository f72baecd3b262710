"""A real PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from node.demo.run import find_free_ports
from tests.support.environment import skip_or_fail


class Postgresql:
    """Its `url` lacks the name of a database."""

    def __enter__(self):
        self._programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
        if not self._programs:
            skip_or_fail("postgresql is not installed")
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        (self._port,), self._directory = find_free_ports(1), tempfile.mkdtemp()
        self.url = f"postgresql+psycopg://test@127.0.0.1:{self._port}"
        if self._user:
            shutil.chown(self._directory, self._user)
        self._run("initdb", "--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", "--locale=C")
        self.start()
        return self

    def __exit__(self, *_):
        if Path(self._directory, "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._directory} -F"
        self._run("pg_ctl", "start", "-l", f"{self._directory}/log", "-o", options)

    def stop(self):
        """As in a crash."""
        self._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._directory, *arguments]
        subprocess.run(command, user=self._user, cwd=self._directory, check=True, stdout=subprocess.DEVNULL)
