"""The app server as a front end sees it. This is all that a front end imports from `actors`."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from typing import Protocol

import trio

from triode.actors.system.channels import Event, PendingRequests, Question
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import ungrouped
from triode.pipeline.protocol.address import daemon_socket
from triode.pipeline.protocol.base import Request, Result
from triode.pipeline.protocol.handshake import ClientInfo, Initialize, caller_info
from triode.version import __version__

__all__ = ["Client", "Event", "PendingRequests", "Question", "open_client"]


class Client(Protocol):
    """A front end's connection to an app server, in this process or in another."""

    async def call(self, request: Request[Result]) -> Result:
        """Raises `TriodeError` if the server refuses."""

    async def receive(self) -> list[Event]:
        """All that has arrived, with deltas merged; at least one event.

        Raises `TriodeError` once the server is gone. Keep receiving during a `call`: a client
        that falls behind holds up its threads.
        """


@asynccontextmanager
async def open_client(
    caller: Caller, name: str, in_background: bool = False, detaches: bool = False
) -> AsyncIterator[Client]:
    """Reaches the server that `caller.server` chooses, or runs one in this process.

    Leaving the block interrupts, records and cleans up whatever still runs, unless the client
    `detaches` and the server is another process. `in_background` loads an embedded server's code
    in a thread, so that the caller's other tasks go on.
    """
    initialize = Initialize(ClientInfo(name, __version__))
    with ungrouped():
        async with AsyncExitStack() as stack:
            joined = await _join(stack, caller, initialize.client_info, detaches)
            yield joined or await _embed(stack, caller, initialize, in_background)


async def _join(
    stack: AsyncExitStack, caller: Caller, info: ClientInfo, detaches: bool
) -> Client | None:
    if not (caller.is_remote or (caller.server and daemon_socket(caller.home).exists())):
        return None
    from triode.actors.server.remote import join_daemon, join_remote

    initialize = Initialize(info, caller=caller_info(caller, stays_to_the_end=not detaches))
    if caller.is_remote:
        return await join_remote(stack, caller, initialize)
    return await join_daemon(stack, caller.home, initialize)


async def _embed(
    stack: AsyncExitStack, caller: Caller, initialize: Initialize, in_background: bool
) -> Client:
    if in_background:
        await trio.to_thread.run_sync(import_module, "triode.actors.server.methods.opening")
    from triode.actors.server.app_server import open_app_server
    from triode.actors.server.connection import Connection
    from triode.actors.server.methods import handler_for

    server = await stack.enter_async_context(open_app_server())
    client = Connection(server, handler_for, caller, sole=True)
    stack.enter_context(client.registered())
    await client.call(initialize)
    return client
