import re

import pytest

from tests.support.environment import ROOT, VENV_BIN, find_debian_program, run_program


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "systemd").iterdir()))
def test_systemd_unit_verifies_and_is_sandboxed(tmp_path, name):
    for path in (ROOT / "systemd").iterdir():
        (tmp_path / path.name).write_text(path.read_text().replace("/opt/glionode/bin", str(VENV_BIN)))
    verified = run_program(find_debian_program("systemd-analyze"), "verify", tmp_path / name)
    assert (verified.returncode, verified.stderr) == (0, "")
    if name.endswith(".service"):
        rated = run_program(find_debian_program("systemd-analyze"), "security", "--offline=true", tmp_path / name)
        assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", rated.stdout)[1]) < 2.5
