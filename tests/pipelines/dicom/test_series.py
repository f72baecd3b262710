import copy

import dicom2nifti
import numpy as np
import pytest
from pydicom import uid

from node.outputs.source import generate_uid
from pipelines.dicom.directory import read_directory
from pipelines.dicom.pixels import read_volume
from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import read_nifti
from tests.support.images import (
    create_noise,
    create_oblique_grid,
    create_series,
    read_stacks_in,
    save_images,
    to_enhanced_mr,
)
from tests.support.readers import assert_same_in_patient_space


def save_and_read(images, directory):
    (stack,) = read_stacks_in(save_images(images, directory))
    return read_volume(stack)


@pytest.mark.parametrize("seed", range(5))
def test_read_volume_geometry_matches_dicom2nifti(tmp_path, seed):
    rng = np.random.default_rng(seed)
    source = create_noise(
        create_oblique_grid(rng.integers(5, 12, 3), rng.uniform(0.4, 6, 3), rng.uniform(-180, 180, 3))
    )
    actual = save_and_read(create_series(volume=source), tmp_path / "in")
    dicom2nifti.dicom_series_to_nifti(tmp_path / "in", tmp_path / "reference.nii", reorient_nifti=False)
    assert_same_in_patient_space(actual, source)
    assert_same_in_patient_space(read_nifti(tmp_path / "reference.nii"), actual)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_read_volume_decodes_lossless_compression(tmp_path, syntax):
    source = create_noise(create_oblique_grid((3, 40, 36)))
    images = create_series(volume=source)
    for image in images:
        image.compress(syntax)
    assert_same_in_patient_space(save_and_read(images, tmp_path), source)


def test_read_volume_rescales_each_frame_of_classic_and_enhanced_files(tmp_path):
    images = create_series()
    for index, image in enumerate(images):
        image.RescaleSlope, image.RescaleIntercept = index + 1, -index
    expected = create_noise().with_array(
        create_noise().array * np.arange(1, 8)[:, None, None] - np.arange(7)[:, None, None]
    )
    assert_same_in_patient_space(save_and_read(images, tmp_path / "classic"), expected)
    assert_same_in_patient_space(save_and_read([to_enhanced_mr(images[::-1])], tmp_path / "enhanced"), expected)


def test_slice_spacing_uses_positions_and_tolerates_rounding(tmp_path):
    images = create_series(SliceThickness=2, SpacingBetweenSlices=2)
    for image in images:
        image.ImagePositionPatient = [round(value, 2) for value in image.ImagePositionPatient]
    assert save_and_read(images, tmp_path).grid.spacing_mm == pytest.approx([3, 0.9, 0.5], abs=0.005)


def shear_slices(images):
    for index, image in enumerate(images):
        image.ImagePositionPatient = list(image.ImagePositionPatient + index * create_oblique_grid().directions[:, 1])


def shift_last_slice(images):
    images[-1].ImagePositionPatient = list(create_oblique_grid().to_patient(np.array([6.3, 0, 0])))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda images: images.pop(2), "gap between slices 2 and 3"),
        (shear_slices, "sheared"),
        (shift_last_slice, "unevenly spaced"),
        (lambda images: images[1].update({"PixelSpacing": [1, 1]}), "differ in matrix or pixel size"),
        (lambda images: images[1].update({"PixelData": b"\0\0"}), "damaged or cut short"),
        (lambda images: [image.update({"Rows": 60000, "Columns": 60000}) for image in images], "the limit is"),
    ],
)
def test_read_volume_reports_cause_of_invalid_stack(tmp_path, corrupt, message):
    corrupt(images := create_series())
    with pytest.raises(UnusableInputError, match=message):
        save_and_read(images, tmp_path)


def test_series_ignores_other_files_duplicates_and_unpositioned_image(tmp_path):
    images = create_series()
    unpositioned = copy.deepcopy(images[0])
    unpositioned.SOPInstanceUID = generate_uid()
    del unpositioned.ImagePositionPatient
    save_images(images[:2], tmp_path / "copy" / "nested")
    (tmp_path / "viewer.exe").write_bytes(b"MZ" * 200)
    (tmp_path / "empty").touch()
    (tmp_path / "broken").write_bytes(bytes(128) + b"DICM" + b"\xff" * 30)
    assert_same_in_patient_space(save_and_read([*images, unpositioned], tmp_path), create_noise())
    (message,) = read_directory(tmp_path).read_errors
    assert message.startswith("broken")


def test_series_drops_single_reference_image_of_reformat(tmp_path):
    def create_with_references(count, image_type):
        tags = {"SeriesInstanceUID": "2.25.1", "StudyInstanceUID": "2.25.2", "ImageType": [image_type, "SECONDARY"]}
        return create_series(
            volume=create_noise(create_oblique_grid((count, 9, 9), degrees=(90, 0, 0))), **tags
        ) + create_series(**tags)

    assert_same_in_patient_space(
        save_and_read(create_with_references(1, "DERIVED"), tmp_path / "reformat"), create_noise()
    )
    for count, image_type in ((2, "DERIVED"), (1, "ORIGINAL")):
        with pytest.raises(UnusableInputError, match="differ in orientation"):
            save_and_read(create_with_references(count, image_type), tmp_path / image_type)
