"""Selects the tumour model for the sequences that an exam has. It reads manifests, and loads no model."""

from collections.abc import Collection
from dataclasses import dataclass

from node.models.store import ModelStore
from node.settings import ModelSettings
from pipelines.dicom.series import Stack
from pipelines.identification.exams import DicomExam
from pipelines.vocabulary import SEQUENCES, Role


@dataclass(frozen=True)
class ModelSelection:
    """The tumour model selected for an exam, and its inputs."""

    name: str
    roles: tuple[Role, ...]
    """The sequences that the model is given."""
    missing_roles: tuple[Role, ...] = ()
    """The channels of the configured model that the exam lacks."""


def select_model(
    settings: ModelSettings, available_roles: Collection[Role], *, main_only: bool = False
) -> ModelSelection:
    """Return the first model that has all its channels in `available_roles`, or else enough of them.

    If there is none, return the model and `roles` that need the fewest further sequences, for the caller to report.
    """
    store, names = ModelStore(settings.directory), [settings.tumour] if main_only else settings.tumour_models
    manifests = {name: store.read_tumour_manifest(name) for name in names}
    main_channels = manifests[settings.tumour].channels
    missing_roles = tuple(role for role in SEQUENCES if role in main_channels and role not in available_roles)
    requirements = [(name, manifest.channels) for name, manifest in manifests.items()]
    if settings.incomplete_exams == "process":
        requirements += [(name, subset) for name, manifest in manifests.items() for subset in manifest.minimal_channels]
    candidates = (
        ModelSelection(name, manifests[name].select_channels({*required, *available_roles}) or (), missing_roles)
        for name, required in requirements
    )
    return min(candidates, key=lambda candidate: len(set(candidate.roles).difference(available_roles)))


def has_sufficient_roles(settings: ModelSettings, available_roles: Collection[Role]) -> bool:
    """Return whether a tumour model in `settings` can run on `available_roles`."""
    return set(select_model(settings, available_roles).roles) <= set(available_roles)


def select_inputs(
    settings: ModelSettings, exam: DicomExam, *, main_only: bool = False
) -> tuple[ModelSelection, dict[Role, Stack]]:
    """Return the model for `exam`, and the stack of each of its input sequences.

    Raises UnusableInputError if no model can process `exam`, or if a sequence that it would use is unusable.
    """
    selection = select_model(settings, exam.selection.selected, main_only=main_only)
    stacks = exam.get_checked_stacks(selection.roles)
    if Role.T1 in selection.missing_roles:
        exam.selection.check_contrast_is_known()
    return selection, stacks
