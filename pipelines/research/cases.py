"""Labelled cases in memory, and the labels of each training target."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from pipelines.imaging.resampling import regrid_labels, resample
from pipelines.imaging.volume import Array, Volume, get_bounding_box
from pipelines.inference.normalisation import normalise_by_z_score
from pipelines.research.labels.conversion import read_images
from pipelines.research.labels.datasets import CaseFiles, find_cases, resolve_label_mapping
from pipelines.research.labels.maps import read_labels, remap_labels
from pipelines.research.labels.schemes import LabelMapping, LabelScheme
from pipelines.research.labels.two_label import convert_to_two_labels, estimate_whole_tumour
from pipelines.research.options import TrainingTarget
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label, Role

TARGET_LABELS: dict[TrainingTarget, tuple[Label, ...]] = {
    "two-label": TUMOUR_LABELS,
    "three-label": (*TUMOUR_LABELS, Label.CORE),
    "four-label": tuple(Label),
    "gtv": (Label.CE,),
}


@dataclass(frozen=True, eq=False)
class Case:
    """The images and labels of one case, in axial orientation with 1 mm voxels."""

    name: str
    images: dict[Role, Volume]
    labels: Volume

    @cached_property
    def nonzero_mask(self) -> Array:
        return np.asarray(np.logical_or.reduce([image.array != 0 for image in self.images.values()]))

    @cached_property
    def z_score_images(self) -> dict[Role, Array]:
        return {
            role: normalise_by_z_score(image.array.astype(np.float32), self.nonzero_mask)
            for role, image in self.images.items()
        }

    def select_target_labels(self, target: TrainingTarget) -> Case:
        """Return this case with only the labels of `target`. Other labels become background."""
        labels = self.split_core(target).labels
        return replace(self, labels=labels.with_array(labels.array * np.isin(labels.array, TARGET_LABELS[target])))

    def split_core(self, target: TrainingTarget) -> Case:
        """Relabel non-enhancing tumour within CORE as NE if `target` is two-label. Necrosis and cysts stay CORE."""
        if target != "two-label" or Label.CORE not in self.labels.array:
            return self
        box = get_bounding_box(self.labels.array > 0, 3)
        tumour, labels = self.labels.crop(box), self.labels.array.copy()
        z_scores = {role: image[box] for role, image in self.z_score_images.items()}
        whole_tumour = estimate_whole_tumour(tumour.array, z_scores)
        labels[box][convert_to_two_labels(tumour, whole_tumour).array == Label.NE] = Label.NE
        return replace(self, labels=self.labels.with_array(labels))


@dataclass(frozen=True)
class Dataset:
    """The case files of a data set, and the mapping from their stored values to labels."""

    cases: list[CaseFiles]
    label_mapping: LabelMapping

    @classmethod
    def from_directory(cls, directory: Path, scheme: LabelScheme | None = None) -> Self:
        """Index the cases in `directory`. `scheme` overrides the inferred label mapping."""
        return cls(cases := find_cases(directory), resolve_label_mapping(directory, cases, scheme))

    @property
    def training_cases(self) -> list[CaseFiles]:
        return [case for case in self.cases if not case.is_held_out]

    @property
    def validation_cases(self) -> list[CaseFiles]:
        return [case for case in self.cases if case.is_held_out]

    @property
    def is_gtv(self) -> bool:
        return set(self.label_mapping.values()) == {Label.CE}

    @property
    def roles(self) -> tuple[Role, ...]:
        return (Role.T1C,) if self.is_gtv else SEQUENCES

    def read_case(self, files: CaseFiles) -> Case:
        """Read the case in `files`, remap its labels, and resample it to 1 mm if necessary."""
        labels = remap_labels(read_labels(files.labels), self.label_mapping, files.labels).reorient()
        images = read_images(files, self.roles, labels)
        if not np.allclose(labels.grid.spacing_mm, 1, atol=0.05):
            labels = regrid_labels(labels, labels.grid.with_spacing(1))
            images = {role: resample(image, labels.grid) for role, image in images.items()}
        return Case(files.name, images, labels)
