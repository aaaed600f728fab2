"""Accepting connections, and passing their bytes on, for the proxy and for forwarded ports."""

import logging
import socket
from collections.abc import Awaitable, Callable

import trio

# A command must not be able to use up triode's descriptors.
_MAX_CONNECTIONS = 256

_log = logging.getLogger(__name__)


async def serve_connections(
    listener: socket.socket, handle: Callable[[trio.SocketStream], Awaitable[None]]
) -> None:
    """`listener` is listening already. Each connection is closed once `handle` has ended."""
    slots = trio.Semaphore(_MAX_CONNECTIONS)

    async def serve(client: socket.socket) -> None:
        try:
            with trio.socket.from_stdlib_socket(client) as connection:
                await handle(trio.SocketStream(connection))
        except Exception:  # Whatever a connection meets, the session goes on.
            _log.info("A relayed connection failed", exc_info=True)
        finally:
            slots.release()

    async with trio.open_nursery() as nursery:
        while True:
            await slots.acquire()
            nursery.start_soon(serve, await _accept(listener))


async def join(one: trio.SocketStream, other: trio.SocketStream) -> None:
    """Until both have ended, or one has failed."""

    async def pump(source: trio.SocketStream, sink: trio.SocketStream) -> None:
        try:
            async for data in source:
                await sink.send_all(data)
            await sink.send_eof()
        except trio.BrokenResourceError:
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump, one, other)
        nursery.start_soon(pump, other, one)


async def _accept(listener: socket.socket) -> socket.socket:
    while True:
        await trio.lowlevel.checkpoint_if_cancelled()  # It may have been closed meanwhile.
        listener.setblocking(False)
        await trio.lowlevel.wait_readable(listener)
        try:
            return listener.accept()[0]
        except OSError:
            await trio.sleep(0.05)
