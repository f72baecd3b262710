"""Independent readers and validators of the DICOM outputs. They share no code with the writers."""

import json
from pathlib import Path

import numpy as np

from pipelines.imaging.nifti import read_nifti
from tests.support.environment import VENV_BIN, find_debian_program, run_program, skip_or_fail

PIXELMED = Path("/usr/share/java/pixelmed.jar")


def list_dciodvfy_errors(path):
    """Return dciodvfy's errors for the file at `path`."""
    lines = run_program(find_debian_program("dciodvfy"), path, errors="replace").stderr.splitlines()
    assert {"Segmentation", "Comprehensive3DSR", "SCImage", "EncapsulatedPDF", "RTStructureSet"} & set(lines)
    return [line for line in lines if line.startswith("Error")]


def list_dsrdump_errors(path, title="Imaging Measurement Report"):
    """Return dsrdump's errors and warnings for the SR at `path`, which must have `title`."""
    process = run_program(find_debian_program("dsrdump"), path, errors="replace")
    assert title in process.stdout
    return process.stderr.splitlines()


def list_pixelmed_errors(path):
    """Return PixelMed's errors for the TID 1500 report at `path`."""
    if not PIXELMED.exists():
        skip_or_fail("libpixelmed-java is not installed")
    limits = [f"-Djdk.xml.xpath{name}Limit=0" for name in ("ExprOp", "ExprGrp", "TotalOp")]
    report = run_program(
        find_debian_program("java"),
        *limits,
        "-XX:TieredStopAtLevel=1",  # the optimising compiler costs more than it saves in one short run
        "-XX:+UseSerialGC",
        "-cp",
        PIXELMED,
        "com.pixelmed.validate.DicomSRValidator",
        path,
        errors="replace",
    ).stdout
    assert "Found Root Template TID_1500" in report
    return [line for line in report.splitlines() if line.startswith("Error")]


def read_dcmqi_masks(path, workspace):
    """Return the masks that dcmqi reads from the SEG at `path`, by segment label. `workspace` must not exist."""
    workspace.mkdir()
    process = run_program(
        VENV_BIN / "segimage2itkimage", "--inputDICOM", path, "--outputDirectory", workspace, "-t", "nifti"
    )
    assert process.returncode == 0, process.stdout + process.stderr
    masks = {}
    for (segment,) in json.loads((workspace / "meta.json").read_text())["segmentAttributes"]:
        volume = read_nifti(workspace / f"{segment['labelID']}.nii.gz")
        masks[segment["SegmentLabel"]] = volume.with_array(volume.array > 0)
    return masks


def read_dcmqi_volumes(path, workspace):
    """Return the volumes in mL that dcmqi reads from the SR at `path`, by tracking identifier."""
    process = run_program(VENV_BIN / "tid1500reader", "--inputDICOM", path, "--outputMetadata", workspace / "sr.json")
    assert process.returncode == 0, process.stdout + process.stderr
    return {
        group["TrackingIdentifier"]: float(item["value"])
        for group in json.loads((workspace / "sr.json").read_text())["Measurements"]
        for item in group["measurementItems"]
        if (item["quantity"]["CodeValue"], item["units"]["CodeValue"]) == ("118565006", "cm3")
    }


def assert_same_in_patient_space(actual, expected):
    """Assert that the volumes `actual` and `expected` have equal voxels at equal positions."""
    actual = actual.reorient(expected.grid.directions)
    np.testing.assert_allclose(actual.grid.affine, expected.grid.affine, atol=0.02)
    np.testing.assert_array_equal(actual.array, expected.array)
