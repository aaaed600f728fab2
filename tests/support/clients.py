"""An app server in this process, with any number of clients on sockets."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from socket import SHUT_RDWR

import trio
from msgspec.structs import replace

from tests.support.embedded import Driver
from triode.actors.server.app_server import open_app_server
from triode.actors.server.peer import Peer
from triode.actors.server.remote import open_remote_client
from triode.actors.system.streams import Lines
from triode.pipeline.protocol import handshake, requests


class Clients:
    def __init__(self, harness, server, nursery, stack):
        self.harness, self.server, self._nursery, self._stack = harness, server, nursery, stack

    def connect(self):
        ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
        self._stack.push_async_exit(ours)

        async def serve():
            async with theirs:
                await Peer(self.server, self.harness.caller(), sole=False).serve(
                    Lines(theirs, theirs)
                )

        self._nursery.start_soon(serve)
        return ours

    async def join(self, thread=None, caller=None, stays=False, **settings):
        stream = self.connect()
        client = await self._stack.enter_async_context(open_remote_client(Lines(stream, stream)))
        caller = handshake.caller_info(caller or self.harness.caller(), stays)
        await client.call(handshake.Initialize(handshake.ClientInfo("test", "1"), caller=caller))
        opening = requests.ThreadResume(thread_id=thread) if thread else requests.ThreadStart()
        opened = await client.call(replace(opening, **settings))
        driver = Driver(client, opened.thread.id)
        driver.opened, driver.disconnect = opened, partial(stream.socket.shutdown, SHUT_RDWR)
        return driver


@asynccontextmanager
async def open_clients(harness):
    async with open_app_server() as server, trio.open_nursery() as nursery:
        async with AsyncExitStack() as stack:
            yield Clients(harness, server, nursery, stack)
        nursery.cancel_scope.cancel()
