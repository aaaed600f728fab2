"""Decides where a command's TCP calls lead while its network is closed.

A connection to loopback goes to the session's own server if one listens on that port. Any other
goes to the proxy instead, which knows whether the user has granted their own service on that port.
The client notices nothing, so this works for every protocol.

With a network namespace, every server that a command can see is the session's own. Without one, a
server is the session's own if it has a mark, which is a file in the session's state folder. There,
a server whose port is taken gets another, and a link in that folder leads the session to it.
"""

import errno
import os
import select
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from triode.actors.supervisor import linux
from triode.actors.supervisor.messages import PLAIN_CONNECTED, PROXY_ALIAS, Confinement, Network
from triode.actors.supervisor.processes import read_proc
from triode.actors.supervisor.syscall import Syscall, failure

_LISTENING = b"0A"
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_POLL_MS = 100


def mark_as_own(state: bytes, server: socket.socket) -> None:
    """Lets the session's commands connect to this TCP socket."""
    os.close(os.open(_mark(state, os.fstat(server.fileno()).st_ino), os.O_CREAT, 0o600))


def listening_ports() -> set[int]:
    """In this process's network."""
    return {port for port, _ in _servers()}


class Ports:
    """The TCP calls of one listener's commands. An address is a `sockaddr`, in bytes."""

    def __init__(self, confinement: Confinement, report: Callable[[bytes], object]) -> None:
        self._state = confinement.state
        self._shares_network = "net" not in confinement.namespaces
        self._report = report
        self._network = Network()
        self._listening: set[int] = set()
        self._asked_for: dict[int, int] = {}  # By the port that a server got instead.

    def begin_command(self, network: Network) -> None:
        self._network, self._listening, self._asked_for = network, {network.proxy_port}, {}

    def bind(self, own: socket.socket, address: bytes) -> None:
        port = _port(address)
        if not (port and self._shares_network):
            linux.call("bind", own.fileno(), address, len(address))
            return
        moved = self._moved(port)
        if self._is_own(moved) or port in self._network.reserved or self._is_taken(port):
            # The same other port as before, so that a restart keeps the user's page working.
            address = _with_port(address, 0 if self._is_taken(moved) else moved)
        linux.call("bind", own.fileno(), address, len(address))
        if (given := own.getsockname()[1]) != port:
            self._asked_for[given] = port
            if given != moved:
                with suppress(FileNotFoundError):
                    os.unlink(self._link(port))
                os.symlink(b"%d" % given, self._link(port))

    def listen(self, own: socket.socket, backlog: int) -> None:
        if self._shares_network:
            # SO_REUSEPORT would let it take a share of the connections of a host's server.
            if self._is_taken(own.getsockname()[1]):
                raise failure(errno.EADDRINUSE)
            # Whatever address it has, no other machine can then reach it.
            if own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)[:3] != b"lo\0":
                own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            mark_as_own(self._state, own)
        own.listen(backlog)
        host, port = own.getsockname()[:2]
        self._listening.add(port)
        self._report(b"listen %s %d %d\n" % (host.encode(), port, self._asked_for.get(port, port)))

    def is_settled(self, address: bytes) -> bool:
        """A quick test, for a network namespace, of whether a connection needs no `route`."""
        return _loopback_in(address) is None or _port(address) in self._listening

    def route(self, address: bytes) -> tuple[bytes, bytes]:
        """The address to connect to. Or else the request to send to the proxy, for `divert`."""
        if _family(address) == socket.AF_UNSPEC:  # This only ends a connection.
            return address, b""
        if not (host := _loopback_in(address)):
            if self._shares_network:
                raise failure(errno.ENETUNREACH)
            return address, b""
        port, introduction = _port(address), b"triode %s\r\n" % self._network.token
        if (host, port) == PROXY_ALIAS:
            return b"", introduction
        for candidate in (self._moved(port), port):
            if self._is_own(candidate):
                return _with_port(address, candidate), b""
        if not (port and self._network.token):
            raise failure(errno.ECONNREFUSED)
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return b"", introduction + b"PLAIN %s HTTP/1.1\r\n\r\n" % target.encode()

    def divert(self, call: Syscall, own: socket.socket, request: bytes) -> None:
        """Connects `own` to the proxy, and sends `request`. It may wait for the user's answer."""
        proxy = "127.0.0.1", self._network.proxy_port
        if own.family == socket.AF_INET6:
            proxy = "::ffff:127.0.0.1", self._network.proxy_port
            with suppress(OSError):
                own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        with suppress(BlockingIOError):
            own.connect(proxy)
        try:
            _wait(call, own, select.POLLOUT)
            own.connect_ex(proxy)  # The kernel counts a socket as connected once it has said so.
            own.sendall(request, socket.MSG_NOSIGNAL)
            if request.endswith(b"\r\n\r\n"):
                _wait(call, own, select.POLLIN)
                if own.recv(1) != PLAIN_CONNECTED:
                    raise failure(errno.ECONNREFUSED)
        except OSError:
            linux.call("connect", own.fileno(), bytes(16), 16)  # The command may try it again.
            own.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            raise

    def _is_own(self, port: int) -> bool:
        servers = _servers_on(port) if port else []
        return bool(servers) and all(map(self._is_marked, servers))

    def _is_taken(self, port: int) -> bool:
        return bool(port) and not all(map(self._is_marked, _servers_on(port)))

    def _is_marked(self, inode: int) -> bool:
        return not self._shares_network or os.path.exists(_mark(self._state, inode))

    def _moved(self, port: int) -> int:
        """The port that a server last got instead of this one, or 0."""
        with suppress(FileNotFoundError):
            return int(os.readlink(self._link(port)))
        return 0

    def _link(self, port: int) -> bytes:
        return b"%s/port-%d" % (self._state, port)


def _servers() -> Iterator[tuple[int, int]]:
    """The port and the inode of each listening socket."""
    for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
        for row in read_proc(table).splitlines()[1:]:
            _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
            if state != _LISTENING:  # The kernel lists those first.
                break
            yield int(local[-4:], 16), int(inode)


def _servers_on(port: int) -> list[int]:
    return [inode for number, inode in _servers() if number == port]


def _wait(call: Syscall, own: socket.socket, event: int) -> None:
    poll = select.poll()
    poll.register(own, event)
    while not poll.poll(_POLL_MS):
        call.raise_if_interrupted()


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], sys.byteorder)


def _port(address: bytes) -> int:
    return int.from_bytes(address[2:4])


def _with_port(address: bytes, port: int) -> bytes:
    return address[:2] + port.to_bytes(2) + address[4:]


def _loopback_in(address: bytes) -> str | None:
    """The loopback address that this leads to, as text. None if it leads elsewhere."""
    if _family(address) == socket.AF_INET:
        host = address[4:8]
    elif _family(address) == socket.AF_INET6:
        if (host := address[8:24]) in (bytes(16), bytes(15) + b"\1"):
            return "::1"
        host = host[12:] if host.startswith(_IPV4_IN_IPV6) else b""
    else:
        return None
    if host == bytes(4):
        return "127.0.0.1"
    return socket.inet_ntoa(host) if len(host) == 4 and host[0] == 127 else None


def _mark(state: bytes, inode: int) -> bytes:
    return b"%s/socket-%d" % (state, inode)
