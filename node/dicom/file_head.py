"""Reads the leading attributes of a DICOM file without `dcmread`, which decompresses a deflated file entirely."""

import zlib
from dataclasses import dataclass
from io import BytesIO
from typing import IO

from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble

HEAD_BYTES = 2**22
_LAST_META_TAG, _STUDY_INSTANCE_UID = 0x0002FFFF, 0x0020000D


@dataclass(frozen=True)
class FileHead:
    """The file meta group and leading attributes of a DICOM file, and the byte offset of its data set."""

    file_meta: Dataset
    dataset: Dataset
    """The attributes up to StudyInstanceUID."""
    data_set_offset: int


def read_file_head(file: IO[bytes]) -> FileHead:
    """Read the head of `file`. A damaged file raises any of pydicom's exceptions."""
    read_preamble(file, force=True)  # type: ignore[arg-type]
    file_meta = _read_attributes(file, uid.ExplicitVRLittleEndian, _LAST_META_TAG)
    syntax, data_set_offset = file_meta.TransferSyntaxUID, file.tell()
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        file = BytesIO(zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(HEAD_BYTES), HEAD_BYTES))
    return FileHead(file_meta, _read_attributes(file, syntax, _STUDY_INSTANCE_UID), data_set_offset)


def _read_attributes(file: IO[bytes], syntax: str, last_tag: int) -> Dataset:
    encoding = syntax == uid.ImplicitVRLittleEndian, syntax != uid.ExplicitVRBigEndian
    return read_dataset(file, *encoding, stop_when=lambda tag, *_: tag > last_tag)  # type: ignore[arg-type]
