"""The whole chain and its gates, with the real networks on the synthetic head."""

import copy

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pipelines.chain.dicom_exam import process_exam
from pipelines.chain.segmentation import Models, segment_images
from pipelines.dicom.directory import read_directory
from pipelines.errors import UnusableInputError
from pipelines.identification.exams import get_single_exam
from pipelines.imaging.resampling import sample_points
from pipelines.imaging.volume import Volume, transform_points
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label, Role
from tests.support.images import flatten_series, save_images


def assert_volumes_match_phantom(result, head, ce_ratio):
    """`ce_ratio` is the known bias of `compact` on the phantom's thin ring, which resampling blurs."""
    ratios = {label: result.volumes_ml[label] / head.get_volume_ml(label) for label in TUMOUR_LABELS}
    assert ratios == pytest.approx({Label.NE: 1.01, Label.CE: ce_ratio}, abs=0.04)


def test_segmentation_accepts_thick_slice_exam_with_motion(head, models):
    rng, poses = np.random.default_rng(5), {role: np.eye(4) for role in SEQUENCES}
    for role in (Role.T1, Role.T2, Role.FLAIR):
        poses[role][:3] = np.c_[
            Rotation.from_rotvec(rng.uniform(-5, 5, 3), degrees=True).as_matrix(), rng.uniform(-4, 4, 3)
        ]
    grid = head.grid.with_spacing(np.array([6.5, 0.9, 0.9]))
    grid = grid.crop((slice(3, 25), *(slice(0, size) for size in grid.shape[1:])))
    result = segment_images(
        {role: head.simulate_scan(role, grid, poses[role], rng) for role in SEQUENCES}, models, Stopwatch()
    )
    assert_volumes_match_phantom(result, head, ce_ratio=1.34)  # thick slices blur a ring outwards and into its centre
    assert result.labels.grid is grid
    assert any(warning.startswith("Thick slices (T1 6.5 mm") for warning in result.warnings)
    points = sample_points(Volume(head.brain, head.grid), 1000)
    for role, matrix in result.transforms.items():
        assert np.linalg.norm(transform_points(poses[role] @ matrix, points) - points, axis=1).mean() < 0.2


def test_segmentation_is_invariant_to_axis_order(head, head_images, models, processed_exam):
    directions = dict(
        zip(SEQUENCES, (np.eye(3), -np.eye(3)[:, [1, 2, 0]], np.diag([1.0, -1, 1]), -np.eye(3)), strict=True)
    )
    first = processed_exam.segmentation  # of the same pixels as `head_images`
    second = segment_images(
        {role: image.reorient(directions[role]) for role, image in head_images.items()}, models, Stopwatch()
    )
    assert_volumes_match_phantom(second, head, ce_ratio=1.15)
    reoriented = second.labels.reorient(first.labels.grid.directions).array
    assert (reoriented != first.labels.array).sum() < 0.01 * np.count_nonzero(first.labels.array)
    assert second.warnings == (
        "The model compact is trained on pre-operative glioma only and not validated after surgery.",
    )


@pytest.fixture(scope="module")
def processed_exam(head_series, models, tmp_path_factory):
    """Process a child's exam whose T1Gd has lossy compression, and whose headers suggest the wrong order of T1s."""
    series = copy.deepcopy(head_series)
    for image in series[Role.T1] + series[Role.T1C]:
        image.update({"SeriesDescription": "T1", "ContrastBolusAgent": "", "PatientAge": "012Y"})
    for image in series[Role.T1C]:
        image.update({"SeriesTime": "080000", "LossyImageCompression": "01"})
    directory = save_images(flatten_series(series), tmp_path_factory.mktemp("guessed_order"))
    return process_exam(get_single_exam(read_directory(directory).series), models, Stopwatch())


def test_process_exam_corrects_guessed_t1_order_and_reports_header_findings(head, head_series, processed_exam):
    t1c_stack, result = processed_exam.stacks[Role.T1C], processed_exam.segmentation
    assert t1c_stack.series.header.series_instance_uid == head_series[Role.T1C][0].SeriesInstanceUID
    assert result.labels.grid.matches(t1c_stack.grid)
    assert_volumes_match_phantom(result, head, ce_ratio=1.15)
    assert "T1Gd came with lossy compression" in result.warnings[1]
    assert "is a child" in result.warnings[2]


def crop_top(image, height_mm):
    in_plane = (slice(0, size) for size in image.grid.shape[1:])
    return image.crop((slice(0, image.grid.shape[0] - round(height_mm / image.grid.spacing_mm[0])), *in_plane))


def replace_with_noise(image):
    return image.with_array(np.random.default_rng(0).random(image.grid.shape, np.float32))


@pytest.mark.parametrize(
    ("replacements", "cause"),
    [
        (lambda images: {Role.T1C: images[Role.T1], Role.T1: images[Role.T1]}, "no contrast was given"),
        (lambda images: {Role.T1C: images[Role.T1], Role.T1: images[Role.T1C]}, "swapped"),
        (lambda images: {Role.T1C: crop_top(images[Role.T1C], 50)}, "T1Gd ends inside the brain"),
        (lambda images: {Role.FLAIR: crop_top(images[Role.FLAIR], 60)}, r"FLAIR covers \d+% of the brain"),
        (lambda images: {Role.T2: replace_with_noise(images[Role.T2])}, "T2 and the T1Gd cannot be aligned"),
        (lambda images: {Role.T1C: replace_with_noise(images[Role.T1C])}, "cannot be aligned|mL is plausible"),
        (lambda images: {Role.T2: images[Role.T2].with_array(images[Role.T2].array * 0)}, "T2 is blank"),
    ],
    ids=["no contrast", "swapped", "cut T1Gd", "cut FLAIR", "unalignable", "no head", "blank"],
)
def test_segmentation_refuses_input_that_would_give_wrong_volume(head_images, models, replacements, cause):
    minimal_exam = {role: head_images[role] for role in (Role.T1C, Role.FLAIR)}
    with pytest.raises(UnusableInputError, match=cause):
        segment_images(minimal_exam | replacements(head_images), models, Stopwatch())


def test_segmentation_refuses_prepared_images_with_skull(head_images, models):
    with pytest.raises(UnusableInputError, match="be 0 outside it"):
        segment_images(head_images, Models(None, models.tumour), Stopwatch())


@pytest.mark.parametrize(
    ("zeroed_region", "cause"),
    [(np.s_[115:], r"FLAIR covers \d+% of the brain"), (np.s_[120:, :, :98], "tumour runs out")],
)
def test_segmentation_refuses_zero_padded_prepared_sequence(head, models, zeroed_region, cause):
    images = {role: Volume(signal * head.brain, head.grid) for role, signal in zip(SEQUENCES, head.signal, strict=True)}
    images[Role.FLAIR].array[zeroed_region] = 0
    with pytest.raises(UnusableInputError, match=cause):
        segment_images(images, Models(None, models.tumour), Stopwatch())
