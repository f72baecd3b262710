"""The inference engine against nnU-Net and HD-BET, on the same weights."""

import sys
from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
import torch
from nnunet.preprocessing.cropping import crop_to_nonzero
from nnunet.preprocessing.preprocessing import GenericPreprocessor, resample_data_or_seg
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian

from node.models.catalogue import CATALOGUE
from pipelines.errors import SetupError
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import Grid, Volume, parse_orientation
from pipelines.inference.manifest import Manifest, Member
from pipelines.measurement.overlap import compute_dice
from pipelines.vocabulary import Label
from tests.support.networks import (
    HD_BET_CONFIGURATION,
    REGIONS,
    edit_plans,
    write_hd_bet_model,
    write_hd_glio_model,
    write_v2_model,
)


@pytest.fixture(autouse=True)
def nnunet_in_float32(monkeypatch):
    """Make nnU-Net sum in float32. In float16, rounding decides the 0.3 % of labels that are near-ties."""
    monkeypatch.setattr(torch, "half", torch.float32)
    monkeypatch.setattr(predict_from_raw_data, "compute_gaussian", partial(compute_gaussian, dtype=torch.float32))


def predict_with_nnunet(directory, images, mirroring=False, folds=None):
    predictor = nnUNetPredictor(use_mirroring=mirroring, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory), folds)
    spacing = images[0].grid.spacing_mm.tolist()
    return predictor.predict_single_npy_array(np.stack([image.array for image in images]), {"spacing": spacing})


def assert_labels_agree(actual, expected):
    foreground = (actual > 0) | (expected > 0)
    assert len(np.unique(expected)) > 1
    assert (actual == expected)[foreground].mean() >= 0.999


def set_spacing(images, spacing_mm):
    grid = images[0].grid
    return [
        Volume(image.array, Grid.from_steps(grid.shape, grid.directions * spacing_mm, np.zeros(3))) for image in images
    ]


@pytest.mark.parametrize(
    ("plans", "mirroring", "spacing_mm"),
    [
        ({}, True, (1, 1, 1)),
        ({"residual": True, "folds": ("0", "1", "2")}, False, (1, 1, 1)),
        ({"old_format": True, "masked": False, "patch_size": (48, 32, 40)}, False, (1.3, 0.8, 0.9)),
        ({"transpose": (2, 0, 1), "spacing": (1.5, 1, 1.2)}, False, (1, 1, 1)),
        ({}, False, (3.7, 0.9, 0.9)),
    ],
    ids=["mirrors", "residual folds", "old plans, padded, resampled", "transposed", "thick slices"],
)
def test_v2_model_matches_nnunet(tmp_path, cropped_images, load_model, plans, mirroring, spacing_mm):
    directory, images = write_v2_model(tmp_path / "model", **plans), set_spacing(cropped_images, spacing_mm)
    actual = load_model(directory, mirroring=mirroring).predict(images)
    assert_labels_agree(actual.array, predict_with_nnunet(directory, images, mirroring))


def test_regions_are_composed_in_order_and_mapped_to_labels(tmp_path, cropped_images, load_model):
    directory = write_v2_model(tmp_path / "model", ["t1c"], REGIONS, folds=("0", "1"))
    lookup_table = np.array([0, Label.NE, Label.CORE, Label.CE, Label.CAVITY])
    model = load_model(directory, folds=["1"])
    expected = lookup_table[predict_with_nnunet(directory, cropped_images[1:2], folds=[1])]
    assert_labels_agree(model.predict(cropped_images[1:2]).array, expected)
    assert model.identity.folds == ("nnunet/1",)
    variants = (model, load_model(directory), load_model(directory, mirroring=True))
    assert len({variant.identity.fingerprint for variant in variants}) == 3


def test_hd_bet_matches_package_in_mni_orientation(tmp_path, cropped_images, load_model, monkeypatch):
    monkeypatch.setattr("sys.stdout", sys.stdout)  # importing the package replaces it
    from HD_BET import hd_bet_prediction

    directory = write_hd_bet_model(tmp_path / "model")
    monkeypatch.setattr(hd_bet_prediction, "folder_with_parameter_files", str(directory))
    predictor = hd_bet_prediction.get_hdbet_predictor(device=torch.device("cpu"))
    in_mni_order = cropped_images[1].reorient(parse_orientation("LAS"))
    expected = predictor.predict_single_npy_array(in_mni_order.array[None].copy(), {"spacing": [1, 1, 1]})
    actual = load_model(directory, CATALOGUE["hd-bet"].manifest).predict(cropped_images[1:2])
    assert_labels_agree(actual.reorient(parse_orientation("LAS")).array, expected)


def test_checkpoint_configuration_overrides_the_manifest(tmp_path, cropped_images, load_model):
    directory = write_v2_model(tmp_path / "model", configuration=HD_BET_CONFIGURATION)
    manifest = load_model(directory).manifest
    assert manifest.members[0].configuration == HD_BET_CONFIGURATION
    model = load_model(directory, manifest.model_copy(update={"members": (Member(folds=("0",)),)}))
    assert_labels_agree(model.predict(cropped_images).array, predict_with_nnunet(directory, cropped_images))


@pytest.mark.slow
def test_folds_of_different_configurations_are_refused(tmp_path, load_model):
    directory = write_v2_model(tmp_path / "model", configuration=HD_BET_CONFIGURATION)
    (write_v2_model(tmp_path / "other") / "fold_0").rename(directory / "fold_1")
    with pytest.raises(SetupError, match="Give folds of one configuration"):
        load_model(directory)


@pytest.mark.parametrize("reader_name", ["NibabelIOWithReorient", "SimpleITKIOWithReorient"])
def test_reorienting_image_reader_sets_the_orientation(tmp_path, cropped_images, load_model, reader_name):
    directory = edit_plans(
        write_v2_model(tmp_path / "model", ["t1c"]), plans_changes={"image_reader_writer": reader_name}
    )
    write_nifti(cropped_images[1], tmp_path / "image.nii.gz")
    reader = recursive_find_reader_writer_by_name(reader_name)()
    array, properties = reader.read_images([str(tmp_path / "image.nii.gz")])
    labels = predict_with_nnunet(directory, [cropped_images[1].with_array(array[0])])
    reader.write_seg(labels, str(tmp_path / "labels.nii.gz"), properties)
    expected = read_nifti(tmp_path / "labels.nii.gz")
    assert_labels_agree(load_model(directory).predict(cropped_images[1:2]).array, expected.array)


def test_plans_cannot_import_a_module(tmp_path, load_model, monkeypatch):
    (tmp_path / "custom_layers.py").write_text("class LeakyReLU: ...\nclass Swish: ...")
    monkeypatch.syspath_prepend(tmp_path)
    plans_path = write_v2_model(tmp_path / "model") / "plans.json"
    plans_path.write_text(plans_path.read_text().replace("torch.nn.LeakyReLU", "custom_layers.LeakyReLU"))
    load_model(plans_path.parent)
    plans_path.write_text(plans_path.read_text().replace("LeakyReLU", "Swish"))
    with pytest.raises(SetupError, match=r"custom_layers\.Swish, but only these are supported"):
        load_model(plans_path.parent)
    assert "custom_layers" not in sys.modules


@pytest.mark.parametrize(("mirroring", "spacing_mm"), [(True, (1, 1, 1)), (False, (1.4, 0.9, 0.9))])
def test_hd_glio_matches_nnunet_v1(tmp_path, cropped_images, load_model, mirroring, spacing_mm):
    network = write_hd_glio_model(tmp_path)
    images = set_spacing(cropped_images, spacing_mm)
    reoriented = np.stack([image.reorient(parse_orientation("LAS")).array for image in images])
    data, mask, box = crop_to_nonzero(reoriented)
    preprocessor = GenericPreprocessor(dict.fromkeys(range(4), "nonCT"), dict.fromkeys(range(4), True), [0, 1, 2])
    prepared, *_ = preprocessor.resample_and_normalize(data.copy(), np.ones(3), {"original_spacing": spacing_mm}, mask)
    _, softmax = network.predict_3D(
        prepared, mirroring, (0, 1, 2), True, 0.5, (32,) * 3, use_gaussian=True, mixed_precision=False
    )
    expected = np.zeros(reoriented.shape[1:], np.uint8)
    expected[tuple(slice(*limits) for limits in box)] = resample_data_or_seg(
        softmax, data.shape[1:], False, order=1
    ).argmax(0)
    actual = load_model(tmp_path, CATALOGUE["hd-glio"].manifest, mirroring=mirroring).predict(images)
    assert_labels_agree(actual.reorient(parse_orientation("LAS")).array, expected)


def test_prediction_is_invariant_to_all_48_axis_orders(tmp_path, cropped_images, load_model):
    model = load_model(write_v2_model(tmp_path / "model", patch_size=(40, 48, 32)))
    expected = model.predict(cropped_images)
    for order, signs in product(permutations(range(3)), product([1, -1], repeat=3)):
        actual = model.predict([image.reorient(np.eye(3)[:, order] * signs) for image in cropped_images]).reorient()
        assert actual.grid.matches(expected.grid)
        np.testing.assert_array_equal(actual.array, expected.array)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"labels": {1: Label.NE}}, {}, r"labels \[1, 2\], which its manifest does not map"),
        ({"channels": ("t1",)}, {}, "takes 4 channels"),
        ({}, {"folds": ["3"]}, 'no fold "3"'),
        ({}, {"members": ["mednext"]}, 'no member "mednext"'),
    ],
)
def test_model_refuses_incomplete_mapping_and_unknown_selection(tmp_path, load_model, changes, options, cause):
    directory = write_v2_model(tmp_path / "model")
    fields = CATALOGUE["hd-glio"].manifest.model_dump() | {"members": [Member(folds=("0",))]} | changes
    with pytest.raises(SetupError, match=cause):
        load_model(directory, Manifest(**fields), **options)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("mirroring", [False, True])
def test_gpu_and_cpu_masks_agree(tmp_path, cropped_images, load_model, mirroring):
    directory = write_v2_model(tmp_path / "model")
    cpu, gpu = (load_model(directory, device=device, mirroring=mirroring) for device in ("cpu", "cuda"))
    assert compute_dice(cpu.predict(cropped_images).array > 0, gpu.predict(cropped_images).array > 0) >= 0.99
    assert (gpu.identity.fingerprint, "float16" in gpu.identity.device) == (cpu.identity.fingerprint, True)
