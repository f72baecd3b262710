"""Skull stripping."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cc3d
import fill_voids
import numpy as np
import torch

from pipelines.imaging.volume import Volume, parse_orientation
from pipelines.inference.deepbet_network import load_linknet
from pipelines.inference.engine import Model
from pipelines.inference.manifest import hash_file
from pipelines.inference.openvino_conversion import NetworkSource
from pipelines.inference.runners import OpenVinoRunner, describe_device
from pipelines.provenance import ModelIdentity


class _OpenVinoModule(torch.nn.Module):
    """Replaces one of deepbet's networks, each of which takes cubes of a fixed `size`."""

    def __init__(self, archive_path: Path, size: int, cache_directory: Path | None) -> None:
        super().__init__()
        source = NetworkSource(partial(load_linknet, archive_path), (1, size, size, size), hash_file(archive_path))
        self.runner = OpenVinoRunner(source, cache_directory)
        self.device_marker = torch.nn.Parameter(torch.zeros(()))  # deepbet reads the device from a parameter

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        with self.runner.open_session() as forward:
            return forward(batch).clone()


class Deepbet:
    """The offline brain extractor. It has its own pre- and postprocessing, so it does not use the inference engine."""

    def __init__(self, device: torch.device, cache_directory: Path | None = None) -> None:
        from deepbet.bet import BrainExtraction  # imports pandas
        from deepbet.utils import DATA_PATH

        bbox_path, mask_path = (Path(DATA_PATH, "models", name) for name in ("bbox_model.pt", "model.pt"))
        # Its constructor only calls torch.jit.load, which torch has removed.
        self._networks = networks = BrainExtraction.__new__(BrainExtraction)
        if device.type == "cpu":
            networks.bbox_model = _OpenVinoModule(bbox_path, 128, cache_directory)
            networks.model = _OpenVinoModule(mask_path, 256, cache_directory)
            device_description = networks.model.runner.description
        else:
            networks.bbox_model, networks.model = (load_linknet(path).to(device) for path in (bbox_path, mask_path))
            device_description = f"{describe_device(device)}, torch, float32"
        self.identity = ModelIdentity("deepbet", hash_file(mask_path), device=device_description)

    def predict(self, images: Sequence[Volume]) -> Volume:
        """Return the brain mask of the single volume in `images`, on its grid."""
        (head,) = images
        reoriented = head.reorient(parse_orientation("SAR"))  # RAS, as nibabel orders axes
        try:
            mask = self._networks.run_model(np.ascontiguousarray(reoriented.array, np.float32)) > 0.5
        except AssertionError, ValueError:  # deepbet raises these for an image without a brain
            mask = np.zeros(reoriented.grid.shape, bool)
        return reoriented.with_array(mask).reorient_like(head)


def compute_brain_mask(extractor: Deepbet | Model, head: Volume) -> Volume:
    """Return the largest component that `extractor` predicts on `head`, with holes filled. It may be empty."""
    largest = cc3d.largest_k(np.ascontiguousarray(extractor.predict([head]).array), 1) > 0
    return head.with_array(fill_voids.fill(largest).astype(bool))
