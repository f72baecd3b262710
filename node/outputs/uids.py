"""UID generation under the UUID root 2.25."""

from uuid import NAMESPACE_OID, UUID, uuid4, uuid5

from pipelines.measurement.lesion_types import Lesion
from pipelines.vocabulary import Label


def generate_uid() -> str:
    """Return a random UID."""
    return f"2.25.{uuid4().int}"


def derive_uid(name: str, key: UUID = NAMESPACE_OID) -> str:
    """Return the deterministic UID for `name` in the namespace `key`."""
    return f"2.25.{uuid5(key, name).int}"


def derive_lesion_uid(lesion: Lesion, tracking_key: UUID) -> str:
    """Return the tracking UID of `lesion` for the patient with `tracking_key`."""
    return derive_uid(f"lesion {lesion.number if lesion.label is Label.CE else lesion.name}", tracking_key)
