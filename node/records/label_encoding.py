"""The encoding of a remeasurement's label map in the database."""

import io

import numpy as np

from pipelines.imaging.volume import Grid, Volume


def encode_labels(labels: Volume) -> bytes:
    """Return `labels` and its affine as a compressed NumPy archive."""
    np.savez_compressed(buffer := io.BytesIO(), array=labels.array, affine=labels.grid.affine)
    return buffer.getvalue()


def decode_labels(content: bytes) -> Volume:
    """Return the label map that `encode_labels` stored in `content`."""
    with np.load(io.BytesIO(content)) as archive:
        array = archive["array"]
        return Volume(array, Grid(array.shape, archive["affine"]))
