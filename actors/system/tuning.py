"""When Python looks for garbage in triode's own processes."""

import gc
import resource
from contextlib import suppress


# MERGED actors/garbage: When Python looks for garbage in triode's own processes.
def collect_seldom() -> None:
    """Start-up makes many objects and no garbage.

    Each collection takes in the older generations, where a session that ends leaves its cycles.
    """
    gc.set_threshold(100_000, 0, 0)


# MERGED actors/descriptors: Room for many threads in one process: each that has run a command holds about six files open.
_WANTED = 2**16


def allow_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
