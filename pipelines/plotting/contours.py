"""Axial slices with outlines, for viewers that cannot display a segmentation."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipelines.plotting.overview import create_slicers
from pipelines.provenance import INTENDED_USE
from pipelines.quality.policy import UNVERIFIED_TITLE
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import LABEL_COLOURS, TONE_COLOURS

_STEP_MM, _FOOTER_PIXELS = 3, 22


def draw_contour_images(segmentation: Segmentation, *, is_unverified: bool) -> Iterator[Image.Image]:
    """Yield the labelled slices of `segmentation` and a margin, inferior first, or the central slices if it is empty.

    `is_unverified` adds a warning to each image.
    """
    slicers, font = create_slicers(segmentation), ImageFont.load_default(14)
    step = max(round(_STEP_MM / segmentation.brain.grid.spacing_mm[0]), 1)
    labels = segmentation.aligned_labels.array
    labelled = np.flatnonzero(labels.any(axis=(1, 2))).tolist() or [len(labels) // 2]
    for index in range(max(labelled[0] - 2 * step, 0), min(labelled[-1] + 2 * step + 1, len(labels)), step):
        row = [np.asarray(slicer.draw_panel(0, index, role.clinical_name)) for role, slicer in slicers.items()]
        panels = np.hstack(row)
        image = Image.fromarray(np.pad(panels, ((0, _FOOTER_PIXELS), (0, 0), (0, 0))))
        draw, left = ImageDraw.Draw(image), 4.0
        for label, volume_ml in segmentation.volumes_ml.items():
            draw.text((left, len(panels) + 3), text := f"{label.name} {volume_ml:.2f} mL", LABEL_COLOURS[label], font)
            left += draw.textlength(text, font) + 16
        draw.text((image.width - 4, len(panels) + 3), INTENDED_USE, "silver", font, "ra")
        if is_unverified:
            draw.text((image.width - 4, 4), UNVERIFIED_TITLE, TONE_COLOURS["doubtful"], font, "ra")
        yield image
