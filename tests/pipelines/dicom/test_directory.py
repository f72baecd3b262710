import zipfile

import numpy as np
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from pipelines.dicom import directory as directory_module
from pipelines.dicom.directory import open_as_directory, read_directory
from pipelines.dicom.pixels import read_volume
from pipelines.errors import UnusableInputError
from pipelines.imaging.volume import Volume
from tests.support.images import (
    create_noise,
    create_oblique_grid,
    create_series,
    read_stacks_in,
    save_images,
)
from tests.support.readers import assert_same_in_patient_space


def test_read_directory_rejects_different_images_with_same_uid(tmp_path):
    images = create_series()
    images[1].SOPInstanceUID = images[0].SOPInstanceUID
    with pytest.raises(UnusableInputError, match="same UID but differ"):
        read_directory(save_images(images, tmp_path))


def test_open_as_directory_extracts_zip_within_size_limit(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "exam.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in save_images(create_series(), tmp_path / "in").iterdir():
            archive.write(path, f"DICOM/{path.name}")
    with open_as_directory(tmp_path / "exam.zip") as directory:
        assert_same_in_patient_space(read_volume(read_stacks_in(directory)[0]), create_noise())
    monkeypatch.setattr(directory_module, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UnusableInputError, match="unpacks to more than"), open_as_directory(tmp_path / "exam.zip"):
        pass


def test_read_directory_enforces_size_frame_and_file_limits(tmp_path, monkeypatch):
    deflated, many_frames, *valid_images = create_series(
        volume=Volume(np.zeros((3, 500, 500)), create_oblique_grid((3, 500, 500)))
    )
    deflated.file_meta.TransferSyntaxUID, many_frames.NumberOfFrames = uid.DeflatedExplicitVRLittleEndian, 10**6
    monkeypatch.setattr("pipelines.dicom.header.MAX_OBJECT_BYTES", 400_000)
    with pytest.raises(UnusableInputError, match="larger than the limit"):
        read_directory(save_images([deflated], tmp_path / "deflated"))
    monkeypatch.undo()
    assert (
        "more frames than the limit"
        in read_directory(save_images([many_frames, *valid_images], tmp_path)).read_errors[0]
    )
    monkeypatch.setattr(directory_module, "MAX_FILES", 2)
    with pytest.raises(UnusableInputError, match="more than 2 files"):
        read_directory(tmp_path)


def test_read_directory_skips_dicomdir(tmp_path):
    file_set = FileSet()
    for image in create_series(SeriesNumber=1, StudyDate="20240305", StudyTime="09"):
        file_set.add(image)
    file_set.write(tmp_path)
    assert ((tmp_path / "DICOMDIR").exists(), read_directory(tmp_path).read_errors) == (True, [])
    assert_same_in_patient_space(read_volume(read_stacks_in(tmp_path)[0]), create_noise())


def test_read_directory_decodes_each_file_with_its_character_set(tmp_path):
    names = {"ISO_IR 100": "é".encode().decode("latin-1"), "ISO_IR 192": "é"}
    for character_set, name in names.items():
        directory = save_images(
            create_series(SpecificCharacterSet=character_set, PatientID=name), tmp_path / character_set
        )
        assert read_directory(directory).series[0].header.patient.id == name
