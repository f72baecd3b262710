import json
import random
from uuid import uuid4

import numpy as np
import pydicom
import pytest

from node.outputs.result import write_result
from node.outputs.seg import verify_seg
from node.outputs.segments import create_segments
from pipelines.dicom.directory import read_directory
from pipelines.identification.exams import get_single_exam
from pipelines.imaging.nifti import read_nifti
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import TUMOUR_LABELS, Label, Role
from tests.support import readers
from tests.support.images import (
    CE_VOXELS,
    NE_VOXELS,
    create_corner_labels,
    create_noise,
    create_oblique_grid,
    create_processed_exam,
    create_series,
    create_visit,
    flatten_series,
    save_images,
    to_enhanced_mr,
)


def write_visit(visit, directory, labels=TUMOUR_LABELS):
    input_directory = save_images(flatten_series(visit), directory / "in")
    processed = create_processed_exam(get_single_exam(read_directory(input_directory).series), labels)
    write_result(processed, directory, uuid4(), Stopwatch())
    return processed


def create_visit_on_grid(grid):
    visit = create_visit()
    visit[Role.T1C] = create_series(volume=create_noise(grid), StudyInstanceUID=visit[Role.T1][0].StudyInstanceUID)
    return visit


def assert_dcmqi_masks_equal(directory, expected):
    masks = readers.read_dcmqi_masks(directory / "seg.dcm", directory / "masks")
    assert list(masks) == ["CE", "NE"]
    for name, mask in masks.items():
        readers.assert_same_in_patient_space(mask, expected.with_array(expected.array == Label[name]))


@pytest.mark.slow
@pytest.mark.parametrize("labels", [TUMOUR_LABELS, (Label.NE,), ()], ids=["both", "no CE", "no tumour"])
def test_outputs_pass_validators_and_read_back_in_dcmqi(tmp_path, labels):
    write_visit(create_visit(), tmp_path, labels)
    expected = create_corner_labels(create_oblique_grid(), labels)
    assert_dcmqi_masks_equal(tmp_path, expected)
    readers.assert_same_in_patient_space(read_nifti(tmp_path / "labels.nii.gz"), expected)
    voxel_counts = {"CE": CE_VOXELS * (Label.CE in labels), "NE": NE_VOXELS * (Label.NE in labels)}
    summary = json.loads((tmp_path / "result.json").read_text())
    volumes = {"CE": summary["ce_ml"], "NE": summary["ne_ml"]}
    assert volumes == pytest.approx(
        {name: count * 3 * 0.9 * 0.5 / 1000 for name, count in voxel_counts.items()}, abs=6e-4
    )
    assert readers.read_dcmqi_volumes(tmp_path / "sr.dcm", tmp_path) == volumes
    assert readers.list_dciodvfy_errors(tmp_path / "seg.dcm") == []
    for validator in (readers.list_dciodvfy_errors, readers.list_dsrdump_errors, readers.list_pixelmed_errors):
        assert validator(tmp_path / "sr.dcm") == []
    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    assert (seg.SegmentationType, seg.NumberOfFrames) == ("BINARY", 2 * 7)
    assert (b"No CE was detected" in (tmp_path / "sr.dcm").read_bytes()) == (Label.CE not in labels)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_seg_preserves_mask_position_for_random_geometry(tmp_path, seed):
    rng = np.random.default_rng(seed)
    grid = create_oblique_grid(
        rng.integers([7, 10, 10], 20), rng.uniform([1, 0.4, 0.4], [7, 1.2, 1.2]), rng.uniform(-180, 180, 3)
    )
    write_visit(create_visit_on_grid(grid), tmp_path)
    assert_dcmqi_masks_equal(tmp_path, create_corner_labels(grid))


@pytest.mark.slow
@pytest.mark.parametrize("multi_frame", [False, True])
def test_seg_frames_reference_source_image_at_same_position(tmp_path, multi_frame):
    visit = create_visit()
    images = visit[Role.T1C]
    random.Random(0).shuffle(images)
    positions = {(image.SOPInstanceUID, None): image.ImagePositionPatient for image in images}
    if multi_frame:
        (file,) = visit[Role.T1C] = [to_enhanced_mr(images)]
        positions = {(file.SOPInstanceUID, number): position for number, position in enumerate(positions.values(), 1)}
    write_visit(visit, tmp_path)
    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    for groups in seg.PerFrameFunctionalGroupsSequence:
        (source,) = groups.DerivationImageSequence[0].SourceImageSequence
        position = positions[source.ReferencedSOPInstanceUID, source.get("ReferencedFrameNumber")]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == position
        assert source.ReferencedSOPClassUID == visit[Role.T1C][0].SOPClassUID
    references = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert sorted(item.ReferencedSOPInstanceUID for item in references) == sorted({uid for uid, _ in positions})
    assert seg.FrameOfReferenceUID == images[0].FrameOfReferenceUID
    assert readers.list_dciodvfy_errors(tmp_path / "seg.dcm") == []
    assert_dcmqi_masks_equal(tmp_path, create_corner_labels(create_oblique_grid()))


def test_seg_volume_is_correct_with_rounded_positions_and_slice_gap(tmp_path):
    visit = create_visit(SliceThickness=2)
    for index, image in enumerate(visit[Role.T1C]):
        image.ImagePositionPatient = [round(value, 1) for value in image.ImagePositionPatient]
        image.ImageOrientationPatient = [round(value, 4 + index % 2) for value in image.ImageOrientationPatient]
    write_visit(visit, tmp_path)
    mask = readers.read_dcmqi_masks(tmp_path / "seg.dcm", tmp_path / "masks")["NE"]
    assert mask.get_nonzero_ml() == pytest.approx(NE_VOXELS * 0.00135, rel=0.005)
    measures = pydicom.dcmread(tmp_path / "seg.dcm").SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    assert measures.SliceThickness == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Prüfung^Åse"),
        ("ISO_IR 144", "Тест^Фантом"),
        ("ISO_IR 192", "Δοκιμή^模体"),
        (["", "ISO 2022 IR 87"], "Test^Phantom=試験^模型"),
    ],
)
def test_outputs_copy_identity_byte_for_byte(tmp_path, character_set, name):
    identity = {
        "PatientName": name,
        "PatientID": " 0042",
        "IssuerOfPatientID": "North",
        "PatientBirthDate": "19600229",
        "PatientSex": "F",
        "AccessionNumber": "A-1",
        "StudyDescription": "Brain",
    }
    processed = write_visit(create_visit(SpecificCharacterSet=character_set, **identity), tmp_path)
    source = pydicom.dcmread(processed.stacks[Role.T1C].instances[0].path)
    for file in ("seg.dcm", "sr.dcm"):
        output = pydicom.dcmread(tmp_path / file)
        for keyword in (*identity, "StudyInstanceUID", "StudyDate", "StudyTime", "StudyID"):
            assert output.get_item(keyword).value == source.get_item(keyword).value
        assert output.PatientName == name


def test_outputs_tolerate_absent_and_malformed_tags(tmp_path):
    visit = create_visit(PatientSex="U", ReferringPhysicianName="x" * 80)
    for image in flatten_series(visit):
        for keyword in "PatientName PatientBirthDate AccessionNumber StudyID StudyDate StudyTime".split():  # noqa: SIM905
            del image[keyword]
        del image.SliceThickness, image.FrameOfReferenceUID
    write_visit(visit, tmp_path)
    assert_dcmqi_masks_equal(tmp_path, create_corner_labels(create_oblique_grid()))
    assert pydicom.dcmread(tmp_path / "sr.dcm").StudyID == ""


def test_outputs_share_model_warnings_and_tracking_uids(tmp_path):
    write_visit(create_visit(), tmp_path)
    seg, report = (tmp_path / "seg.dcm").read_bytes(), (tmp_path / "sr.dcm").read_bytes()
    for text in (b"glionode drawn", b"sha256:" + b"0" * 64, b"Mind this.", b"not a medical device"):
        assert text in seg
        assert text in report
    segments = pydicom.dcmread(tmp_path / "seg.dcm").SegmentSequence
    assert all(segment.TrackingUID.encode() in report for segment in segments)


@pytest.mark.slow
def test_verify_seg_detects_flipped_mask(tmp_path):
    segmentation = write_visit(create_visit(), tmp_path).segmentation
    segmentation.labels.array[:] = segmentation.labels.array[::-1].copy()
    with pytest.raises(RuntimeError, match="does not read back"):
        verify_seg(tmp_path / "seg.dcm", segmentation, create_segments(segmentation, uuid4()))
