"""The checks of each CE lesion, on the synthetic head with a brain mask that leaks into the skull."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from pipelines.chain.prediction import AlignedExam, outline_tumour
from pipelines.imaging.resampling import IDENTITY
from pipelines.imaging.volume import Volume
from pipelines.vocabulary import SEQUENCES, Label, Role
from tests.support.stub_models import StubTumourModel

WHITE_MATTER_INDEX = (112, 110, 125)
CSF_SIGNAL = np.array([[110], [120], [1000], [90]])
SMALL_SIDE, LARGE_SIDE = 6, 12  # the sides of cubes of 0.216 mL and 1.728 mL


@pytest.fixture(scope="module")
def distance_mm(head):
    return ndimage.distance_transform_edt(~head.brain)


def create_cube(head, side, corner=WHITE_MATTER_INDEX):
    mask = np.zeros(head.grid.shape, bool)
    mask[tuple(slice(start, start + side) for start in corner)] = True
    return mask


def outline_with_lesion(head, brain_mask, lesion, intensities, roles=SEQUENCES):
    """Return the volume that `lesion` adds to the CE, and the code and severity of each finding."""
    images = {role: Volume(head.signal[SEQUENCES.index(role)].copy(), head.grid) for role in roles}
    for role, intensity in intensities.items():
        images[role].array[lesion] = intensity
    model = StubTumourModel(Volume(np.where(lesion, np.uint8(Label.CE), head.labels), head.grid))
    exam = AlignedExam(images, dict.fromkeys(roles, IDENTITY), images, Volume(head.brain, head.grid))
    outline = outline_tumour(model, exam, Volume(brain_mask, head.grid))
    assert outline.margins_ml[Label.CE] == (0, 0)
    added_ml = np.count_nonzero(outline.labels.array == Label.CE) / 1000 - head.get_volume_ml(Label.CE)
    return round(added_ml, 3), [f"{finding.code} {finding.severity}" for finding in outline.findings]


@pytest.mark.parametrize(
    ("side", "t1", "t1c", "expected"),
    [
        (SMALL_SIDE, 420, 800, (0.216, [])),
        (SMALL_SIDE, 700, 1100, (0.216, [])),
        (SMALL_SIDE, 850, 900, (0, ["lesion_not_enhancing info"])),
        (SMALL_SIDE, 450, 455, (0, ["lesion_not_enhancing info"])),
        (LARGE_SIDE, 850, 900, (0, ["lesion_not_enhancing review"])),
        (LARGE_SIDE, 450, 455, (1.728, ["lesion_not_enhancing review"])),
    ],
    ids=["tumour", "bright tumour that enhances", "small clot", "small unenhanced", "large clot", "large unenhanced"],
)
def test_lesion_must_enhance_against_t1(head, side, t1, t1c, expected):
    assert outline_with_lesion(head, head.brain, create_cube(head, side), {Role.T1: t1, Role.T1C: t1c}) == expected


def test_lesion_with_blood_is_kept_and_needs_review(head):
    intensities = {Role.T1: np.repeat([420, 880], LARGE_SIDE**3 // 2), Role.T1C: 900}
    result = outline_with_lesion(head, head.brain, create_cube(head, LARGE_SIDE), intensities)
    assert result == (1.728, ["lesion_not_enhancing review"])


def test_lesion_is_not_excluded_by_t1_with_contrast(head):
    images = {
        role: Volume(signal, head.grid) for role, signal in zip(SEQUENCES, head.signal[[1, 1, 2, 3]], strict=True)
    }
    brain_mask = Volume(head.brain, head.grid)
    exam = AlignedExam(images, dict.fromkeys(images, IDENTITY), images, brain_mask)
    outline = outline_tumour(StubTumourModel(Volume(head.labels, head.grid)), exam, brain_mask)
    np.testing.assert_array_equal(outline.labels.array, head.labels)


def create_vertex_column(head):
    return create_cube(head, 11, (0, 115, 112)).any(axis=0) & (np.arange(head.grid.shape[0]) > 120)[:, None, None]


@pytest.mark.parametrize("roles", [SEQUENCES, (Role.T1C, Role.T2)], ids=["complete", "without T1"])
def test_lesion_in_marrow_is_excluded_and_in_cortex_is_kept(head, distance_mm, roles):
    column = create_vertex_column(head)
    marrow = column & (distance_mm >= 4) & (distance_mm < 5.5)
    assert outline_with_lesion(head, distance_mm < 7, marrow, {Role.T1C: 1000}, roles) == (0, ["lesion_in_skull info"])
    cortex = column & head.brain & ~ndimage.binary_erosion(head.brain, iterations=3)
    result = outline_with_lesion(head, distance_mm < 7, cortex, {Role.T1C: 1000}, roles)
    assert result == (np.count_nonzero(cortex) / 1000, [])


@pytest.mark.parametrize(
    ("roles", "expected_findings"),
    [(SEQUENCES, []), ((Role.T1C, Role.FLAIR), ["lesion_in_skull info"])],
    ids=["complete", "without T2"],
)
def test_cortical_lesion_above_csf_is_kept(head, roles, expected_findings):
    """CSF is as dark as bone in all but the T2."""
    column, depth_mm = create_vertex_column(head), ndimage.distance_transform_edt(head.brain)
    signal = head.signal.copy()
    signal[:, ndimage.binary_dilation(column, iterations=4) & (depth_mm > 3) & (depth_mm <= 6)] = CSF_SIGNAL
    lesion = column & head.brain & (depth_mm <= 3)
    result = outline_with_lesion(replace(head, signal=signal), head.brain, lesion, {Role.T1C: 1000}, roles)
    assert result == (np.count_nonzero(lesion) / 1000, expected_findings)
