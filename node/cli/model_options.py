"""The model options of `process` and `segment`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.models import split_list
from node.settings.model_names import DEVICE_PATTERN, OFFLINE_BRAIN_MODEL, OFFLINE_TUMOUR_MODEL

if TYPE_CHECKING:
    from node.settings import ModelSettings

TumourModel = Annotated[
    str | None, typer.Option(help="A name or directory. [default: hd-glio if installed, else compact]")
]
BrainModel = Annotated[str | None, typer.Option(help="[default: hd-bet if installed, else deepbet]")]
Mirroring = Annotated[bool | None, typer.Option(help="Average eight mirror images. [default: no]")]
Folds = Annotated[str | None, typer.Option(help="The tumour model's folds, such as 0,1. [default: all]")]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N. [default: auto]")]


def parse_device(device: str | None) -> str:
    """Return `device`, or "auto" if it is not given. Raise a usage error if it is invalid."""
    if device and not re.match(DEVICE_PATTERN, device):
        raise typer.BadParameter("Write auto, cpu, cuda or cuda:N.", param_hint="--device")
    return device or "auto"


def apply_model_options(
    settings: ModelSettings,
    tumour: str | None,
    brain: str | None,
    mirroring: bool | None,
    folds: str | None,
    device: str | None,
) -> ModelSettings:
    """Return `settings` with the options applied. Only an unconfigured model falls back to the offline one."""
    from node.models.store import ModelStore

    parse_device(device)
    store, changes = ModelStore(settings.directory), dict[str, object]()
    for key, fallback in (("brain", OFFLINE_BRAIN_MODEL), ("tumour", OFFLINE_TUMOUR_MODEL)):
        if key not in settings.model_fields_set and not store.has_model(getattr(settings, key)):
            changes[key] = fallback
    if tumour and tumour != settings.tumour:
        is_directory = not store.has_model(tumour) and Path(tumour).is_dir()
        changes |= {"tumour": str(Path(tumour).absolute()) if is_directory else tumour, "folds": [], "members": []}
    options = {"brain": brain, "mirroring": mirroring, "folds": folds and split_list(folds), "device": device}
    settings = settings.model_copy(update=changes | {key: value for key, value in options.items() if value is not None})
    store.check_kind(settings.brain, "brain")
    store.check_kind(settings.tumour, "tumour")
    return settings


def replace_tumour_model(settings: ModelSettings, name: str) -> ModelSettings:
    """Return `settings` with the tumour model `name`. `folds` and `members` apply only to the configured model."""
    if name == settings.tumour:
        return settings
    return settings.model_copy(update={"tumour": name, "folds": [], "members": []})
