"""Slices with label outlines, in radiological orientation."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

from pipelines.imaging.volume import Array, Volume
from pipelines.vocabulary import LABEL_COLOURS, Label

PIXELS_PER_MM = 2
# The anatomical directions at the left and right edges of axial, coronal and sagittal slices.
_SIDES = ("RL", "RL", "AP")


@dataclass(frozen=True, eq=False)
class Slicer:
    """Draws slices of `image`, which is stored as axial slices, with the outlines of `labels` on the same grid."""

    image: Volume
    labels: Volume
    window: tuple[float, float]

    def draw_panel(self, axis: int, index: int, title: str, pixels_per_mm: int = PIXELS_PER_MM) -> Image.Image:
        """Return slice `index` along `axis` at `pixels_per_mm`, with outlines, `title` and orientation letters."""

        def resize_plane(plane: Array, resampling: Image.Resampling) -> Array:
            pixels = plane[:: 1 if axis == 0 else -1].astype(np.float32)
            size = np.round(np.delete(self.image.grid.spacing_mm, axis) * pixels.shape * pixels_per_mm).astype(int)
            return np.array(Image.fromarray(pixels).resize((int(size[1]), int(size[0])), resampling))

        low, high = self.window
        image, labels = (np.moveaxis(volume.array, axis, 0)[index] for volume in (self.image, self.labels))
        grey = (resize_plane(image, Image.Resampling.BICUBIC) - low) / max(high - low, 1e-30)
        pixels = np.repeat((255 * grey.clip(0, 1)).astype(np.uint8)[..., None], 3, axis=2)
        for label in reversed(Label):  # NE has no outline where it borders another label, which draws its own
            if label in labels:
                inside = resize_plane(labels == label, Image.Resampling.BILINEAR) >= 0.5
                region = resize_plane(labels > 0, Image.Resampling.BILINEAR) >= 0.5 if label is Label.NE else inside
                pixels[inside & ~ndimage.binary_erosion(region, iterations=pixels_per_mm // 2)] = LABEL_COLOURS[label]
        panel = Image.fromarray(pixels)
        draw, font = ImageDraw.Draw(panel), ImageFont.load_default(8 * pixels_per_mm)
        annotations = [((4, 2), "la", title), ((4, panel.height / 2), "lm", _SIDES[axis][0])]
        for position, anchor, text in [*annotations, ((panel.width - 4, panel.height / 2), "rm", _SIDES[axis][1])]:
            draw.text(position, text, "white", font, anchor, stroke_width=2, stroke_fill="black")
        return panel


def compute_window(image: Array, brain: Array) -> tuple[float, float]:
    """Return the display range of `image`. Its upper bound comes from `brain`, or fat would darken the brain."""
    sample, inside = image[::3, ::3, ::3], brain[::3, ::3, ::3] > 0
    high = float(np.quantile(sample[inside] if inside.any() else sample, 0.998))
    return float(np.quantile(sample, 0.01)), 1.15 * high


def find_key_slices(labels: Array) -> list[int]:
    """Return, per axis, the index of the slice of `labels` with the most tumour (CE weighted most), or the centre."""
    weights = (labels == Label.CE) * np.uint8(9) + (labels > 0)
    profiles = [weights.sum(axis=tuple({0, 1, 2} - {axis})) for axis in range(3)]
    return [int(profile.argmax()) if profile.any() else len(profile) // 2 for profile in profiles]


def create_thumbnail(pixels: Array) -> Image.Image:
    """Return the 2D array `pixels` as a windowed greyscale image of 240 x 240 pixels."""
    low, high = np.quantile(pixels, [0.01, 0.995])
    image = Image.fromarray((255 * ((pixels - low) / max(high - low, 1e-30)).clip(0, 1)).astype(np.uint8))
    return ImageOps.pad(image, (240, 240))
