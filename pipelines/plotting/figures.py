"""Rendering of figures to file formats."""

import io
import threading
from collections.abc import Callable

import matplotlib
from matplotlib.figure import Figure

_MATPLOTLIB_LOCK = threading.Lock()  # matplotlib shares its fonts and settings between figures


def render_figure(draw: Callable[[], Figure], file_format: str) -> bytes:
    """Call `draw` and return its figure encoded in `file_format`. Thread-safe."""
    with _MATPLOTLIB_LOCK, matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType, so text is searchable
        draw().savefig(file := io.BytesIO(), format=file_format)
    return file.getvalue()
