"""An overview image of a result: T1Gd and FLAIR in three planes through the tumour, with outlines."""

import textwrap

from PIL import Image, ImageDraw, ImageFont

from pipelines.plotting.slices import Slicer, compute_window, find_key_slices
from pipelines.provenance import INTENDED_USE
from pipelines.quality.policy import UNVERIFIED_TITLE
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import LABEL_COLOURS, TONE_COLOURS, Role

_LINE_PIXELS = 20


def draw_overview(segmentation: Segmentation, title: str) -> Image.Image:
    """Return the overview of `segmentation`, with `title` and the volumes above it and the warnings below."""
    centre = find_key_slices(segmentation.aligned_labels.array)
    rows = [
        [slicer.draw_panel(axis, centre[axis], role.clinical_name) for axis in range(3)]
        for role, slicer in create_slicers(segmentation).items()
    ]
    width, row_height = sum(panel.width for panel in rows[0]), max(panel.height for panel in rows[0])
    models = ", ".join(f"{kind}: {model.name}" for kind, model in segmentation.models.items())
    notes = [f"Models - {models}. {INTENDED_USE}", *segmentation.warnings]
    lines = [line for note in notes for line in textwrap.wrap(note, width // 8)]
    top = 2 * _LINE_PIXELS
    notes_top = top + len(rows) * row_height
    image = Image.new("RGB", (width, notes_top + (len(lines) + 1) * _LINE_PIXELS))
    for index, row in enumerate(rows):
        left = 0
        for panel in row:
            image.paste(panel, (left, top + index * row_height + (row_height - panel.height) // 2))
            left += panel.width

    draw, heading_font = ImageDraw.Draw(image), ImageFont.load_default(22)
    headings: list[tuple[str, str | tuple[int, ...]]] = [(title, "white")]
    headings += [(f"{label.name} {ml:.1f} mL", LABEL_COLOURS[label]) for label, ml in segmentation.volumes_ml.items()]
    headings += [(UNVERIFIED_TITLE, TONE_COLOURS["doubtful"])] if segmentation.needs_review else []
    heading_left = 10.0
    for text, colour in headings:
        draw.text((heading_left, 8), text, colour, heading_font)
        heading_left += draw.textlength(text, heading_font) + 30
    for index, line in enumerate(lines):
        draw.text((10, notes_top + 8 + index * _LINE_PIXELS), line, "silver", ImageFont.load_default(15))
    return image


def create_slicers(segmentation: Segmentation) -> dict[Role, Slicer]:
    """Return slicers for the T1Gd and FLAIR of `segmentation`, or for the sequences that replaced them."""
    roles = [role for role in (Role.T1C, Role.FLAIR, Role.T2, Role.T1) if role in segmentation.aligned_images][:2]
    labels, brain = segmentation.aligned_labels, segmentation.brain.array
    images = {role: segmentation.aligned_images[role] for role in roles}
    return {role: Slicer(image, labels, compute_window(image.array, brain)) for role, image in images.items()}
