"""The app server, which is the root of the nursery tree that actors/session.py draws."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Protocol

import trio

from triode.actors.server.threads import Subscriber, ThreadManager
from triode.actors.session import open_services
from triode.actors.system.tuning import allow_descriptors
from triode.pipeline.errors import InternalError, ungrouped
from triode.pipeline.protocol.base import Notification

if TYPE_CHECKING:
    from triode.actors.voice.dictation import Dictation
    from triode.pipeline.protocol.best_of import BestOf


class ConnectedClient(Subscriber, Protocol):
    """What the server needs of a client's connection."""

    is_closed: bool

    def disconnect(self, reason: str) -> None: ...


class RunningBestOf(Protocol):
    """A best of N belongs to the server, so that any client can follow it or stop it."""

    state: "BestOf"

    async def interrupt(self) -> None: ...


class AppServer:
    """What all connections share: the loaded threads, and a nursery for request handlers.

    `open_app_server` owns it. It stops in order: first the handlers, then the sessions, and last
    the services that they use.
    """

    threads: ThreadManager
    handlers: trio.Nursery

    def __init__(self) -> None:
        self.connections: set[ConnectedClient] = set()
        self.best_of: dict[str, RunningBestOf] = {}
        self.dictation: dict[str, Dictation] = {}  # By speech model.
        self.stopping = trio.Event()

    def broadcast(self, notification: Notification) -> None:
        for connection in list(self.connections):
            connection.deliver(notification)

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Runs until `close`. It is shielded, since a cancellation would skip the orderly stop."""
        with trio.CancelScope(shield=True):
            async with open_services() as services, trio.open_nursery() as sessions:
                self.threads = ThreadManager(services, sessions, self.broadcast)
                try:
                    async with trio.open_nursery() as self.handlers:
                        task_status.started()
                        await trio.sleep_forever()
                finally:
                    self.threads.stop_all()

    async def drain(self) -> None:
        """Stops every thread, lets the clients see their turns end, and then disconnects them."""
        self.stopping.set()
        self.threads.stop_all()
        for loaded in list(self.threads.loaded.values()):
            await loaded.closed.wait()
        for connection in self.connections:
            connection.disconnect("the server has stopped")

    def close(self) -> None:
        self.stopping.set()
        self.handlers.cancel_scope.cancel()


@asynccontextmanager
async def open_app_server() -> AsyncIterator[AppServer]:
    """However the block ends, each turn is interrupted and recorded, and each command killed.

    An internal error in doing so is raised, since no client is left to report it to.
    """
    allow_descriptors()
    server = AppServer()
    with ungrouped():
        async with trio.open_nursery() as nursery:
            await nursery.start(server.serve)
            try:
                yield server
            finally:
                server.close()
    if fault := server.threads.last_fault:
        raise InternalError(fault)
