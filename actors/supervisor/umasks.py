"""Gives the listener a calling thread's umask, so that a new file gets the expected mode."""

import time
from functools import lru_cache

from triode.actors.supervisor import linux
from triode.actors.supervisor.processes import status_field
from triode.actors.supervisor.syscall import Syscall

# Far less than the kernel takes to use a thread's id again.
_CACHE_SECONDS = 0.25


class Umasks:
    """Caches each thread's umask, since reading one costs as much as the rest of a call."""

    def __init__(self) -> None:
        self._by_thread: dict[int, int] = {}
        self._expiry = 0.0
        # What threads have asked for. Threads share a umask, so until the kernel has made these
        # calls, what is read for another thread may be about to change.
        self._asked: dict[int, int] = {}

    def adopt(self, call: Syscall) -> int:
        if (now := time.monotonic()) > self._expiry:
            self._by_thread, self._expiry = {}, now + _CACHE_SECONDS
        if (mask := self._by_thread.get(call.thread)) is None:
            self._asked.pop(call.thread, None)
            self._asked = {
                thread: asked
                for thread, asked in self._asked.items()
                if _umask_of(thread) not in (asked, None)
            }
            mask = _umask_of(call.thread) or 0
            if not self._asked:
                self._by_thread[call.thread] = mask
        set_umask(mask)
        return mask

    def change(self, call: Syscall, mask: int, *_: int) -> None:
        """The handler of `umask`."""
        self._by_thread.clear()
        self._asked[call.thread] = mask & 0o777
        call.let_through()

    def forget(self) -> None:
        self._by_thread, self._asked = {}, {}


@lru_cache(maxsize=1)  # Setting it to the value that it has is skipped.
def set_umask(mask: int) -> int:
    """Sets the supervisor's own umask, which its threads share, and returns the one before."""
    # The listener serves this call for the other thread, and `os.umask` would keep it from running.
    return linux.call("umask", mask)


def _umask_of(thread: int) -> int | None:
    field = status_field(thread, b"Umask")
    return int(field, 8) if field else None
