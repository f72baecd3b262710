"""Reading and writing of NIfTI files."""

import errno
import math
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk

from pipelines.errors import UnusableInputError
from pipelines.imaging.itk import to_itk
from pipelines.imaging.volume import RAS_TO_LPS, Grid, Volume
from pipelines.limits import MAX_VOXELS

NIFTI_SUFFIXES = (".nii", ".nii.gz")
_HEADER_BYTES = 352


def read_nifti(path: Path) -> Volume:
    """Return the 3D image at `path`, with NaN and infinity replaced by 0.

    Raises UnusableInputError if it is unreadable, not 3D, too large, sheared or without orientation. nibabel reads it,
    because ITK pads a truncated file with zeros.
    """
    try:
        image: Any = nibabel.load(path)
        if len(image.shape) < 3 or math.prod(image.shape[3:]) != 1 or image.get_data_dtype().kind not in "iuf":
            raise UnusableInputError(f"{path} has shape {image.shape}, but one grey 3D image is needed per file.")
        if math.prod(image.shape) > MAX_VOXELS:
            raise UnusableInputError(f"{path} has shape {image.shape}, and the limit is {MAX_VOXELS:,} voxels.")
        has_orientation = image.header["sform_code"] or image.header["qform_code"]
        array = np.asarray(image.dataobj).reshape(image.shape[:3]).T
    except UnusableInputError:
        raise
    except Exception as error:  # nibabel, gzip and zlib each raise their own exception types
        raise UnusableInputError(f"{path} cannot be read as NIfTI, or is cut short. Export it again.") from error
    grid = Grid(array.shape, RAS_TO_LPS @ image.affine[:, [2, 1, 0, 3]])
    if not (has_orientation and np.allclose(grid.directions.T @ grid.directions, np.eye(3), atol=2e-3)):
        raise UnusableInputError(f"{path} has no orientation, or a sheared one. Convert it again from DICOM.")
    return Volume(np.nan_to_num(array.astype(array.dtype.newbyteorder("=")), copy=False, posinf=0, neginf=0), grid)


def write_nifti(volume: Volume, path: Path, note: str = "") -> None:
    """Write `volume` to `path` atomically. `note` is stored in the header's description, truncated to 79 bytes."""
    image = to_itk(volume)
    image.SetMetaData("ITK_FileNotes", note.encode("ascii", "replace")[:79].decode())
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as directory:
        sitk.WriteImage(image, temporary_path := Path(directory, path.name), imageIO="NiftiImageIO")
        # ITK does not raise on a short write.
        if _get_uncompressed_size(temporary_path) % 2**32 != (_HEADER_BYTES + volume.array.nbytes) % 2**32:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        temporary_path.replace(path)


def _get_uncompressed_size(path: Path) -> int:
    """Return the uncompressed size of `path` in bytes. For a gzip file it is read from the trailer, modulo 2**32."""
    size = path.stat().st_size
    if path.suffix.lower() != ".gz":
        return size
    with path.open("rb") as file:
        file.seek(max(size - 4, 0))
        return int.from_bytes(file.read(), "little")
