"""Keeps the sessions of one process from editing the same file at once."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import trio


class PathLocks:
    """A lock for each path, which exists only while somebody holds or awaits it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Path, trio.StrictFIFOLock] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, paths: Iterable[Path]) -> AsyncIterator[None]:
        """Take resolved paths, first come first served. One order for all rules out deadlock."""
        async with AsyncExitStack() as held:
            for path in sorted(set(paths)):
                await held.enter_async_context(self._locks.setdefault(path, trio.StrictFIFOLock()))
            yield
