"""Tests of the `glionode` commands."""

import csv
import json
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pydicom
import pytest
from pydicom import uid

from node.cli.console import print_table
from node.cli.main import app
from node.outputs.tables import write_csv
from pipelines.imaging.nifti import read_nifti
from pipelines.measurement.overlap import compute_dice
from pipelines.research.labels.datasets import find_cases
from pipelines.vocabulary import SEQUENCES, Role
from tests.support import readers
from tests.support.environment import get_public_data, invoke_cli, run_glionode, run_program
from tests.support.images import create_series, create_visit, flatten_series, save_images


def get_error_message(completed, exit_code=3):
    assert (completed.returncode, completed.stdout, "Traceback" in completed.stderr) == (exit_code, "", False), (
        completed.stderr
    )
    return completed.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "name",
    [command.name for command in app.registered_commands]
    + ["models list", "models install", "models add", "labels convert", "events import", "users add", "patients merge"],
)
def test_help_has_example(name):
    assert f"Example: glionode {name}" in invoke_cli(*name.split(), "--help").stdout


@pytest.mark.slow
def test_cli_and_record_listings_import_no_image_library():
    script = "import sys, node.cli.main, node.records.views.listings\n"
    script += "print({'torch', 'numpy', 'pydicom', 'dbos'} & set(sys.modules))"
    assert run_program(sys.executable, "-c", script).stdout == "set()\n"


def test_process_writes_complete_result_and_archives_previous(head_directory, tmp_path):
    completed = run_glionode("process", head_directory, "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert completed.stdout == f"CE {result['ce_ml']:.2f} mL, NE {result['ne_ml']:.2f} mL\n"
    assert "The tumour model was compact" in completed.stderr
    assert {"brain_ml", "series", "models", "warnings", "transforms", "timings_s"} < set(result)
    assert set(result["series"]) == set(result["transforms"]) == set(SEQUENCES)
    labels = read_nifti(tmp_path / "out" / "labels.nii.gz")
    assert labels.array.dtype == np.uint8
    mask = readers.read_dcmqi_masks(tmp_path / "out" / "seg.dcm", tmp_path / "masks")["CE"]
    readers.assert_same_in_patient_space(mask, labels.with_array(labels.array == 2))
    assert mask.get_nonzero_ml() == pytest.approx(result["ce_ml"], abs=0.001)

    assert "lacks T1Gd (found T2" in get_error_message(
        run_glionode("process", head_directory / "t2", "--out", tmp_path / "out")
    )
    (archive_directory,) = (tmp_path / "out").iterdir()
    assert {path.name for path in archive_directory.iterdir()} == {
        "result.json",
        "seg.dcm",
        "sr.dcm",
        "labels.nii.gz",
        "overview.png",
    }


@pytest.mark.slow
def test_cli_reports_invalid_input_with_message_and_exit_code(tmp_path):
    def run_process(directory, *options):
        return run_glionode("process", directory, "--out", tmp_path / "out", *options)

    assert "no readable DICOM file" in get_error_message(run_process(tmp_path))
    assert "no MR image" in get_error_message(
        run_process(save_images(create_series(SOPClassUID=uid.CTImageStorage), tmp_path / "ct"))
    )
    assert "is not installed" in get_error_message(
        run_process(save_images(flatten_series(create_visit()), tmp_path / "mr"), "--model", "other"), 1
    )
    assert "does not exist" in get_error_message(run_process(tmp_path / "absent"), 2)
    assert "glionode init" in get_error_message(run_glionode("status", cwd=tmp_path), 1)


@pytest.mark.slow
def test_segment_finds_tumour_in_prepared_public_case(tmp_path):
    case = next(case for case in find_cases(get_public_data("glioma")) if case.is_held_out).labels.parent
    inputs = [part for role in SEQUENCES for part in (f"--{role}", case / f"{role}.nii.gz")]
    completed = run_glionode("segment", *inputs, "--prepared", "--out", tmp_path / "new" / "labels.nii", "--json")
    actual, expected = read_nifti(tmp_path / "new" / "labels.nii"), read_nifti(case / "seg.nii.gz")
    assert actual.grid.matches(expected.grid)
    assert compute_dice(actual.array > 0, expected.array > 0) > 0.75
    assert json.loads(completed.stdout)["ce_ml"] == (actual.array == 2).sum() / 1000
    assert (
        b"compact: trained on pre-operative glioma only and not validated after surgery"
        in (tmp_path / "new" / "labels.nii").read_bytes()[:348]
    )

    (tmp_path / "text.nii.gz").write_text("not an image")
    assert "cannot be read as NIfTI" in get_error_message(
        run_glionode("segment", *inputs, "--t2", tmp_path / "text.nii.gz", "--out", tmp_path / "x.nii")
    )
    assert "overwrite an input" in get_error_message(
        run_glionode("segment", *inputs, "--t2", tmp_path / "text.nii.gz", "--out", tmp_path / "text.nii.gz"), 2
    )


@pytest.mark.slow
def test_segment_accepts_t1gd_and_flair_and_reports_missing_sequences(tmp_path):
    case = next(case for case in find_cases(get_public_data("glioma")) if case.is_held_out).labels.parent
    arguments = "segment", "--t1c", case / "t1c.nii.gz", "--prepared", "--out", tmp_path / "labels.nii", "--json"
    assert invoke_cli(*arguments).exit_code == 2
    result = json.loads(invoke_cli(*arguments, "--flair", case / "flair.nii.gz").stdout)
    assert (set(result["transforms"]), result["ne_ml"] > 0) == ({"t1c", "flair"}, True)
    assert "The exam lacks T1 and T2, so its volumes are less certain." in result["warnings"]


def test_identify_lists_every_series_of_several_patients(tmp_path):
    visit = create_visit()
    save_images([*flatten_series(visit), *create_series(Role.T2, PatientID="P2", SeriesDescription="DWI")], tmp_path)
    rows = {row["series_instance_uid"]: row for row in json.loads(invoke_cli("identify", tmp_path, "--json").stdout)}
    for role, images in visit.items():
        row = rows.pop(images[0].SeriesInstanceUID)
        assert (row["role"], row["selected"], row["study_instance_uid"]) == (role, True, images[0].StudyInstanceUID)
    assert [(row["description"], row["role"], row["reason"]) for row in rows.values()] == [
        ("DWI", "other", "named as diffusion")
    ]


def test_convert_matches_expected_values_for_vendor_series(vendor_series, tmp_path):
    with get_public_data("series.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 19
    for row in rows:
        is_refused = row["expected"].startswith("refuse")
        run = run_glionode if is_refused else invoke_cli  # only the program maps errors to exit codes
        completed = run("convert", vendor_series / row["series"], "--out", tmp_path / row["series"])
        files = sorted(tmp_path.glob(f"{row['series']}/*.nii.gz"))
        if is_refused:
            assert (row["expected"].removeprefix("refuse: ") in get_error_message(completed), files) == (True, []), (
                completed.stderr
            )
        elif row["expected"] == "volume":
            (volume,) = map(read_nifti, files)
            centre = np.average(np.argwhere(np.ones(volume.grid.shape)), axis=0, weights=volume.array.ravel())
            actual = [
                volume.array.size,
                1000 * volume.grid.voxel_ml,
                volume.array.mean(),
                *volume.grid.to_patient(centre),
            ]
            keys = ("voxels", "voxel_mm3", "mean", "centroid_l", "centroid_p", "centroid_s")
            assert actual == pytest.approx([float(row[key]) for key in keys], abs=0.02), row["series"]
        else:
            echoes = {pydicom.dcmread(path).EchoTime for path in (vendor_series / row["series"]).iterdir()}
            assert sorted(float(path.name.split("TE")[-1].removesuffix(".nii.gz")) for path in files) == sorted(echoes)


def test_convert_sanitises_filenames_and_never_overwrites(tmp_path):
    save_images(
        create_series(SeriesDescription="../../T1") + create_series(SeriesDescription="../../T1"), tmp_path / "in"
    )
    for _ in range(2):
        invoke_cli("convert", tmp_path / "in", "--out", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        f"T1{suffix}.nii.gz" for suffix in ("", "-2", "-3", "-4")
    }


@pytest.mark.slow
def test_init_creates_private_site_and_never_overwrites(tmp_path):
    assert run_glionode("init", tmp_path / "node", "--offline").stdout == f"{tmp_path / 'node' / 'glionode.toml'}\n"
    assert (tmp_path / "node" / "data").stat().st_mode & 0o777 == 0o700
    assert run_glionode("status", "--json", cwd=tmp_path / "node").stdout == "[]\n"
    assert 'No patient has the ID "1\' OR 1=1"' in get_error_message(
        run_glionode("volumes", "1' OR 1=1", cwd=tmp_path / "node")
    )
    assert "exists already" in get_error_message(run_glionode("init", tmp_path / "node", "--offline"), 1)


def test_cli_reports_non_utf8_argument(node):
    assert "not UTF-8" in get_error_message(run_glionode("volumes", "M\udcfcller", "--config", node.config))


def test_cli_reports_database_failure_after_opening(node):
    with closing(sqlite3.connect(node.site.database.engine.url.database)) as database:
        database.execute("DROP TABLE patients")
    assert "The database failed" in get_error_message(run_glionode("volumes", "007", "--config", node.config), 1)


def test_console_output_escapes_header_text(capsys):
    rows = [{"id": "=1+1", "name": "[bold]x\x1b[2J", "change": -1.5}]
    write_csv(rows, ["id", "change"], sys.stdout)
    assert capsys.readouterr().out == "id,change\n'=1+1,-1.5\n"
    print_table(rows, {"name": "Name"})
    assert "[bold]x [2J" in capsys.readouterr().out
