"""The BraTS 2024 ensemble."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from node.models.catalogue import CATALOGUE
from pipelines.imaging.volume import parse_orientation
from pipelines.inference.monai_compat import PatchMerging
from pipelines.inference.monai_networks import adapt_swin_unetr
from pipelines.inference.plans import read_plans
from pipelines.inference.preprocessing import NetworkInput, crop_to_nonzero
from pipelines.research.training.architectures import PRESETS
from pipelines.vocabulary import Label
from tests.support.networks import write_brats_model

MEMBERS = ("nnunet", "swin-unetr", "mednext")


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    root = write_brats_model(tmp_path_factory.mktemp("brats"), MEMBERS) / "Segmentation_Tasks/nnUNet/nnUNet_results"
    for task in root.glob("nnUNet/3d_fullres/*"):
        task.rename(root / task.name)
    manifest = CATALOGUE["brats2024"].manifest
    return root, manifest.model_copy(update={"members": manifest.members[:3]})


def test_ensemble_averages_region_and_class_probabilities_as_regions(ensemble, cropped_images, load_model):
    unfiltered = tuple(region.model_copy(update={"min_voxels": 0}) for region in ensemble[1].regions)
    model = load_model(ensemble[0], ensemble[1].model_copy(update={"regions": unfiltered}), folds=["2"])
    images = [image.reorient(parse_orientation("LAS")) for image in cropped_images]
    cropped = crop_to_nonzero([image.array for image in images])
    unet, swin, classes = (
        checkpoint.predict(NetworkInput(cropped, np.ones(3), checkpoint.plans).channels, mirroring=False)
        for checkpoint in model.checkpoints
    )
    regions = torch.stack([classes[1:4].sum(0), classes[2:4].sum(0), classes[3], classes[4]])
    whole_tumour, core, enhancing, cavity = ((unet.sigmoid() + swin.sigmoid() + regions) / 3 > 0.5).numpy()
    expected = np.select([cavity, enhancing, core, whole_tumour], [Label.CAVITY, Label.CE, Label.CORE, Label.NE])
    assert len(np.unique(expected)) >= 4
    assert (model.predict(images).array[cropped.box] == expected).mean() > 0.9999


def test_network_input_is_shared_only_between_compatible_members(ensemble, cropped_images):
    unet, swin, mednext = (read_plans(ensemble[0], member) for member in ensemble[1].members)
    network_input = NetworkInput(crop_to_nonzero([image.array for image in cropped_images]), np.ones(3), unet)
    other_plans = [swin, mednext, replace(unet, spacing_mm=(2, 1, 1)), replace(unet, masked=(False,) * 4)]
    assert list(map(network_input.is_compatible, other_plans)) == [True, False, False, False]


@pytest.mark.slow
def test_ensemble_removes_small_components_except_enhancing_ones(ensemble, load_model):
    only_mednext = ensemble[1].model_copy(update={"members": ensemble[1].members[2:]})  # it outputs classes only
    model = load_model(ensemble[0], only_mednext, folds=["0"])
    regions = torch.zeros(4, 14, 12, 60)
    for column, region, count in ((0, 0, 49), (4, 0, 50), (8, 3, 49), (11, 3, 50)):
        regions[region, 0, column, :count] = 1
    regions[:3, 5, 5, 5:8] = 1
    counts = np.bincount(model._to_label_map(regions).ravel())
    assert counts[1:].tolist() == [50, 3, 0, 50]


def test_swin_unetr_uses_legacy_patch_merging():
    network, _ = adapt_swin_unetr({"swinViT.patch_embed.proj.weight": torch.zeros(12)}, 4, 4)
    legacy, current = network.swinViT.layers1[0].downsample, PatchMerging(12)
    current.load_state_dict(legacy.state_dict())
    cube = torch.rand(1, 2, 2, 2, 12)
    remapped = cube.clone()  # the current offsets 110, 101 and 011 replace the legacy 101, 010 and 001
    remapped[0, 1, 1, 0], remapped[0, 1, 0, 1] = cube[0, 1, 0, 1], cube[0, 0, 1, 0]
    remapped[0, 0, 1, 1] = cube[0, 0, 0, 1]
    torch.testing.assert_close(legacy(cube), current(remapped))


def test_mednext_matches_published_architecture():
    network = PRESETS["mednext", "full"].build_network(4, 5)
    assert [block.conv2.out_channels // block.conv2.in_channels for block in network.down_blocks] == [4, 8, 8, 8]
    assert len(network.state_dict()) == 524 - 8  # the published checkpoints also hold four outputs for deep supervision
