"""Creation of a manifest for an nnU-Net v2 results directory. Only unambiguous names are mapped automatically."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipelines.aliases import normalise_label_name, parse_label, parse_role
from pipelines.errors import UnusableInputError
from pipelines.inference.manifest import MANIFEST_FILE, Manifest, Member, format_validation_error, read_manifest
from pipelines.inference.pickles import read_checkpoint
from pipelines.inference.plans import OutputChannel, get_configuration_name, read_plans
from pipelines.vocabulary import Role

_NO_LABEL = "none"


def create_manifest(directory: Path, channels: Sequence[str], labels: Mapping[str, str], **fields: Any) -> Manifest:
    """Return a manifest for the results `directory`, with the values of `fields`.

    `channels` and `labels` override the names in dataset.json. A key of `labels` is a label's name or value there.
    """
    if (directory / MANIFEST_FILE).exists() and not (channels or labels):  # `train` has written the mapping
        return _validate_manifest(read_manifest(directory).model_dump() | fields)
    member = _detect_member(directory)
    plans = read_plans(directory, member)
    outputs = [output for output in plans.outputs if output.paints]
    overrides = {normalise_label_name(key): value for key, value in labels.items()}
    valid_keys = {key for output in outputs for key in (normalise_label_name(output.name), str(output.paints))}
    if unknown := overrides.keys() - valid_keys:
        raise UnusableInputError(f'The model has no label "{min(unknown)}". It has {_format_outputs(outputs)}.')
    channel_count = len(plans.channel_names)
    if channels and len(channels) != channel_count:
        raise UnusableInputError(f"The model takes {channel_count} channels, but {len(channels)} were given.")
    mapped = {
        "channels": [_map_channel(name) for name in channels or plans.channel_names],
        "labels": {output.paints: _map_label(output, overrides) for output in outputs},
        "members": [member],
        "stripped": any(plans.masked),  # nnU-Net masks where cropping shrank its training images
    }
    if plans.orientation:
        fields["orientation"] = plans.orientation
    return _validate_manifest(mapped | fields)


def _validate_manifest(fields: dict[str, Any]) -> Manifest:
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise UnusableInputError(f"The model cannot be added: {format_validation_error(error)}.") from error


def _detect_member(directory: Path) -> Member:
    for name in ("checkpoint_final.pth", "checkpoint_best.pth"):
        if paths := sorted(directory.glob(f"fold_*/{name}")):
            folds = [path.parent.name.removeprefix("fold_") for path in paths]
            configuration = get_configuration_name(read_checkpoint(paths[0]), Member().configuration)
            # As in nnU-Net, the fold trained on all cases is used only if there is no numbered fold.
            numbered = tuple(fold for fold in folds if fold.isdigit())
            return Member(configuration=configuration, folds=numbered or (folds[0],), checkpoint=name)
    raise UnusableInputError(
        f"{directory} has no fold_*/checkpoint_final.pth. Give the directory that holds plans.json and the folds."
    )


def _map_channel(name: str) -> Role:
    if role := parse_role(name):
        return role
    raise UnusableInputError(
        f'The channel "{name}" is not mapped. Name every channel in order, as in --channels t1c,t1,flair,t2.'
    )


def _map_label(output: OutputChannel, overrides: Mapping[str, str]) -> int:
    name = overrides.get(normalise_label_name(output.name)) or overrides.get(str(output.paints))
    if name and normalise_label_name(name) == _NO_LABEL:
        return 0
    if label := parse_label(name or output.name):
        return label
    raise UnusableInputError(
        f"The label {_format_outputs([output])} is not mapped. "
        f"Add --label {output.paints}=ce, or ne, core, cavity or {_NO_LABEL}."
    )


def _format_outputs(outputs: Sequence[OutputChannel]) -> str:
    return ", ".join(f'{output.paints} "{output.name}"' for output in outputs)
