"""The user's options for a training run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipelines.research.labels.schemes import LabelScheme

Architecture = Literal["compact", "nnunet", "mednext", "swin-unetr"]
NetworkSize = Literal["tiny", "full"]
TrainingTarget = Literal["two-label", "three-label", "four-label", "gtv"]


@dataclass(frozen=True)
class TrainingOptions:
    """The options of `glionode train`. The field names are keys in training.json."""

    architectures: tuple[Architecture, ...] = ("compact",)
    """More than one architecture produces an ensemble."""
    size: NetworkSize = "full"
    target: TrainingTarget | None = None
    folds: tuple[str, ...] = ("all",)
    steps: int | None = None
    seed: int = 0
    surgery: bool = True
    start: Path | None = None
    synthetic: tuple[Path, ...] = ()
    labels: LabelScheme | None = None
    device: str = "auto"
    learning_rate: float | None = None
    minutes: float | None = None
