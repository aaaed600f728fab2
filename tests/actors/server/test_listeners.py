"""The sockets of clients that a listener has accepted."""

import trio

from tests.support.waiting import eventually
from triode.actors.server.app_server import open_app_server
from triode.actors.server.listeners import Listening, accept_clients


async def test_the_socket_of_a_client_that_left_is_closed_without_the_garbage_collector(harness):
    accepted = []

    async def accept():
        accepted.append(await trio.SocketListener.accept(listener))
        return accepted[-1]

    path = str(harness.folder / "s")
    own = trio.socket.socket(trio.socket.AF_UNIX)
    await own.bind(path)
    own.listen()
    listener = trio.SocketListener(own)
    listener.accept = accept
    listening = Listening(path, [listener])
    async with open_app_server() as server, trio.open_nursery() as nursery:
        nursery.start_soon(accept_clients, server, harness.caller(), listening, nursery)
        async with await trio.open_unix_socket(path) as client:
            await client.send_all(b'{"id":1,"method":"unknown"}\n')
            assert await client.receive_some()
        await eventually(lambda: accepted[0].socket.fileno() < 0)
        nursery.cancel_scope.cancel()
