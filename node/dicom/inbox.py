"""Writes a received object to the inbox, identically for every DICOM service."""

import hashlib
import logging
from enum import IntEnum

from node.storage import InboxFile, Storage
from pipelines.limits import MAX_OBJECT_BYTES

logger = logging.getLogger(__name__)


class StoreStatus(IntEnum):
    """The status that is returned to the sender of an object."""

    SUCCESS = 0x0000
    STUDY_MISMATCH = 0x0110
    OUT_OF_RESOURCES = 0xA700
    TOO_LARGE = 0xA701
    UNREADABLE = 0xC000


class ObjectWriter:
    """Streams one data set to disk. The first failure deletes the file, is logged once, and drops all later data.

    The file is named by the SHA-256 of the data set without `file_meta`, so a second copy replaces the first.
    """

    def __init__(self, storage: Storage, file_meta: bytes, sender: str) -> None:
        self._storage, self._sender = storage, sender
        self._digest, self._byte_count, self._status = hashlib.sha256(), 0, StoreStatus.SUCCESS
        self._file = InboxFile(storage)
        self._write_to_file(file_meta)

    def write(self, data: bytes) -> None:
        """Append `data` to the data set, or refuse the object if it then exceeds MAX_OBJECT_BYTES."""
        if self._status is not StoreStatus.SUCCESS:
            return
        self._byte_count += len(data)
        if self._byte_count > MAX_OBJECT_BYTES:
            self._refuse(StoreStatus.TOO_LARGE, f"it exceeds the size limit of {MAX_OBJECT_BYTES:,} bytes")
        else:
            self._digest.update(data)
            self._write_to_file(data)

    def commit(self) -> StoreStatus:
        """Move the file into the inbox and return the status, which is SUCCESS only once the file is synced."""
        if self._status is StoreStatus.SUCCESS:
            try:
                self._file.commit(self._digest.hexdigest())
            except OSError as error:
                self._refuse_unwritable(error)
        return self._status

    def discard(self) -> None:
        """Delete the file, unless it is committed."""
        self._file.discard()

    def _write_to_file(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError as error:
            self._refuse_unwritable(error)

    def _refuse_unwritable(self, error: OSError) -> None:
        self._refuse(StoreStatus.OUT_OF_RESOURCES, f"{self._storage.root} cannot be written: {error.strerror}")

    def _refuse(self, status: StoreStatus, cause: str) -> None:
        self._status = status
        self.discard()
        log_refusal(self._sender, status, cause)


def log_refusal(sender: str, status: StoreStatus, cause: str) -> None:
    """Log that an object from `sender` was refused with `status` because of `cause`."""
    logger.error("Refused an object from %r with status 0x%04X: %s.", sender, status, cause)
