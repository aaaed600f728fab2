"""Runs an app server as a process of its own, from its first client to its orderly end."""

from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from triode.actors.server.app_server import AppServer, open_app_server
from triode.actors.server.peer import Peer
from triode.actors.system.streams import Lines, StandardInput, StandardOutput
from triode.pipeline.config.settings import Caller
from triode.pipeline.signals import ENDING_SIGNALS

# Accepts clients until it is cancelled, and serves each in the nursery.
Acceptor = Callable[[AppServer, trio.Nursery], Awaitable[None]]

_FLUSH_SECONDS = 5  # For clients to read how their turns ended.


async def serve(accept: Acceptor) -> None:
    """Runs until a signal or a client stops it."""
    with trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
        async with open_app_server() as server, trio.open_nursery() as clients:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(accept, server, clients)
                accepting.start_soon(_stop_on_signal, server, signals)
                await server.stopping.wait()
                accepting.cancel_scope.cancel()
            clients.cancel_scope.relative_deadline = _FLUSH_SECONDS
            await server.drain()


async def serve_standard_streams(caller: Caller) -> None:
    async def sole_client(server: AppServer) -> None:
        peer = Peer(server, caller, sole=True)
        await peer.serve(Lines(StandardInput(), StandardOutput(1)))
        if peer.dropped_for:
            raise peer.dropped_for
        server.stopping.set()

    async def accept(server: AppServer, clients: trio.Nursery) -> None:
        clients.start_soon(sole_client, server)

    await serve(accept)


async def _stop_on_signal(server: AppServer, signals: AsyncIterator[int]) -> None:
    await anext(signals)
    server.stopping.set()
