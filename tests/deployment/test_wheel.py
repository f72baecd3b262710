"""The wheel, in an environment that has the libraries and does not know this checkout."""

import ast
import json
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pydicom
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import readers
from tests.support.environment import ROOT, run_program

PACKAGES = ("pipelines", "db", "node")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    pip = sys.executable, "-m", "pip", "--quiet"
    built = run_program(
        *pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", directory, ROOT
    )
    assert built.returncode == 0, built.stderr
    venv.create(directory, symlinks=True)
    installed = run_program(
        *pip, "--python", directory / "bin/python", "install", "--no-deps", "--no-index", *directory.glob("*.whl")
    )
    assert installed.returncode == 0, installed.stderr
    (site,) = directory.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files are not followed
    return directory


@pytest.mark.slow
def test_wheel_contains_every_source_file(environment):
    (site,) = environment.glob("lib/*/site-packages")

    def list_files(root):
        paths = (path for name in PACKAGES for path in (root / name).rglob("*") if path.is_file())
        return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}

    assert list_files(site) == list_files(ROOT)


@pytest.mark.slow
def test_wheel_requires_every_imported_library():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pending, installed = project["dependencies"], set()
    while pending:
        requirement = Requirement(pending.pop())
        if canonicalize_name(requirement.name) not in installed and (
            not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ):
            installed.add(canonicalize_name(requirement.name))
            pending += requires(requirement.name) or []
    imported = set()
    for path in (path for name in PACKAGES for path in (ROOT / name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            imported |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    libraries = {name.partition(".")[0] for name in imported} - {*sys.stdlib_module_names, *PACKAGES}
    owners = packages_distributions()
    assert [name for name in libraries if installed.isdisjoint(map(canonicalize_name, owners[name]))] == []


@pytest.mark.slow
def test_wheel_demo_reports_response_then_progression(environment, tmp_path, monkeypatch):
    monkeypatch.setenv("GLIONODE_DATA_DIR", str(tmp_path / "real"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    origin = run_program(environment / "bin/python", "-c", "import node; print(node.__file__)", cwd=tmp_path).stdout
    assert Path(origin).is_relative_to(environment)
    process = run_program(environment / "bin/glionode", "demo", "--json", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert not (tmp_path / "real").exists()
    visits = json.loads(process.stdout)
    for name in ("ce_ml", "ne_ml"):
        first, second, third = (visit[name] for visit in visits)
        assert second < first < third
        assert [first, second, third] == pytest.approx([visit[f"true_{name}"] for visit in visits], rel=0.25)
    suggestions = [visit["suggestion"] for visit in visits]
    assert suggestions == ["baseline", "preliminary partial response", "progressive disease"]
    for visit in visits:
        assert (tmp_path / visit["picture"]).is_file()
        report = tmp_path / "glionode-demo" / "pacs" / f"{visit['date']}-sr.dcm"
        assert readers.read_dcmqi_volumes(report, tmp_path) == {
            "CE": visit["ce_ml"],
            "NE": visit["ne_ml"],
            "L1": visit["lesions"][0]["volume_ml"],
        }
    segs = [pydicom.dcmread(path) for path in (tmp_path / "glionode-demo" / "pacs").glob("*-seg.dcm")]
    assert len(segs) == 3
    assert len({segment.TrackingUID for seg in segs for segment in seg.SegmentSequence}) == 2
