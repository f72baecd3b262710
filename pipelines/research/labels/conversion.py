"""Conversion of BraTS labels to CE and NE, for a file or a data set."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import Array, Volume
from pipelines.research.labels import datasets
from pipelines.research.labels.datasets import CaseFiles
from pipelines.research.labels.maps import get_label_values, match_grid, read_labels, remap_labels
from pipelines.research.labels.schemes import LABEL_MAPPINGS, LabelMapping, LabelScheme, infer_brats_scheme
from pipelines.research.labels.two_label import convert_to_two_labels
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label, Role

type MaskProvider = Callable[[CaseFiles, Volume], Array]
"""Returns the whole-tumour mask (step 1 of the protocol) on the grid of a case's labels."""


def create_file_provider(source: Path) -> MaskProvider:
    """Return a provider that reads `source`: one mask file, or a directory with a mask for each case."""
    masks = {case.name: case.labels for case in datasets.find_cases(source)} if source.is_dir() else None

    def read_mask(case: CaseFiles, labels: Volume) -> Array:
        if masks is not None and case.name not in masks:
            raise UnusableInputError(f"{source} has no mask for {case.name}. Add {case.name}.nii.gz.")
        path = masks[case.name] if masks else source
        return match_grid(read_labels(path), labels, path, case.labels).array

    return read_mask


def create_model_provider(roles: tuple[Role, ...], predict: Callable[[list[Volume]], Volume]) -> MaskProvider:
    """Return a provider of the CE and NE that `predict` finds in a case's images of `roles`."""
    model_lock = threading.Lock()

    def predict_mask(case: CaseFiles, labels: Volume) -> Array:
        images = list(read_images(case, roles, labels).values())
        with model_lock:
            prediction = predict(images).array
        return (prediction > 0) & (prediction <= max(TUMOUR_LABELS))

    return predict_mask


def read_images(case: CaseFiles, roles: tuple[Role, ...], labels: Volume) -> dict[Role, Volume]:
    """Read the images of `case` for `roles`, in the axis order of `labels`."""
    if missing := [role for role in roles if role not in case.images]:
        raise UnusableInputError(f"Case {case.name} lacks {missing[0]}.nii.gz. Add it, or leave the case out.")
    return {role: match_grid(read_nifti(case.images[role]), labels, case.images[role], case.labels) for role in roles}


def convert_file(
    path: Path, get_mask: MaskProvider, scheme: LabelScheme | None, output_path: Path, on_warning: Callable[[str], None]
) -> dict[str, Any]:
    """Convert the label map at `path`, write it to `output_path`, and return its volumes."""
    case = None
    with suppress(UnusableInputError):  # only a model provider needs valid sibling files
        case = datasets.find_case(path)
    mapping = LABEL_MAPPINGS[scheme] if scheme else datasets.read_label_mapping(datasets.get_dataset_directory(path))
    if mapping is None:
        values = get_label_values(labels := read_labels(path))
        mapping = LABEL_MAPPINGS[infer_brats_scheme(values, path, labels.grid.shape)]
        # BraTS has such files, of tumours that do not enhance, so they cannot be rejected.
        if values & {1, 2} and not values & {3, 4} and not path.name.upper().startswith("BRATS"):
            on_warning(
                f"Warning: {path} has no label above 2, and is read as BraTS's: 1 is core, 2 is oedema, and there is "
                "no CE. If 2 is CE, add --labels glionode."
            )
    case = case or CaseFiles(path.name.partition(".nii")[0], path, {}, "")
    return _convert_case(case, mapping, get_mask, output_path)


def convert_dataset(
    directory: Path, get_mask: MaskProvider, scheme: LabelScheme | None, output_directory: Path
) -> Iterator[dict[str, Any]]:
    """Convert each case in `directory` and yield its volumes.

    `output_directory` gets a subdirectory per case, including the images, so that `train` accepts it.
    """
    cases = datasets.find_cases(directory)
    mapping = datasets.resolve_label_mapping(directory, cases, scheme)

    def convert_and_copy(case: CaseFiles) -> dict[str, Any]:
        row = _convert_case(case, mapping, get_mask, output_directory / case.name / "seg.nii.gz")
        for role, image in case.images.items():
            suffix = ".nii.gz" if image.suffix.lower() == ".gz" else ".nii"
            shutil.copyfile(image, output_directory / case.name / f"{role}{suffix}")
        return row

    datasets.write_dataset_json(output_directory, SEQUENCES, TUMOUR_LABELS, len(cases))
    if table := datasets.find_case_table(directory):
        shutil.copyfile(table, output_directory / table.name)
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        yield from executor.map(convert_and_copy, cases)


def _convert_case(case: CaseFiles, mapping: LabelMapping, get_mask: MaskProvider, output_path: Path) -> dict[str, Any]:
    labels = remap_labels(read_labels(case.labels), mapping, case.labels)
    converted = convert_to_two_labels(labels, get_mask(case, labels))
    write_nifti(converted, output_path)
    masks = {
        "ce_ml": converted.array == Label.CE,
        "ne_ml": converted.array == Label.NE,
        "left_out_ml": (labels.array > 0) & (converted.array == 0),
    }
    volumes_ml = {key: round(labels.with_array(mask).get_nonzero_ml(), 3) for key, mask in masks.items()}
    return {"case": case.name} | volumes_ml
