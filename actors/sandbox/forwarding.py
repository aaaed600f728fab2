"""Makes the servers of a session's jobs reachable from the user's machine, on loopback alone.

With a network namespace, triode listens on the same port outside and passes each connection on.
Without one, the server is on the machine's loopback already, and only its address has to be told.
"""

import errno
import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import trio
from msgspec import Struct, field

from triode.actors.sandbox.relay import join, serve_connections
from triode.actors.system.faults import start_contained

MAX_PORTS = 16  # For each job. A test suite may start thousands of servers.
# Time for a server to open its other sockets, and for one that only tried a port to close it.
_SETTLE_SECONDS = 0.1
_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


class OwnNetwork(Protocol):
    """The network namespace of a session's commands."""

    async def listening_ports(self) -> Collection[int]: ...

    async def new_socket(self, family: socket.AddressFamily) -> socket.socket: ...


class Published(Struct, frozen=True):
    """A job's server, as the user reaches it."""

    port: int  # The one that the job asked for.
    outside_port: int
    is_reserved: bool

    @property
    def url(self) -> str:
        return f"http://localhost:{self.outside_port}"

    @property
    def remark(self) -> str | None:
        """Why the port is another, if it is."""
        if self.port == self.outside_port:
            return None
        why = "is kept for a server that triode connects to" if self.is_reserved else "is taken"
        return f"Port {self.port} {why} on this machine."


class _Forward(Struct):
    address: str  # The server's, inside.
    listeners: list[socket.socket]
    users: int = 0  # The jobs that have listened on the port.
    serving: trio.CancelScope = field(default_factory=trio.CancelScope)


class Forwarder:
    """One session's forwarded ports. Its tasks run in the sandbox's nursery."""

    def __init__(
        self, inside: OwnNetwork | None, listening: Callable[[], set[int]], nursery: trio.Nursery
    ) -> None:
        """`listening` gives the ports in use on the machine, if the session shares its network."""
        self.reserved: Collection[int] = ()
        self._inside = inside
        self._listening = listening
        self._nursery = nursery
        self._forwards: dict[int, _Forward] = {}  # By the port inside.
        self._outside_ports: dict[int, int] = {}  # Kept, so that a restart gets the same one.

    def is_forwarded(self, outside_port: int) -> bool:
        return any(self._outside_ports[port] == outside_port for port in self._forwards)

    async def still_listening(self, ports: Collection[int]) -> set[int]:
        if self._inside:
            return {*ports} & {*await self._inside.listening_ports()}
        return {*ports} & self._listening()

    def open(self, port: int, address: str) -> int:
        """Returns the port outside. Call `close` for each call of this."""
        if not self._inside:
            return port
        if port not in self._forwards:
            listeners = self._listen(port)
            self._outside_ports[port] = listeners[0].getsockname()[1]
            self._forwards[port] = _Forward(address, listeners)
            serve = partial(self._serve, self._inside, port, self._forwards[port])
            start_contained(self._nursery, "Forwarding a port", serve)
        self._forwards[port].users += 1
        return self._outside_ports[port]

    def move(self, port: int, address: str) -> None:
        """A server that has started again may have another address."""
        if port in self._forwards:
            self._forwards[port].address = address

    def close(self, port: int) -> None:
        """The port outside is free as soon as this returns."""
        if forward := self._forwards.get(port):
            forward.users -= 1
            if not forward.users:
                self._forwards.pop(port).serving.cancel()
                for listener in forward.listeners:
                    listener.close()

    def _listen(self, port: int) -> list[socket.socket]:
        # With 0 the system picks one, which may yet be taken for IPv6.
        for candidate in (port, self._outside_ports.get(port, 0), 0, 0):
            if candidate not in self.reserved and (listeners := _listen_on_loopback(candidate)):
                return listeners
        raise OSError(errno.EADDRINUSE, "this machine's loopback has no free port")

    async def _serve(self, inside: OwnNetwork, port: int, forward: _Forward) -> None:
        async def relay(client: trio.SocketStream) -> None:
            family = socket.AF_INET6 if ":" in forward.address else socket.AF_INET
            with trio.socket.from_stdlib_socket(await inside.new_socket(family)) as server:
                try:
                    await server.connect((forward.address, port))
                except ConnectionError:  # It is starting again.
                    return
                await join(client, trio.SocketStream(server))

        with forward.serving:
            async with trio.open_nursery() as nursery:
                for listener in forward.listeners if forward.users else ():
                    nursery.start_soon(serve_connections, listener, relay)


class Servers:
    """The TCP servers of one command. Nothing is forwarded until `publish_new`."""

    def __init__(self, forwarder: Forwarder) -> None:
        self.published: dict[int, Published] = {}
        self._forwarder = forwarder
        self._new: dict[int, tuple[str, int]] = {}
        self._changed = trio.Event()
        self._closed = False

    def add(self, address: str, port: int, asked_port: int) -> None:
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self._forwarder.move(port, address := address.removeprefix("::ffff:"))
        if port not in self.published:
            self._new[port] = address, asked_port
            self._changed.set()

    async def wait_for_new(self) -> bool:
        """False once there can be no more."""
        if len(self.published) < MAX_PORTS:
            await self._changed.wait()
            await trio.sleep(_SETTLE_SECONDS * (not self._closed))
        return not self._closed and len(self.published) < MAX_PORTS

    async def publish_new(self) -> list[Published]:
        if self._closed or not self._new:
            return []
        new, self._new, self._changed = self._new, {}, trio.Event()
        listening = await self._forwarder.still_listening(new)
        if self._closed:
            return []
        ports = [port for port in new if port in listening and port not in self.published]
        del ports[MAX_PORTS - len(self.published) :]
        for port in ports:
            address, asked_port = new[port]
            outside_port = self._forwarder.open(port, address)
            is_reserved = asked_port in self._forwarder.reserved
            self.published[port] = Published(asked_port, outside_port, is_reserved)
        return [self.published[port] for port in ports]

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        while self.published:
            self._forwarder.close(self.published.popitem()[0])


def _listen_on_loopback(port: int) -> list[socket.socket]:
    """On both addresses, since a browser takes either for `localhost`. Empty if one is taken."""
    listeners: list[socket.socket] = []
    with ExitStack() as on_failure:
        for family, address in _LOOPBACKS.items():
            try:
                listener = socket.create_server((address, port), family=family)
            except OSError as error:
                if listeners and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    break  # This machine has no IPv6.
                return []
            listeners.append(on_failure.enter_context(listener))
            port = listener.getsockname()[1]
        on_failure.pop_all()
    return listeners
