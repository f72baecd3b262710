"""Curves of the CE and NE volumes over time, with events, baselines and nadirs."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipelines.response.assessment import Assessment
from pipelines.response.visits import Event, EventKind
from pipelines.vocabulary import LABEL_COLOURS, Label

BACKGROUND, TEXT, MUTED, LINE_COLOUR = "#0d1117", "#e6edf3", "#9aa7b4", "#2a333d"
HEX_COLOURS = {label: "#{:02x}{:02x}{:02x}".format(*colour) for label, colour in LABEL_COLOURS.items()}
_EVENT_KINDS = (EventKind.SURGERY, EventKind.RADIOTHERAPY_END, EventKind.DRUG, EventKind.DRUG_END, EventKind.STEROIDS)
_MAX_ANNOTATED_POINTS, _EVENT_ROW_COUNT = 9, 3


def create_curve_figure(
    assessments: Sequence[Assessment], events: Sequence[Event], size: tuple[float, float]
) -> Figure:
    """Return a figure of `size` inches with the volume curves of `assessments` and the markers of `events`."""
    figure = Figure(size, facecolor=BACKGROUND)
    draw_curves(figure, (0.75 / size[0], 0.4 / size[1], 1 - 0.95 / size[0], 1 - 0.55 / size[1]), assessments, events)
    return figure


def draw_curves(
    figure: Figure, box: tuple[float, float, float, float], assessments: Sequence[Assessment], events: Sequence[Event]
) -> None:
    """Draw `assessments` and `events` in `box`: left, bottom, width and height as fractions of `figure`."""
    left, bottom, width, height = box
    visit_dates = [assessment.visit.date for assessment in assessments if assessment.visit.volumes_ml]
    plotted_events = [event for event in events if event.kind in _EVENT_KINDS and visit_dates]
    plotted_events = [event for event in plotted_events if event.date <= visit_dates[-1] + timedelta(120)]
    span: Any = dates.date2num([*visit_dates, *(event.date for event in plotted_events)] or [np.datetime64("today")])
    height -= 0.16 * _EVENT_ROW_COUNT / figure.get_figheight() if plotted_events else 0
    margin = max(np.ptp(span) * 0.06, 10)
    for label, offset in ((Label.CE, 0.52), (Label.NE, 0)):
        axes = figure.add_axes((left, bottom + offset * height, width, 0.48 * height), facecolor=BACKGROUND)
        _draw_label_curve(axes, label, assessments)
        axes.set_xlim(span.min() - margin, span.max() + margin)
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=np.ptp(span) < 366))
        axes.xaxis.get_offset_text().set(color=MUTED, visible=label is Label.NE)
        axes.tick_params(colors=MUTED, length=0, labelsize=10, labelbottom=label is Label.NE)
        axes.spines[:].set_visible(False)
        axes.grid(axis="y", color=LINE_COLOUR)
        axes.set_ylabel(f"{label.name}, mL", color=HEX_COLOURS[label], size=11, weight="bold")
        _draw_events(axes, plotted_events, with_names=label is Label.CE)


def _draw_label_curve(axes: Axes, label: Label, assessments: Sequence[Assessment]) -> None:
    points = [point for point in assessments if label in point.visit.volumes_ml]
    x: Any = dates.date2num([point.visit.date for point in points])
    values = [point.visit.volumes_ml[label] for point in points]
    for index in range(1, len(points)):
        change = points[index].changes.get((label, "previous"))
        if change and not change.is_remeasured:  # no line joins two models, or two sets of sequences
            axes.plot(x[index - 1 : index + 1], values[index - 1 : index + 1], color=HEX_COLOURS[label], linewidth=2)
    nadir = points[-1].changes.get((label, "nadir")) if points else None
    nadir_exam_id = nadir.reference.exam_id if nadir and not points[-1].baseline_is_assumed else None
    for index, point in enumerate(points):
        is_baseline, is_nadir = point.is_baseline, point.visit.exam_id == nadir_exam_id
        fill = HEX_COLOURS[label] if point.visit.is_accepted else BACKGROUND
        marker = "s" if is_baseline else "v" if is_nadir else "o"
        axes.plot(x[index], values[index], marker, ms=8, mew=2, mec=HEX_COLOURS[label], mfc=fill, clip_on=False)
        caption = " and ".join(name for name, applies in (("baseline", is_baseline), ("nadir", is_nadir)) if applies)
        if caption or len(points) <= _MAX_ANNOTATED_POINTS or point is points[-1]:
            text = f"{caption}\n{values[index]:.2f}".strip()
            position = (x[index], values[index])
            axes.annotate(text, position, (0, 9), textcoords="offset points", ha="center", color=TEXT, size=9.5)
    axes.set_ylim(0, 1.45 * max([*values, 1]))


def _draw_events(axes: Axes, events: Sequence[Event], *, with_names: bool) -> None:
    """Mark `events` on `axes`. If `with_names`, each caption is put above the curves, in the lowest free row."""
    days_per_character = np.ptp(axes.get_xlim()) / axes.bbox.width * axes.figure.dpi * 0.075
    row_ends = [-np.inf] * _EVENT_ROW_COUNT
    for event in events:
        axes.axvline(x := dates.date2num(event.date), color=MUTED, linestyle=":", linewidth=1)
        row = next((row for row, end in enumerate(row_ends) if end < x), None)
        name = f"\N{BLACK DOWN-POINTING SMALL TRIANGLE} {event.caption[:22]}"
        if with_names and row is not None:
            row_ends[row] = x + days_per_character * len(name)
            style: dict[str, Any] = {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points"}
            axes.annotate(name, (x, 1), (-2.5, 3 + 11 * row), color=MUTED, size=8.5, parse_math=False, **style)
