"""A real study through a real node, between DCMTK and Orthanc."""

import json
from datetime import datetime

import numpy as np
import pydicom
import pytest

from benchmarks.rescan import simulate_rescan
from node.demo.run import find_free_ports
from tests.support import readers
from tests.support.environment import find_debian_program, run_glionode, run_program
from tests.support.peers import NodeProcess, run_orthanc


def test_node_processes_real_study_from_storescu_and_delivers_to_orthanc(upenn, tmp_path):
    assert run_glionode("init", tmp_path / "node", "--offline").returncode == 0
    config, (port,) = tmp_path / "node" / "glionode.toml", find_free_ports(1)
    files = [path for path in upenn.rglob("*") if path.is_file() and pydicom.misc.is_dicom(path)]
    assert len(files) == 699
    with run_orthanc(tmp_path / "orthanc") as orthanc:
        destination = f'[[destinations]]\nname = "pacs"\nae_title = "PACS"\nhost = "127.0.0.1"\nport = {orthanc.port}\n'
        config.write_text(config.read_text().replace("11112", str(port)).replace("= 30 ", "= 5 ") + destination)
        with NodeProcess(config) as node:
            assert run_program(find_debian_program("echoscu"), "-aec", "GLIONODE", "127.0.0.1", port).returncode == 0
            sent = run_program(find_debian_program("storescu"), "-aec", "GLIONODE", "127.0.0.1", port, *files)
            assert sent.returncode == 0, sent.stderr
            exam = node.wait_for_state("delivered")
            assert node.stop() == 0
        modalities = []
        for instance in orthanc.list_instances():
            modality = json.loads(orthanc.get(f"/instances/{instance}/simplified-tags"))["Modality"]
            modalities.append(modality)
            (tmp_path / modality).write_bytes(orthanc.get(f"/instances/{instance}/file"))

    assert (modalities.count("SEG"), modalities.count("SR"), modalities.count("OT") > 10) == (1, 1, True)
    simulate_rescan(upenn, tmp_path / "again", "UPENN-GBM-00001", datetime(2024, 1, 1, 9), seed=7)
    assert run_glionode("import", tmp_path / "again", cwd=config.parent).returncode == 0  # with no node running
    row, rescan_row = json.loads(run_glionode("volumes", "UPENN-GBM-00001", "--json", cwd=config.parent).stdout)
    assert max(abs(rescan_row[f"{label}_from_previous_percent"]) for label in ("ce", "ne")) < 5
    assert [lesion["tracking_uid"] for lesion in rescan_row["lesions"]] == [
        lesion["tracking_uid"] for lesion in row["lesions"]
    ]
    masks = readers.read_dcmqi_masks(tmp_path / "SEG", tmp_path / "masks")
    stored = {"CE": row["ce_ml"], "NE": row["ne_ml"]}
    assert readers.read_dcmqi_volumes(tmp_path / "SR", tmp_path) == stored | {
        lesion["lesion"]: lesion["volume_ml"] for lesion in row["lesions"]
    }
    assert {name: mask.get_nonzero_ml() for name, mask in masks.items()} == pytest.approx(stored, abs=0.001)
    assert [*readers.list_dciodvfy_errors(tmp_path / "SEG"), *readers.list_dciodvfy_errors(tmp_path / "SR")] == []

    selected = {series["role"]: series for series in exam["series"] if series["selected"]}
    assert {role: series["description"].split(":")[0].strip() for role, series in selected.items()} == {
        "t1": "t1 axial",
        "t1c": "t1 axial stealth-post",
        "t2": "T2 SAG SPACE",
        "flair": "t2_Flair_axial",
    }
    for name in ("SEG", "SR"):
        dataset = pydicom.dcmread(tmp_path / name)
        assert (dataset.PatientID, dataset.StudyInstanceUID) == (
            "UPENN-GBM-00001",
            selected["t1c"]["study_instance_uid"],
        )
        assert "not validated after surgery" in str(dataset.to_json())
    # A small enhancing nodule in the oedema of the right temporal lobe.
    assert 0.4 < row["ce_ml"] < 4
    assert 15 < row["ne_ml"] < 45
    for mask in masks.values():
        assert mask.grid.to_patient(np.argwhere(mask.array).mean(axis=0))[0] < -15
    assert "UPENN" not in node.log.read_text()
