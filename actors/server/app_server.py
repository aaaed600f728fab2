"""The root of the nursery tree, which actors/session.py draws."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import trio

from triode.actors.server.connection import Connection
from triode.actors.server.threads import ThreadManager
from triode.actors.system.faults import start_contained
from triode.actors.system.tuning import allow_descriptors
from triode.actors.turn.resources import open_services
from triode.pipeline.errors import InternalError, ungrouped
from triode.pipeline.protocol.base import Notification


class AppServer:
    threads: ThreadManager
    handlers: trio.Nursery

    def __init__(self) -> None:
        self.connections: set[Connection] = set()
        self.stopping = trio.Event()

    @contextmanager
    def connected(self, connection: Connection) -> Iterator[None]:
        """Threads outlive a connection, and their turns go on."""
        self.connections.add(connection)
        try:
            yield
        finally:
            self.connections.remove(connection)
            connection.hang_up("the connection is closed")
            for loaded in connection.let_go():
                if not self.stopping.is_set():
                    end = partial(connection.end_own_work, loaded)
                    start_contained(self.handlers, "Ending a client's work", end)

    def broadcast(self, notification: Notification) -> None:
        for connection in list(self.connections):
            connection.deliver(notification)

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Shielded: the only way to stop is `close`, which winds down in order."""
        with trio.CancelScope(shield=True):
            async with open_services() as services, trio.open_nursery() as sessions:
                self.threads = ThreadManager(services, sessions, self.broadcast)
                try:
                    async with trio.open_nursery() as self.handlers:
                        task_status.started()
                        await trio.sleep_forever()
                finally:
                    self.threads.stop_all()

    async def wind_down(self) -> None:
        """Lets the clients see their turns end, and then hangs up on them."""
        self.stopping.set()
        self.threads.stop_all()
        for loaded in list(self.threads.loaded.values()):
            await loaded.closed.wait()
        for connection in self.connections:
            connection.hang_up("the server has stopped")

    def close(self) -> None:
        self.stopping.set()
        self.handlers.cancel_scope.cancel()


@asynccontextmanager
async def open_app_server() -> AsyncIterator[AppServer]:
    """However the block ends, every turn is interrupted and recorded and every command dead.

    A fault in doing so is raised, since no client is left to be told.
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
