"""The app's connection to the daemon, which it makes again whenever it is lost."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import trio

from triode.actors.server.client import Client, Event
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.base import Request, Result

_RETRY_SECONDS = 0.5
_JOIN_SECONDS = 10


class Daemon(Protocol):
    async def start(self) -> object:
        """Does nothing if it is running."""

    def join(self) -> AbstractAsyncContextManager[Client]:
        """Raises `TriodeError` if it is not."""


class DaemonLink:
    """A `Client` that outlasts its connections.

    It waits for a daemon that has gone, and starts one only when the user asks for something.
    Otherwise `triode daemon stop` could never succeed.
    """

    def __init__(self, daemon: Daemon) -> None:
        self.problem: str | None = None  # Why there is no connection, once one has failed.
        self._daemon = daemon
        self._client: Client | None = None
        self._joined = trio.Event()
        self._pause = trio.CancelScope()

    async def call(self, request: Request[Result]) -> Result:
        return await (await self._connection()).call(request)

    async def receive(self) -> list[Event]:
        return await (await self._connection()).receive()

    async def revive(self) -> None:
        """Returns once there is a connection, for which it may start the daemon."""
        if self._client is None:
            await self._daemon.start()
            self._pause.cancel()
            with trio.move_on_after(_JOIN_SECONDS):
                await self._joined.wait()
            await self._connection()

    async def run(self, use: Callable[[], Awaitable[None]], on_loss: Callable[[], None]) -> None:
        """Calls `use` for each connection. It should receive until that fails."""
        while True:
            try:
                async with self._daemon.join() as self._client:
                    self.problem = None
                    self._joined.set()
                    await use()
            except* TriodeError as errors:
                was_joined, self._client = self._client is not None, None
                problem = "The daemon has stopped." if was_joined else str(errors.exceptions[0])
                if was_joined:
                    self._joined = trio.Event()
                if problem != self.problem:
                    self.problem = problem
                    on_loss()
            with trio.move_on_after(_RETRY_SECONDS) as self._pause:
                await trio.sleep_forever()

    async def _connection(self) -> Client:
        if self._client is None and self.problem is None:  # The first attempt is under way.
            with trio.move_on_after(_JOIN_SECONDS):
                await self._joined.wait()
        if self._client is None:
            raise TriodeError(self.problem or "The daemon does not answer.")
        return self._client
