"""Adjusts the garbage collector and the limit on open files in triode's own processes."""

import gc
import sys
from contextlib import suppress

_WANTED_DESCRIPTORS = 2**16


def collect_seldom() -> None:
    """Raises the threshold, since start-up makes many objects and no garbage.

    Each collection also covers the older generations, where an ended session leaves its cycles.
    """
    gc.set_threshold(100_000, 0, 0)


def allow_descriptors() -> None:
    """Raises the limit, since a thread whose turn runs commands keeps about 15 files open."""
    if sys.platform == "win32":  # Its limit is fixed, at 8,192.
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (
        _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    )
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
