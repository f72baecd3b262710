"""Sends objects to a destination by C-STORE or STOW-RS."""

from collections.abc import Iterator, Sequence

from pydicom import Dataset, uid
from pynetdicom.association import Association

from node.dicom import network
from node.dicom.commitment import COMMITMENT_NOT_OFFERED, STORAGE_COMMITMENT
from node.dicom.status import StoreOutcome, create_outcome
from node.settings.dicom import Destination, Peer
from node.settings.output_kinds import OutputKind
from pipelines.errors import GlionodeError, TryAgainError

SOP_CLASSES = {
    OutputKind.SEG: uid.SegmentationStorage,
    OutputKind.SR: uid.Comprehensive3DSRStorage,
    OutputKind.SUMMARY: uid.SecondaryCaptureImageStorage,
    OutputKind.CONTOURS: uid.SecondaryCaptureImageStorage,
    OutputKind.PDF: uid.EncapsulatedPDFStorage,
    OutputKind.RTSTRUCT: uid.RTStructureSetStorage,
}


def send_instances(datasets: Sequence[Dataset], destination: Peer, calling_ae_title: str) -> Iterator[StoreOutcome]:
    """Send `datasets` to `destination` over one connection, and yield an outcome for each.

    A refused object does not stop the others. A connection error becomes the outcome of all remaining objects.
    """
    outcome_count = 0
    try:
        for outcome in _send_until_error(datasets, destination, calling_ae_title):
            outcome_count += 1
            yield outcome
    except GlionodeError as error:
        yield from (StoreOutcome(False, str(error)) for _ in datasets[outcome_count:])


def probe_destination(destination: Destination, calling_ae_title: str) -> str:
    """Return a description of the services that `destination` accepts, without storing anything.

    Raises TryAgainError if it rejects a configured output kind or storage commitment.
    """
    if destination.url:
        from node.dicom import stow

        return stow.probe_service(destination)
    sop_classes = {network.VERIFICATION, *(SOP_CLASSES[kind] for kind in destination.objects)}
    sop_classes |= {STORAGE_COMMITMENT} if destination.commitment else set()
    contexts = list(map(network.build_uncompressed_context, sop_classes))
    with network.open_association(destination, calling_ae_title, contexts) as association:
        messages = [network.send_echo(association, destination)]
    refused = [kind for kind in destination.objects if network.is_class_rejected(association, SOP_CLASSES[kind])]
    if accepted := [kind for kind in destination.objects if kind not in refused]:
        messages.append(f"It accepts {', '.join(accepted)}.")
    if refused:
        names = ", ".join(f"{kind} ({SOP_CLASSES[kind].name})" for kind in refused)
        messages.append(f"It does not accept {names}. Have its administrator allow that, or change objects.")
    is_commitment_rejected = network.is_class_rejected(association, STORAGE_COMMITMENT)
    if destination.commitment:
        messages.append(COMMITMENT_NOT_OFFERED if is_commitment_rejected else "It offers storage commitment.")
    if refused or is_commitment_rejected:
        raise TryAgainError(" ".join(messages))
    return " ".join(messages)


def _send_until_error(datasets: Sequence[Dataset], destination: Peer, calling_ae_title: str) -> Iterator[StoreOutcome]:
    if destination.url:
        from node.dicom import stow  # httpx is slow to import

        yield from stow.post_instances(datasets, destination)
    elif sop_classes := {dataset.SOPClassUID for dataset in datasets}:
        contexts = list(map(network.build_uncompressed_context, sop_classes))
        with network.open_association(destination, calling_ae_title, contexts) as association:
            yield from (_send_c_store(association, dataset, destination) for dataset in datasets)


def _send_c_store(association: Association, dataset: Dataset, destination: Peer) -> StoreOutcome:
    if network.is_class_rejected(association, dataset.SOPClassUID):
        return StoreOutcome(False, f"It does not accept {dataset.SOPClassUID.name}. Have its administrator allow that.")
    try:
        response = association.send_c_store(dataset)
    except RuntimeError:  # the association has ended
        response = Dataset()
    if "Status" not in response:
        raise TryAgainError(network.format_no_response(destination))
    return create_outcome(response.Status)
