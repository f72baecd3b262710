"""Mappings from stored values to labels. 4 was enhancing tumour until BraTS 2021, and is the cavity since 2024."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from pathlib import Path

from pipelines.errors import UnusableInputError
from pipelines.vocabulary import Label

type LabelMapping = Mapping[int, Label]


class LabelScheme(StrEnum):
    """A convention for the values of a label map."""

    BRATS2021 = "brats2021"
    BRATS2023 = "brats2023"
    BRATS2024 = "brats2024"
    GLIONODE = "glionode"
    GTV = "gtv"


LABEL_MAPPINGS: dict[LabelScheme, LabelMapping] = {
    LabelScheme.BRATS2021: {1: Label.CORE, 2: Label.NE, 4: Label.CE},
    LabelScheme.BRATS2023: {1: Label.CORE, 2: Label.NE, 3: Label.CE},
    LabelScheme.BRATS2024: {1: Label.CORE, 2: Label.NE, 3: Label.CE, 4: Label.CAVITY},
    LabelScheme.GLIONODE: {label.value: label for label in Label},
    LabelScheme.GTV: {1: Label.CE},
}
_MNI_SHAPE = [182, 182, 218]


def infer_brats_scheme(values: Collection[int], path: Path, shape: Collection[int]) -> LabelScheme:
    """Infer the BraTS scheme from the `values` of a file or a data set, and the `path` and `shape` of one file."""
    if 3 in values or 4 not in values or path.name.upper().startswith("BRATS-"):
        return LabelScheme.BRATS2024 if 4 in values else LabelScheme.BRATS2023
    if sorted(shape) == _MNI_SHAPE:
        raise UnusableInputError(
            f"{path} has the size of BraTS 2024, where 4 is the cavity, and the values of BraTS 2021, where 4 is "
            "enhancing tumour. Name its labels: brats2021 or brats2024."
        )
    return LabelScheme.BRATS2021
