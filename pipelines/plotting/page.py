"""The summary page: the assessment, slices, curves and lesions of one exam in one figure."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.plotting.curves import BACKGROUND, HEX_COLOURS, LINE_COLOUR, MUTED, TEXT, draw_curves
from pipelines.provenance import INTENDED_USE
from pipelines.quality.policy import UNVERIFIED_TITLE
from pipelines.response.assessment import REFERENCE_NAMES, Assessment
from pipelines.response.visits import Event
from pipelines.vocabulary import TONE_COLOURS, Label

PAGE_WIDTH, DOTS_PER_INCH = 1920, 100
_MARGIN, _RIGHT_COLUMN, _BODY_TOP, _BODY_HEIGHT = 40, 1130, 250, 800
_NOTE_LINE_HEIGHT = 23
_MAX_LESIONS = 6


@dataclass(frozen=True)
class VisitColumn:
    """One visit's slices, aligned with the current one."""

    title: str
    panels: Sequence[Image.Image]


@dataclass(frozen=True)
class SummaryPage:
    """The content of a summary page."""

    patient: str
    edition: str
    assessments: Sequence[Assessment]
    """The assessments up to and including the exam that the page reports."""
    events: Sequence[Event]
    columns: Sequence[VisitColumn]
    notes: Sequence[str]
    source: str


class _Banner(NamedTuple):
    title: str
    headline: str
    tone: str
    reason: str


class _Canvas:
    """A figure that is addressed in pixels from its top left corner."""

    def __init__(self, height: int) -> None:
        self.height = height
        self.figure = Figure((PAGE_WIDTH / DOTS_PER_INCH, height / DOTS_PER_INCH), DOTS_PER_INCH, facecolor=BACKGROUND)

    def to_figure_box(self, left: float, top: float, width: float, height: float) -> tuple[float, float, float, float]:
        return left / PAGE_WIDTH, 1 - (top + height) / self.height, width / PAGE_WIDTH, height / self.height

    def draw_text(self, left: float, top: float, text: str, size: float = 12, colour: str = TEXT, **style: Any) -> None:
        x, y = self.to_figure_box(left, top + size * 1.3, 0, 0)[:2]
        self.figure.text(x, y, text, size=size, color=colour, parse_math=False, **style)

    def fill_box(self, left: float, top: float, width: float, height: float, colour: str = LINE_COLOUR) -> None:
        x, y, *size = self.to_figure_box(left, top, width, height)
        self.figure.add_artist(Rectangle((x, y), *size, color=colour, linewidth=0, zorder=-1))


def draw_page(page: SummaryPage) -> Figure:
    """Return `page` as a figure. Its height grows with the notes, so that no warning is truncated."""
    current = page.assessments[-1]
    notes = [line for note in page.notes for line in textwrap.wrap(f"\N{BULLET} {note}", 195, subsequent_indent="   ")]
    notes_top = _BODY_TOP + _BODY_HEIGHT + 16
    canvas = _Canvas(2 * ((notes_top + len(notes) * _NOTE_LINE_HEIGHT + 64) // 2))
    canvas.draw_text(_MARGIN, 22, f"Glioma follow-up, {current.visit.date}", 22, weight="bold")
    if current.needs_review:
        canvas.draw_text(620, 22, UNVERIFIED_TITLE, 22, TONE_COLOURS["doubtful"], weight="bold")
    canvas.draw_text(PAGE_WIDTH - _MARGIN, 16, page.patient[:70], 15, ha="right")
    canvas.draw_text(PAGE_WIDTH - _MARGIN, 44, page.edition, 11, MUTED, ha="right")
    method = f"RANO 2.0{f', {current.disease} disease' if current.disease else ''}"
    rano = _Banner(f"Imaging-only suggestion: {method}", current.headline, current.tone, current.rano.reason)
    _draw_banner(canvas, _MARGIN, _RIGHT_COLUMN - 30, rano, 22)
    rule = current.volumetric
    volumetric = _Banner("Volumetric progression rule", rule.label, rule.tone, rule.reason)
    _draw_banner(canvas, _RIGHT_COLUMN, PAGE_WIDTH - _MARGIN, volumetric, 15)
    _draw_slices(canvas, page.columns)
    lesions_top = _BODY_TOP + _BODY_HEIGHT - 34 - 26 * min(len(_get_listed_lesions(current)) or 1, _MAX_LESIONS + 1)
    changes_top = lesions_top - 170
    curves = canvas.to_figure_box(
        _RIGHT_COLUMN + 62, _BODY_TOP, PAGE_WIDTH - _MARGIN - _RIGHT_COLUMN - 62, changes_top - _BODY_TOP - 50
    )
    draw_curves(canvas.figure, curves, page.assessments, page.events)
    _draw_changes(canvas, changes_top, current)
    _draw_lesions(canvas, lesions_top, current)
    for index, line in enumerate(notes):
        canvas.draw_text(_MARGIN, notes_top + index * _NOTE_LINE_HEIGHT, line, 12, TONE_COLOURS["doubtful"])
    canvas.fill_box(_MARGIN, canvas.height - 48, PAGE_WIDTH - 2 * _MARGIN, 1)
    canvas.draw_text(_MARGIN, canvas.height - 36, INTENDED_USE, 12, weight="bold")
    canvas.draw_text(PAGE_WIDTH - _MARGIN, canvas.height - 35, page.source, 11, MUTED, ha="right")
    return canvas.figure


def draw_notice(patient: str, edition: str, lines: Sequence[str]) -> Figure:
    """Return a notice that replaces the summary page `edition` of `patient`. The first of `lines` is the heading."""
    body = [part for line in (*lines[1:], INTENDED_USE) for part in textwrap.wrap(line, 130)]
    canvas = _Canvas(320 + 36 * len(body))
    canvas.draw_text(_MARGIN, 30, f"{patient[:70]}   {edition}", 15, MUTED)
    canvas.draw_text(_MARGIN, 130, lines[0], 34, TONE_COLOURS["doubtful"], weight="bold")
    for index, line in enumerate(body):
        canvas.draw_text(_MARGIN, 230 + 36 * index, line, 17)
    return canvas.figure


def _draw_banner(canvas: _Canvas, left: int, right: int, banner: _Banner, size: int) -> None:
    colour, label = TONE_COLOURS[banner.tone], banner.headline[0].upper() + banner.headline[1:]
    canvas.fill_box(left, 80, right - left, 154, "#161c24")
    canvas.fill_box(left, 80, 6, 154, colour)
    canvas.draw_text(left + 24, 88, banner.title, 11, MUTED)
    canvas.draw_text(left + 24, 126 - size * 0.7, label, size, colour, weight="bold")
    is_long = len(banner.reason) > (right - left) // 3.4
    lines = textwrap.wrap(banner.reason, int((right - left - 40) / (7.3 if is_long else 8.9)), max_lines=4)
    for index, line in enumerate(lines):
        canvas.draw_text(left + 24, 153 + index * (18 if is_long else 23), line, 10 if is_long else 12)


def _draw_slices(canvas: _Canvas, columns: Sequence[VisitColumn]) -> None:
    total_width, row_count = _RIGHT_COLUMN - 30 - _MARGIN, max(len(column.panels) for column in columns)
    cells = [(column.title, column.panels) for column in columns]
    if len(columns) == 1:  # a single visit's panels are drawn side by side
        cells, row_count = [(columns[0].title, [panel]) for panel in columns[0].panels], 1
    width, height = total_width / len(cells), (_BODY_HEIGHT - 34) / row_count
    canvas.fill_box(_MARGIN, _BODY_TOP + 32, total_width, _BODY_HEIGHT - 32, "black")
    for column_index, (title, panels) in enumerate(cells):
        left = _MARGIN + column_index * width
        canvas.draw_text(left + width / 2, _BODY_TOP + 2, title, 13, ha="center", weight="bold")
        for row_index, panel in enumerate(panels):
            box = canvas.to_figure_box(left + 3, _BODY_TOP + 34 + row_index * height, width - 6, height - 2)
            axes = canvas.figure.add_axes(box)
            axes.imshow(np.asarray(panel))
            axes.set_axis_off()


def _draw_changes(canvas: _Canvas, top: int, current: Assessment) -> None:
    edges = [_RIGHT_COLUMN + offset for offset in (190, 380, 565, 750)]
    canvas.draw_text(edges[0], top, "Now", 11, MUTED, ha="right")
    for edge, reference in zip(edges[1:], REFERENCE_NAMES, strict=True):
        canvas.draw_text(edge, top, f"Since {current.get_reference_name(reference)}", 11, MUTED, ha="right")
    canvas.fill_box(_RIGHT_COLUMN, top + 24, 750, 1)
    for row, label in enumerate((Label.CE, Label.NE)):
        y, volume_ml = top + 34 + 60 * row, current.visit.volumes_ml.get(label)
        canvas.draw_text(_RIGHT_COLUMN, y, label.name, 17, HEX_COLOURS[label], weight="bold")
        volume_text = "n/a" if volume_ml is None else f"{volume_ml:.2f} mL"
        canvas.draw_text(edges[0], y, volume_text, 17, ha="right", weight="bold")
        if interval := current.visit.intervals_ml.get(label):
            canvas.draw_text(edges[0], y + 26, f"{interval[0]:.1f} to {interval[1]:.1f} mL", 9, MUTED, ha="right")
        for edge, reference in zip(edges[1:], REFERENCE_NAMES, strict=True):
            change = current.changes.get((label, reference))
            canvas.draw_text(edge, y, change.percent_text or "from 0" if change else "\N{EN DASH}", 15, ha="right")
            if change:
                detail = f"{change.delta_ml:+.2f} mL, {change.reference.date}"
                canvas.draw_text(edge, y + 26, detail, 9, MUTED, ha="right")
            if change and change.is_remeasured:
                canvas.draw_text(edge, y + 40, "as remeasured", 9, TONE_COLOURS["doubtful"], ha="right")


def _get_listed_lesions(current: Assessment) -> list[Lesion]:
    """Return the CE lesions and the new NE lesions, the new ones first."""
    new_ne_lesions = (lesion for lesion in current.visit.ne_lesions or () if lesion.status is LesionStatus.NEW)
    lesions = (*(current.visit.lesions or ()), *new_ne_lesions)
    return sorted(
        lesions,
        key=lambda lesion: (lesion.status is not LesionStatus.NEW, lesion.label is Label.NE, -(lesion.volume_ml or 0)),
    )


def _draw_lesions(canvas: _Canvas, top: int, current: Assessment) -> None:
    def draw_row(y: int, cells: Sequence[str], size: int, colour: str) -> None:
        for cell, offset, align in zip(cells, (0, 100, 270, 390, 540, 570), "llrrrl", strict=True):
            canvas.draw_text(_RIGHT_COLUMN + offset, y, cell, size, colour, ha="left" if align == "l" else "right")

    draw_row(top, ("Lesion", "Side", "mL", "Before", "Diameters, mm", "Change"), 11, MUTED)
    canvas.fill_box(_RIGHT_COLUMN, top + 24, 750, 1)
    lesions = _get_listed_lesions(current)
    for row, lesion in enumerate(lesions[:_MAX_LESIONS]):
        sizes = ("" if ml is None else f"{ml:.2f}" for ml in (lesion.volume_ml, lesion.previous_ml))
        colour = TONE_COLOURS["doubtful"] if lesion.status is LesionStatus.NEW else TEXT
        cells = (lesion.name, lesion.side, *sizes, lesion.diameters_text, lesion.status_text[:22])
        draw_row(top + 32 + 26 * row, cells, 12, colour)
    if not 0 < len(lesions) <= _MAX_LESIONS:
        text = f"and {len(lesions) - _MAX_LESIONS} more in the web app" if lesions else "No CE lesion of 0.1 mL or more"
        canvas.draw_text(_RIGHT_COLUMN, top + 32 + 26 * min(len(lesions), _MAX_LESIONS), text, 11, MUTED)
