import os
import subprocess

from tests.support.environment import ROOT, VENV_BIN, run_program


def test_journal_lines_have_priority_and_no_timestamp(tmp_path):
    code = "from node import logs; logs.configure_logging(); "
    code += "logs.logger.warning('one\\ntwo'); logs.logger.info('three')"
    with (tmp_path / "journal").open("w") as journal:
        stream = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run([VENV_BIN / "python", "-c", code], stderr=journal, env=environment, cwd=ROOT, check=True)
    assert (tmp_path / "journal").read_text() == "<4>one\n<4>two\n<6>three\n"
    assert "WARNING one" in run_program(VENV_BIN / "python", "-c", code, env=environment, cwd=ROOT).stderr
