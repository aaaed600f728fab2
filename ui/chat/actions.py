"""Runs what the user asks for, and shows a failure without ending the front end."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio

from triode.pipeline.errors import explained
from triode.ui.chat.frontend import View
from triode.ui.chat.notes import failure

Action = Callable[[], Awaitable[object]]


class Actions:
    """The queue of messages and commands, and the tasks that run beside it.

    Cancelling its nursery ends the running actions and drops the queued ones.
    """

    nursery: trio.Nursery  # Its owner sets it before the first input.

    def __init__(self, view: View) -> None:
        self._view = view
        self._has_ended = False
        # It needs no bound, because only a person at the keyboard fills it.
        self._send, self._receive = trio.open_memory_channel[Action](math.inf)

    def enqueue(self, action: Action) -> None:
        """Runs it once the first thread is open and every earlier queued action has finished."""
        self._send.send_nowait(action)

    async def catch_up(self) -> None:
        """Waits for the actions that are queued now."""

        async def mark() -> None:
            reached.set()

        reached = trio.Event()
        self.enqueue(mark)
        await reached.wait()

    def start(self, action: Action) -> None:
        """Runs it now, in a task of its own. Shielded work may ask too late, and is ignored."""
        if not self._has_ended:
            self.nursery.start_soon(self.run, action)

    async def run(self, action: Action) -> None:
        with self.showing_failure():
            await action()
        self._view.redraw()

    async def run_queue(self, after_each: Callable[[], None]) -> None:
        try:
            async for action in self._receive:
                await self.run(action)
                after_each()
        finally:
            self._has_ended = True

    @contextmanager
    def showing_failure(self) -> Iterator[None]:
        """Shows any exception as an error, so that it ends only this action, key or event."""
        try:
            yield
        except Exception as error:
            self._view.show(failure(str(explained(error))))
