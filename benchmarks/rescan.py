"""One real exam, moved and resampled as further visits, through `glionode import`. Nothing has changed in it."""

import json
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from node.demo.scanner import PROTOCOL, create_mr_images, create_study_tags
from pipelines.dicom.directory import read_directory
from pipelines.dicom.pixels import read_volume
from pipelines.identification.exams import get_single_exam
from pipelines.imaging.resampling import resample, resample_averaged
from tests.support.environment import run_glionode
from tests.support.images import save_images


def simulate_rescan(
    directory: Path, output_directory: Path, patient_id: str, start: datetime, seed: int, slice_mm: float = 0
) -> None:
    """The head is turned by up to 8 degrees and moved by up to 8 mm. With `slice_mm`, every sequence is 2D axial."""
    rng, study = np.random.default_rng(seed), create_study_tags(start) | {"PatientID": patient_id}
    stacks = get_single_exam(read_directory(directory).series).get_checked_stacks()
    centre, pose = stacks["t1c"].grid.centre, np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec(rng.uniform(-8, 8, 3) / 3**0.5, degrees=True).as_matrix()
    pose[:3, 3] = centre - pose[:3, :3] @ centre + rng.uniform(-8, 8, 3) / 3**0.5
    for number, role in enumerate(PROTOCOL, 1):
        image = read_volume(stacks[role]).reorient()
        if slice_mm:
            moved = resample_averaged(image, image.grid.with_spacing(np.array([slice_mm, 0.9, 0.9])), pose, step_mm=1)
        else:
            moved = resample(image, image.grid, pose, cubic=True)
        tags = study | PROTOCOL[role] | {"SeriesNumber": number}
        save_images(create_mr_images(moved.with_array(moved.array.clip(0).round()), tags), output_directory)


def main(directory: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        node, config = Path(name), ("--config", Path(name, "glionode.toml"))
        run_glionode("init", node, "--offline")
        (node / "glionode.toml").write_text((node / "glionode.toml").read_text().replace("= 30 ", "= 1 "))
        (first,) = json.loads(run_glionode("import", directory, "--json", *config).stdout)
        for seed, slice_mm in enumerate((0, 0, 6.5, 6.5), 1):
            start = datetime(2024, 1, 1, 9) + timedelta(days=90 * seed)
            simulate_rescan(directory, node / "in", first["patient_id"], start, seed, slice_mm)
        run_glionode("import", node / "in", *config)
        for row in json.loads(run_glionode("volumes", first["patient_id"], "--json", *config).stdout):
            changes = {
                key: row[key] for key in ("ce_ml", "ce_from_baseline_percent", "ne_ml", "ne_from_baseline_percent")
            }
            print(
                changes,
                [(lesion["lesion"], lesion["change"], lesion["volume_ml"]) for lesion in row["lesions"]],
                row["flags"],
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
