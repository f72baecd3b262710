"""Release of unused heap memory."""

import ctypes
import sys


def return_freed_memory() -> None:
    """Return freed heap memory to the operating system.

    glibc retains hundreds of MB that the image stages have freed, which would add to the next peak.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
