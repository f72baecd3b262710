"""A model's manifest: the input channels, output labels and checksums that nnU-Net's own files do not record."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from pipelines.errors import SetupError
from pipelines.vocabulary import REPORTED_LABELS, Label, Role

MANIFEST_FILE = "manifest.json"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,31}$"


class Member(BaseModel):
    """One results directory of nnU-Net v1 or v2. Its files are stored unmodified."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = "nnunet"
    folder: str = "."
    version: Literal[1, 2] = 2
    network: Literal["unet", "swin-unetr", "mednext"] = "unet"
    configuration: str = "3d_fullres"
    """The configuration that `phantom_answers` were recorded with. It is loaded only if the checkpoint names none."""
    folds: tuple[str, ...] = ("all",)
    checkpoint: str = "checkpoint_final.pth"

    def get_checkpoint_path(self, fold: str) -> Path:
        """Return the path of the checkpoint of `fold`, relative to the model's directory."""
        return Path(self.folder, f"fold_{fold}", self.checkpoint)

    @property
    def files(self) -> list[Path]:
        plans = ["plans.pkl"] if self.version == 1 else ["plans.json", "dataset.json"]
        return [*(Path(self.folder, name) for name in plans), *map(self.get_checkpoint_path, self.folds)]


class Region(BaseModel):
    """A union of label `values` in which an ensemble's probabilities are averaged."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    values: frozenset[int]
    paints: int
    """The value that the region's voxels get in the label map."""
    min_voxels: int = 0
    """Smaller connected components are removed."""


class Manifest(BaseModel):
    """The contents of `MANIFEST_FILE`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Annotated[str, Field(pattern=NAME_PATTERN)]
    kind: Literal["brain", "tumour"] = "tumour"
    channels: Annotated[tuple[Role, ...], Field(max_length=4)]
    """Empty for a brain extractor, which takes any one sequence."""
    minimal_channels: tuple[tuple[Role, ...], ...] = ()
    """Subsets of `channels` that each suffice, with the missing channels set to 0. Empty if all are required."""
    labels: dict[int, Label | Literal[0]] = {}
    """Maps each of the model's label values to a `Label`, or to 0 for background."""
    orientation: str = "LPS"
    """The patient directions of increasing column, row and slice index in the training arrays."""
    space: Literal["native", "MNI152"] = "native"
    stripped: bool = True
    interpolation: Literal["linear", "cubic", "lanczos"] = "linear"
    """The value "lanczos" applies across thick slices, and is otherwise linear."""
    members: tuple[Member, ...] = (Member(),)
    regions: tuple[Region, ...] = ()
    """An ensemble's regions. Later ones overwrite earlier ones, and all checkpoints have equal weight."""
    caveat: str = ""
    licence: str = "not stated"
    citation: str = ""
    sha256: dict[str, str] = {}
    phantom_answers: dict[str, list[float]] = {}
    """Each checkpoint's output on the phantom, recorded at installation."""

    @field_validator("orientation")
    @classmethod
    def _validate_orientation(cls, orientation: str) -> str:
        if sorted(orientation.translate(str.maketrans("RAI", "LPS"))) != ["L", "P", "S"]:
            raise ValueError("it needs one letter each of L or R, P or A, and S or I")
        return orientation

    @model_validator(mode="after")
    def _validate_mapping(self) -> Self:
        if self.kind == "tumour" and not (self.channels and self.reported_labels):
            raise ValueError("a tumour model needs at least one channel and one label")
        if Role.OTHER in self.channels or len(set(self.channels)) < len(self.channels):
            raise ValueError("each channel must be a different one of t1, t1c, t2 and flair")
        if not all(subset and set(subset) <= set(self.channels) for subset in self.minimal_channels):
            raise ValueError("each entry of minimal_channels must be a non-empty subset of channels")
        if len(self.members) > 1 and not self.regions:
            raise ValueError("several members need the regions that they are averaged in")
        return self

    @property
    def reported_labels(self) -> tuple[Label, ...]:
        return tuple(label for label in REPORTED_LABELS if label in self.labels.values())

    @property
    def files(self) -> list[Path]:
        return [path for member in self.members for path in member.files]

    def select_channels(self, available_roles: Collection[Role]) -> tuple[Role, ...] | None:
        """Return the model's channels among `available_roles`, or None if those do not suffice."""
        if not any(set(subset) <= set(available_roles) for subset in (self.channels, *self.minimal_channels)):
            return None
        return tuple(role for role in self.channels if role in available_roles)

    def with_hashes(self, directory: Path) -> Self:
        """Return a copy with the SHA-256 of each model file in `directory`."""
        return self.model_copy(update={"sha256": {str(path): hash_file(directory / path) for path in self.files}})

    def verify_files(self, directory: Path) -> None:
        """Raise SetupError if a model file in `directory` is missing or does not match `sha256`."""
        for path in self.files:
            actual = hash_file(directory / path) if (directory / path).is_file() else "none, as it is missing"
            if actual != self.sha256.get(str(path)):
                raise SetupError(
                    f"The SHA-256 of {directory / path} is {actual}, but the manifest of {self.name} expects "
                    f"{self.sha256.get(str(path))}. Install the model again."
                )

    def write_json(self, directory: Path) -> None:
        """Write the manifest to `MANIFEST_FILE` in `directory`."""
        (directory / MANIFEST_FILE).write_text(self.model_dump_json(indent=2) + "\n")


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """Return the hex digest of the file at `path` under the hashlib `algorithm`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def format_validation_error(error: ValidationError) -> str:
    """Return the fields and messages of `error` on one line."""
    causes = (f"{'.'.join(map(str, cause['loc']))} {cause['msg']}" for cause in error.errors())
    return "; ".join(cause.replace("Value error, ", "").strip() for cause in causes)


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest in `directory`. Raise SetupError if it is invalid."""
    path = directory / MANIFEST_FILE
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise SetupError(f"{path} is not valid: {format_validation_error(error)}. Install the model again.") from error
