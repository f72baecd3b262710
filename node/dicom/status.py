"""The outcome of sending an object."""

from dataclasses import dataclass

from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS, code_to_category

DUPLICATE_SOP_INSTANCE = 0x0111


@dataclass(frozen=True)
class StoreOutcome:
    """Whether the destination stored an object. `status` is None if it returned no DICOM status."""

    is_stored: bool
    detail: str
    status: int | None = None


def is_accepted(status: int) -> bool:
    """Return whether the DIMSE `status` is a success or a warning."""
    return code_to_category(status) in ("Success", "Warning")


def create_outcome(status: int) -> StoreOutcome:
    """Return the outcome for the C-STORE `status`.

    A duplicate counts as stored: instance UIDs are random and objects immutable, so an earlier response was lost.
    """
    if status == DUPLICATE_SOP_INSTANCE:
        return create_duplicate_outcome(status)
    meaning = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", ""))[1]
    return StoreOutcome(is_accepted(status), f"{code_to_category(status)} 0x{status:04X} {meaning}".strip(), status)


def create_duplicate_outcome(status: int) -> StoreOutcome:
    """Return the outcome for a `status` which means that the object is already stored."""
    return StoreOutcome(True, f"Already stored (0x{status:04X})", status)
