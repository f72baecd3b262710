"""The aligned images that a node stores with each result, for comparisons, figures and the viewer."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import numpy as np

from db.documents import ResultSummary
from node.outputs.files import ALIGNED_LABELS_FILE, BRAIN_MASK_FILE, LABELS_FILE, get_aligned_filename
from node.outputs.summary_reader import read_alternatives, read_findings, read_volumes
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import Volume
from pipelines.plotting.slices import compute_window
from pipelines.provenance import ModelIdentity
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import Role

# The stored value at the top of the brain's display window. The viewer assumes it.
_WINDOW_MAX = 1000


def write_aligned_images(segmentation: Segmentation, directory: Path) -> None:
    """Write the aligned images, labels and brain mask of `segmentation` to `directory`.

    Existing images are not overwritten, because a correction shares them with the result that it corrects.
    """
    masks = {BRAIN_MASK_FILE: segmentation.brain, ALIGNED_LABELS_FILE: segmentation.aligned_labels}
    volumes = {name: mask.with_array(mask.array.astype(np.uint8)) for name, mask in masks.items()}
    for role in segmentation.aligned_images:
        if not (directory / (filename := get_aligned_filename(role))).exists():
            volumes[filename] = _scale_to_int16(segmentation.aligned_images[role], segmentation.brain)
    with ThreadPoolExecutor() as executor:
        list(executor.map(write_nifti, volumes.values(), (directory / name for name in volumes)))


def _scale_to_int16(image: Volume, brain: Volume) -> Volume:
    """Scale `image` so that its window within `brain` ends at `_WINDOW_MAX`. MR intensities have no unit."""
    scale = _WINDOW_MAX / max(compute_window(image.array, brain.array)[1], 1e-30)
    return image.with_array((image.array * scale).round().clip(-(2**15), 2**15 - 1).astype(np.int16))


class _LazyImages(Mapping[Role, Volume]):
    """The aligned images in a result directory, each read on first access."""

    def __init__(self, directory: Path, roles: list[Role]) -> None:
        self._directory, self._images = directory, dict[Role, Volume | None].fromkeys(roles)

    def __getitem__(self, role: Role) -> Volume:
        self._images[role] = image = self._images[role] or read_nifti(self._directory / get_aligned_filename(role))
        return image

    def __contains__(self, role: object) -> bool:
        return role in self._images

    def __iter__(self) -> Iterator[Role]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)


def read_segmentation(directory: Path, summary: ResultSummary) -> Segmentation:
    """Return the segmentation that is stored in `directory` and described by `summary`."""
    brain = read_nifti(directory / BRAIN_MASK_FILE)
    return Segmentation(
        labels=read_nifti(directory / LABELS_FILE),
        measured_labels=tuple(read_volumes(summary)),
        brain_ml=summary.brain_ml,
        transforms={Role(role): np.array(matrix) for role, matrix in summary.transforms.items()},
        models={
            kind: ModelIdentity(**{field.name: getattr(model, field.name) for field in fields(ModelIdentity)})
            for kind, model in summary.models.items()
        },
        findings=read_findings(summary),
        aligned_images=_LazyImages(directory, list(map(Role, summary.series))),
        aligned_labels=read_nifti(directory / ALIGNED_LABELS_FILE),
        brain=brain.with_array(brain.array > 0),
        is_corrected=bool(summary.author),
        alternative_volumes_ml=read_alternatives(summary),
        second_reader_models=summary.second_reader_models,
    )
