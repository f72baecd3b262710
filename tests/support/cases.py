"""Small labelled cases that a tiny network can learn."""

import numpy as np

from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.vocabulary import SEQUENCES, Label

# Per BraTS 2021 value, the signal in T1, T1Gd, T2 and FLAIR.
SIGNAL_BY_LABEL = np.array(
    [[500, 500, 400, 400], [250, 260, 900, 500], [400, 400, 700, 800], [0] * 4, [400, 950, 600, 700]]
)


def create_volume(array, spacing_mm=1):
    """Return `array` on an axial grid with `spacing_mm`."""
    return Volume(array, Grid.from_steps(array.shape, AXIAL_LPS * spacing_mm, np.zeros(3)))


def write_case(directory, seed, size=32, names=None):
    """Write a spherical tumour with BraTS 2021 labels to `directory`. `names` overrides the file stems."""
    rng, indices = np.random.default_rng(seed), np.moveaxis(np.indices((size,) * 3), 0, -1)
    distance = np.linalg.norm(indices - rng.uniform(13, 19, 3) - (size - 32) / 4, axis=-1)
    brats = np.select([distance < 3, distance < 7, distance < 11], [1, 4, 2]).astype(np.uint8)
    brain_mask = (np.linalg.norm(indices - size / 2, axis=-1) < 0.55 * size) | (brats > 0)
    arrays = {
        role: (SIGNAL_BY_LABEL[brats, index] + rng.normal(0, 25, brats.shape)) * brain_mask
        for index, role in enumerate(SEQUENCES)
    }
    for name, array in (arrays | {"seg": brats}).items():
        write_nifti(create_volume(array.astype(np.int16)), directory / f"{(names or {}).get(name, name)}.nii.gz")
    return directory


def write_cases(directory, case_count, size=32):
    """Write `case_count` cases and their table to `directory`. The last case is the validation split."""
    for seed in range(case_count):
        write_case(directory / f"c{seed}", seed, size)
    rows = "".join(f"c{seed}\t{'Training' if seed < case_count - 1 else 'validation'}\n" for seed in range(case_count))
    (directory / "cases.tsv").write_text(f"case\tsplit\n{rows}")
    return directory


def create_labels(spec, label=Label.CE):
    """Return a map with the boxes in `spec`, which have `label`, or CAVITY with the prefix RC:.

    c5 is a cube of 10 voxels from x = 5, 3x3x3 is a box from x = 45, and 30x10x10@5 is a box from x = 5.
    """
    array = np.zeros((40, 40, 64), np.uint8)
    for part in spec.split():
        value, part = (Label.CAVITY, part[3:]) if part.startswith("RC:") else (label, part)
        size, _, start = (f"10x10x10@{part[1:]}" if part[0] == "c" else part).partition("@")
        (x, y, z), start = map(int, size.split("x")), int(start or 45)
        array[10 : 10 + z, 10 : 10 + y, start : start + x] = value
    return create_volume(array)
