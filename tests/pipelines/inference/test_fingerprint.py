from dataclasses import replace

import pytest

from db.documents import ResultSummary
from node.models.catalogue import CATALOGUE
from node.outputs.aligned_images import read_segmentation
from node.outputs.files import ALIGNED_LABELS_FILE, BRAIN_MASK_FILE, LABELS_FILE
from node.outputs.summary import create_summary
from pipelines.imaging.nifti import write_nifti
from pipelines.inference.manifest import Manifest, Member
from pipelines.inference.plans import read_plans
from pipelines.inference.results_directory import create_manifest
from pipelines.inference.settings_hash import hash_settings
from pipelines.stopwatch import Stopwatch
from tests.support.networks import edit_plans, write_v2_model

MANIFEST = CATALOGUE["brats2024"].manifest


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    return read_plans(write_v2_model(tmp_path_factory.mktemp("fingerprint") / "model"), Member())


def hash_with_changes(plans, network_type="unet", **manifest_changes):
    return hash_settings(Manifest(**MANIFEST.model_dump() | manifest_changes), [(network_type, plans)])


def change_first_region(**changes):
    return [MANIFEST.regions[0].model_dump() | changes, *MANIFEST.regions[1:]]


def test_settings_hash_covers_every_setting_that_affects_labels(plans):
    manifest_changes = [
        {},
        {"channels": MANIFEST.channels[::-1]},
        {"labels": {1: 1, 2: 2, 3: 3, 4: 4}},
        {"labels": MANIFEST.labels | {4: 0}},
        {"orientation": "LPS"},
        {"space": "native"},
        {"stripped": False},
        {"interpolation": "cubic"},
        {"regions": MANIFEST.regions[::-1]},
        {"regions": change_first_region(min_voxels=51)},
        {"regions": change_first_region(values={1, 2})},
        {"network_type": "swin-unetr"},
    ]
    arguments = plans.architecture["arch_kwargs"] | {"nonlin": "torch.nn.ReLU"}
    plans_changes = [
        {"spacing_mm": (1.0, 1.0, 2.0)},
        {"patch_size": (32, 32, 64)},
        {"transpose": (2, 0, 1)},
        {"normalisations": ("none",) * 4},
        {"masked": (False,) * 4},
        {"resampling": plans.resampling | {"order": 1}},
        {"architecture": plans.architecture | {"arch_kwargs": arguments}},
        {"outputs": plans.outputs[::-1]},
        {"orientation": "RAS"},
    ]
    hashes = [hash_with_changes(plans, **changes) for changes in manifest_changes]
    hashes += [hash_with_changes(replace(plans, **changes)) for changes in plans_changes]
    assert len(set(hashes)) == len(hashes)


def test_settings_hash_ignores_descriptive_text_and_key_order(plans):
    outputs = tuple(replace(output, name="renamed") for output in plans.outputs)
    actual = hash_with_changes(
        replace(plans, channel_names=tuple("abcd"), outputs=outputs),
        **dict.fromkeys(("caveat", "licence", "citation"), "reworded"),
        labels=dict(reversed(MANIFEST.labels.items())),
        regions=change_first_region(name="renamed"),
        phantom_answers={"nnunet/0": [0.5]},
    )
    assert actual == hash_with_changes(plans)


def test_settings_hash_is_stable_between_releases(plans):
    assert hash_with_changes(plans)[:8] == "5f011048"


@pytest.mark.slow
def test_model_fingerprint_covers_manifest_and_plans(tmp_path, load_model):
    directory = write_v2_model(tmp_path / "model", features=(2, 2))
    manifest = create_manifest(directory, [], {}, name="test")
    swapped = create_manifest(directory, ["t1c", "t1", "t2", "flair"], {}, name="test")
    identities = [load_model(directory, manifest).identity, load_model(directory, swapped).identity]
    identities.append(load_model(edit_plans(directory, spacing=[2, 1, 1]), manifest).identity)
    assert len({identity.weights_sha256 for identity in identities}) == 1
    assert len({identity.fingerprint for identity in identities}) == 3


@pytest.mark.parametrize(
    ("added_fields", "fingerprint"),
    [
        ({}, "hd-glio:111111111111+mirroring"),
        ({"settings_sha256": "2" * 64}, "hd-glio:111111111111-22222222+mirroring"),
    ],
    ids=["stored by 0.3.0", "current"],
)
def test_stored_result_keeps_its_fingerprint(tmp_path, cropped_images, added_fields, fingerprint):
    for name in (LABELS_FILE, ALIGNED_LABELS_FILE, BRAIN_MASK_FILE):
        write_nifti(cropped_images[0].with_array((cropped_images[0].array > 1e9).astype("uint8")), tmp_path / name)
    model = {"name": "hd-glio", "weights_sha256": "1" * 64, "caveat": "", "mirroring": True, "folds": [], "device": ""}
    summary = {"ce_ml": 0, "ne_ml": 0, "brain_ml": 1400, "transforms": {}, "warnings": [], "series": {}}
    segmentation = read_segmentation(
        tmp_path, ResultSummary(**summary, models={"tumour": model | added_fields | {"fingerprint": ""}})
    )
    assert create_summary(segmentation, Stopwatch()).models["tumour"].fingerprint == fingerprint
