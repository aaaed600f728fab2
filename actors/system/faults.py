"""Confines an unexpected exception to the work that raised it, and warns the user.

Left alone, it would cancel its whole nursery: a session, or the server with all its threads.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

import trio

from triode.pipeline.errors import explained

_log = logging.getLogger(__name__)
# A session sets this to its way of warning the user, and all of its tasks inherit it.
warn_of_faults: ContextVar[Callable[[str], Awaitable[None]]] = ContextVar("warn_of_faults")


@asynccontextmanager
async def contained(work: str) -> AsyncIterator[None]:
    """An exception ends only this block. `work` begins the warning, as in "Undo failed"."""
    try:
        yield
    except* Exception as errors:
        message = f"{work} failed: {explained(errors)}"
        _log.warning("%s", message)
        if warn := warn_of_faults.get(None):
            # A shared service outlives the session that started it.
            with suppress(trio.ClosedResourceError, trio.BrokenResourceError):
                await warn(message)


def start_contained(
    nursery: trio.Nursery, work: str, task: Callable[[], Awaitable[object]]
) -> None:
    """Starts a task whose failure does not cancel the nursery."""

    async def run() -> None:
        async with contained(work):
            await task()

    nursery.start_soon(run, name=work)
