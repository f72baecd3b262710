"""Loading and self-testing of the configured models. Importing this module imports torch."""

import hashlib
from contextlib import suppress
from importlib.metadata import version

from node.models.hd_bet_check import check_against_package
from node.models.store import ModelStore
from node.settings import ModelSettings
from node.settings.model_names import HD_BET, OFFLINE_BRAIN_MODEL, OFFLINE_TUMOUR_MODEL
from pipelines.chain.segmentation import Models
from pipelines.inference.engine import Model
from pipelines.inference.runners import select_device
from pipelines.preprocessing.brain_extraction import Deepbet
from pipelines.self_test import check_phantom_outputs, has_phantom_outputs

_LIBRARIES = (
    "glionode torch openvino monai nnunetv2 dynamic-network-architectures deepbet numpy scipy fill-voids simpleitk"
)


def load_brain_model(settings: ModelSettings) -> Deepbet | Model:
    """Load the brain extractor that `settings` names."""
    store, device = ModelStore(settings.directory), select_device(settings.device)
    store.check_kind(settings.brain, "brain")
    if settings.brain == OFFLINE_BRAIN_MODEL:
        return Deepbet(device, store.cache_directory)
    directory = store.get_directory(settings.brain)
    return Model(directory, device, mirroring=settings.mirroring, cache_directory=store.cache_directory)


def load_tumour_model(settings: ModelSettings, name: str) -> Model:
    """Load the tumour model `name`. The `folds` and `members` of `settings` apply only to the main model."""
    store = ModelStore(settings.directory)
    store.check_kind(name, "tumour")
    folds, members = (settings.folds, settings.members) if name == settings.tumour else ([], [])
    device = select_device(settings.device)
    directory, cache_directory = store.get_directory(name), store.cache_directory
    return Model(
        directory, device, mirroring=settings.mirroring, folds=folds, members=members, cache_directory=cache_directory
    )


def load_models(settings: ModelSettings, *, prepared: bool = False) -> Models:
    """Load the configured models and their second readers. `prepared` images need no brain extractor."""
    brain = None if prepared else load_brain_model(settings)
    has_second_brain = not prepared and settings.brain != OFFLINE_BRAIN_MODEL
    return Models(
        brain,
        load_tumour_model(settings, settings.tumour),
        load_brain_model(settings.model_copy(update={"brain": OFFLINE_BRAIN_MODEL})) if has_second_brain else None,
        load_tumour_model(settings, OFFLINE_TUMOUR_MODEL) if settings.tumour != OFFLINE_TUMOUR_MODEL else None,
    )


def run_self_test(model: Deepbet | Model, settings: ModelSettings) -> bool:
    """Raise SetupError if `model` fails on the phantom. Return False if a cached pass made the test unnecessary.

    A pass is cached until the model or a library version changes.
    """
    manifest = model.manifest.model_dump_json() if isinstance(model, Model) else ""
    key_parts = [repr(model.identity), manifest, *map(version, _LIBRARIES.split())]
    marker_path = settings.directory / ".passed" / hashlib.sha256(repr(key_parts).encode()).hexdigest()
    if marker_path.exists():
        return False
    check_phantom_outputs(model)
    if isinstance(model, Model) and model.manifest.name == HD_BET and not has_phantom_outputs(model):
        check_against_package(model, ModelStore(settings.directory).get_directory(settings.brain))
    with suppress(OSError):  # with a read-only store, the test runs at every start
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
    return True
