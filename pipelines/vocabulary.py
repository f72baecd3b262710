"""The input sequences and the output labels."""

from collections.abc import Collection
from enum import IntEnum, StrEnum

# A scan with a larger slice spacing counts as 2D.
THICK_SLICE_MM = 2.5


class Role(StrEnum):
    """The MR sequence that a series provides."""

    T1 = "t1"
    T1C = "t1c"
    T2 = "t2"
    FLAIR = "flair"
    OTHER = "other"

    @property
    def clinical_name(self) -> str:
        return "T1Gd" if self is Role.T1C else self.name


SEQUENCES = (Role.T1, Role.T1C, Role.T2, Role.FLAIR)


def format_roles(roles: Collection[Role]) -> str:
    """Return the clinical names of `roles` as a phrase, such as "T1Gd, T2 and FLAIR"."""
    *leading, last = (role.clinical_name for role in SEQUENCES if role in roles)
    return f"{', '.join(leading)} and {last}" if leading else last


def get_reference_role(roles: Collection[Role]) -> Role:
    """Return the sequence among `roles` that the others are aligned to, and whose grid the results use."""
    return next(role for role in (Role.T1C, Role.T1, Role.FLAIR, Role.T2) if role in roles)


class Label(IntEnum):
    """Values in a label map. Background is 0."""

    NE = 1
    CE = 2
    CORE = 3
    CAVITY = 4

    @property
    def volume_key(self) -> str:
        return f"{self.name.lower()}_ml"

    @property
    def interval_keys(self) -> tuple[str, str]:
        return f"{self.name.lower()}_low_ml", f"{self.name.lower()}_high_ml"


MIN_LESION_ML = 0.1
TUMOUR_LABELS = (Label.NE, Label.CE)
# The order of segments in a SEG and of findings in every report.
REPORTED_LABELS = (Label.CE, Label.NE, Label.CORE, Label.CAVITY)
# Orange, sky blue, purple and green, which colour-blind readers can distinguish.
LABEL_COLOURS = dict(zip(REPORTED_LABELS, ((255, 150, 0), (70, 190, 255), (220, 120, 190), (0, 170, 120)), strict=True))
# The colours of headlines and notes on a dark background.
TONE_COLOURS = {"bad": "#ff7b72", "doubtful": "#f2cc60", "good": "#56d364", "neutral": "#e6edf3"}
