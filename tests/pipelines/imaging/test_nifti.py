import errno
import resource

import nibabel
import numpy as np
import pytest

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import read_nifti, write_nifti
from tests.support.images import create_noise
from tests.support.readers import assert_same_in_patient_space


@pytest.mark.parametrize("name", ["image.nii", "image.nii.gz"])
def test_read_nifti_round_trips_and_rejects_truncated_file(tmp_path, name):
    write_nifti(create_noise(), tmp_path / name)
    assert_same_in_patient_space(read_nifti(tmp_path / name), create_noise())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-300])
    with pytest.raises(UnusableInputError, match="cut short"):
        read_nifti(tmp_path / name)


@pytest.mark.parametrize(
    ("shape", "affine", "message"),
    [
        ((4, 4, 4, 2), np.eye(4), "one grey 3D image"),
        ((4, 4, 4), None, "no orientation"),
        ((4, 4, 4), np.eye(4) + np.eye(4, k=1) / 5, "sheared"),
    ],
)
def test_read_nifti_rejects_invalid_shape_or_orientation(tmp_path, shape, affine, message):
    nibabel.Nifti1Image(np.ones(shape, np.float32), affine).to_filename(tmp_path / "image.nii")
    with pytest.raises(UnusableInputError, match=message):
        read_nifti(tmp_path / "image.nii")


@pytest.mark.parametrize("name", ["image.nii", "image.nii.gz"])
@pytest.mark.parametrize("size_fraction", [0, 0.5, 1])
def test_write_nifti_raises_on_full_disk_and_keeps_existing_file(tmp_path, name, size_fraction):
    write_nifti(create_noise(), tmp_path / name)
    original, limits = (tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size_fraction * (len(original) - 1)), limits[1]))
    try:
        with pytest.raises(OSError, match=name) as raised:
            write_nifti(create_noise(), tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, [path.read_bytes() for path in tmp_path.iterdir()]) == (errno.ENOSPC, [original])
