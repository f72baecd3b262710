"""Checks that a model reproduces its recorded output on the phantom. The output must be stable, not accurate."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool3d

from pipelines.errors import SetupError
from pipelines.imaging.volume import Array, Box, Volume, get_bounding_box
from pipelines.inference.engine import Checkpoint, Model
from pipelines.inference.plans import Plans
from pipelines.inference.preprocessing import NetworkInput, crop_to_nonzero
from pipelines.phantom import HeadPhantom, Tumour
from pipelines.preprocessing.brain_extraction import Deepbet
from pipelines.vocabulary import SEQUENCES, Role

# The fraction of each octant of the phantom that deepbet 1.0.2 classifies as brain.
_DEEPBET_OUTPUT = [0.21305, 0.21261, 0.28807, 0.28766, 0.19535, 0.19553, 0.23394, 0.23409]


@cache
def get_phantom() -> HeadPhantom:
    """Return the cached phantom that the self-test uses."""
    return HeadPhantom.create_healthy().with_tumour(Tumour(enhancing_radius_mm=16, oedema_radius_mm=26))


def record_phantom_outputs(directory: Path, device: torch.device) -> Model:
    """Load the model in `directory` on `device`, write its phantom outputs to its manifest, and return it."""
    model = Model(directory, device)
    outputs = {checkpoint.name: _compute_output(model, checkpoint) for checkpoint in model.checkpoints}
    members = tuple(dict.fromkeys(checkpoint.member for checkpoint in model.checkpoints))
    model.manifest.model_copy(update={"members": members, "phantom_answers": outputs}).write_json(directory)
    return model


def has_phantom_outputs(model: Model) -> bool:
    """Return whether the outputs of `model` were recorded with the configuration that each checkpoint names.

    Release 0.3.0 could record them with another configuration.
    """
    return all(checkpoint.member in model.manifest.members for checkpoint in model.checkpoints)


def check_phantom_outputs(model: Model | Deepbet) -> None:
    """Raise SetupError if the output of `model` on the phantom differs from the recorded output."""
    if isinstance(model, Deepbet):
        _check_output(model.identity.name, compute_deepbet_output(model), _DEEPBET_OUTPUT)
        return
    recorded_outputs = model.manifest.phantom_answers if has_phantom_outputs(model) else {}
    for checkpoint in model.checkpoints:
        actual = _compute_output(model, checkpoint)
        _check_output(model.identity.name, actual, recorded_outputs.get(checkpoint.name, actual))


def compute_deepbet_output(model: Deepbet) -> list[float]:
    """Return the fraction of each octant of the phantom that `model` classifies as brain."""
    head = get_phantom()
    mask = model.predict([Volume(head.signal[SEQUENCES.index(Role.T1C)], head.grid)])
    return _average_octants(torch.from_numpy(mask.array.astype(np.float32))[None])


def get_two_tile_box(plans: Plans) -> Box:
    """Return a box around the phantom's tumour that needs two tiles of `plans`, so that blending is tested too."""
    size = np.array(plans.patch_size)[np.argsort(plans.transpose)] + [8, 0, 0]
    centre = np.array([(bounds.start + bounds.stop) // 2 for bounds in get_bounding_box(get_phantom().labels)])
    starts = np.maximum(centre - size // 2, 0)
    return tuple(map(slice, starts, starts + size, strict=True))


def _compute_output(model: Model, checkpoint: Checkpoint) -> list[float]:
    head, manifest, plans = get_phantom(), model.manifest, checkpoint.plans
    spacing_mm, box = np.array(plans.spacing_mm)[np.argsort(plans.transpose)], get_two_tile_box(plans)
    mask: Array | int = head.brain[box] if manifest.stripped else 1
    images = [head.signal[SEQUENCES.index(role)][box] * mask for role in manifest.channels or [Role.T1C]]
    output = checkpoint.predict(NetworkInput(crop_to_nonzero(images), spacing_mm, plans).channels, mirroring=False)
    return _average_octants(checkpoint.to_probabilities(output))


def _average_octants(probabilities: torch.Tensor) -> list[float]:
    return [round(mean, 5) for mean in adaptive_avg_pool3d(probabilities, 2).flatten().tolist()]


def _check_output(model_name: str, actual: list[float], expected: list[float]) -> None:
    if len(actual) != len(expected) or not np.allclose(actual, expected, rtol=0.02, atol=3e-4):
        raise SetupError(
            f"The model {model_name} no longer gives its recorded answer on the test phantom, so its volumes would "
            "not match earlier ones. Install the library versions in constraints.txt."
        )
