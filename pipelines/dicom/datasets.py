"""Construction of pydicom datasets."""

from typing import Any

from pydicom import Dataset


def create_dataset(values: dict[str, Any]) -> Dataset:
    """Return a dataset with the elements in `values`, which is keyed by DICOM keyword."""
    dataset = Dataset()
    dataset.update(values)  # type: ignore[arg-type]
    return dataset


def create_reference(sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    """Return a sequence item that references the object `sop_instance_uid` of the class `sop_class_uid`."""
    return create_dataset({"ReferencedSOPClassUID": sop_class_uid, "ReferencedSOPInstanceUID": sop_instance_uid})
