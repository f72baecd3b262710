"""Decoding of pixel data into arrays and volumes."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import pixel_array

from pipelines.dicom import jpeg
from pipelines.dicom.series import Stack, group_by
from pipelines.errors import UnusableInputError
from pipelines.imaging.volume import Array, Volume
from pipelines.limits import MAX_VOXELS

# The plugins are explicit, so that pixel values do not depend on which other codecs are installed.
_PLUGINS = {
    **dict.fromkeys(jpeg.SYNTAXES, jpeg.PLUGIN),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "pyjpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "pylibjpeg"),
}


def can_decode(transfer_syntax: uid.UID) -> bool:
    """Return whether a decoder for `transfer_syntax` is installed."""
    try:
        return get_decoder(transfer_syntax).is_available
    except NotImplementedError:
        return False


def read_pixels(path: Path) -> Array:
    """Return the stored values of the file at `path`, with the axes (frame, row, column)."""
    try:
        dataset = pydicom.dcmread(path)
        syntax = dataset.file_meta.TransferSyntaxUID
        if not can_decode(syntax):
            raise UnusableInputError(f"{path.name} is encoded as {syntax.name}, which cannot be decoded.")
        if dataset.Rows * dataset.Columns * int(dataset.get("NumberOfFrames") or 1) > MAX_VOXELS:
            raise UnusableInputError(f"{path.name} has more voxels than the limit of {MAX_VOXELS:,}.")
        return pixel_array(dataset, decoding_plugin=_PLUGINS.get(syntax, "")).reshape(-1, dataset.Rows, dataset.Columns)
    except UnusableInputError:
        raise
    except Exception as error:  # each codec raises its own exception types
        raise UnusableInputError(f"The pixels of {path.name} are damaged or cut short.") from error


def read_volume(stack: Stack) -> Volume:
    """Return the pixels of `stack` as a float32 volume, with each frame's rescale slope and intercept applied."""
    grid = stack.get_regular_grid()
    array = np.empty(grid.shape, np.float32)
    try:
        for file_frames in group_by(enumerate(stack.frames), lambda item: item[1].path):
            stored = read_pixels(file_frames[0][1].path)
            for slice_index, frame in file_frames:
                if frame.index >= len(stored):
                    raise UnusableInputError(f"{frame.path.name} has fewer frames than its header describes.")
                array[slice_index] = stored[frame.index] * np.float32(frame.slope) + np.float32(frame.intercept)
    except UnusableInputError as error:
        raise UnusableInputError(
            f"Series {stack.series.title} cannot be read. {error} Send or copy the series again, uncompressed."
        ) from error
    return Volume(array, grid)
