"""Makes a command's calls on sockets, so that it reaches its own servers and not the host's.

Only what the kernel cannot judge comes here: unix sockets before Linux 7.1, and TCP in a sandbox
that has no network of its own.

A unix socket is the command's own if the command bound it, or if it lies in the session's temp
folder. A TCP port is the session's own if every socket that listens on it has a mark, which is a
file in the session's state folder. So one command can reach the server of another, and the proxy.
"""

import errno
import fcntl
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from triode.actors.supervisor import linux
from triode.actors.supervisor.descriptors import KeptSockets, copy_socket
from triode.actors.supervisor.linux import AT_FDCWD
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.paths import Place, Resolver
from triode.actors.supervisor.processes import read_proc
from triode.actors.supervisor.syscall import Syscall, as_int, failure

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_UNIX = socket.AF_UNIX.to_bytes(2, sys.byteorder)
_MAX_ADDRESS_BYTES = 128
_LISTENING = b"0A"
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"


def mark_as_own(state: bytes, server: socket.socket) -> None:
    """Lets the session's commands connect to this TCP socket."""
    os.close(os.open(_mark(state, os.fstat(server.fileno()).st_ino), os.O_CREAT, 0o600))


class Sockets:
    """The handlers of one listener's calls on sockets."""

    def __init__(
        self,
        confinement: Confinement,
        resolver: Resolver,
        creating: Callable[[Syscall, Place], AbstractContextManager[None]],
    ) -> None:
        self._resolver = resolver
        self._creating = creating
        self._temp = confinement.temp + b"/"
        self._state = confinement.state
        self._own_network = "net" in confinement.namespaces
        self._checks_tcp = not (self._own_network or confinement.open_network)
        # An abstract name, or the identity of a socket file.
        self._bound: set[bytes | tuple[int, int]] = set()
        self._kept = KeptSockets()
        self._socket_of = self._kept.copy if "socket" in confinement.calls.values() else copy_socket

    def handlers(self) -> dict[str, Callable[..., int | None]]:
        return {
            "socket": self._kept.make,
            "bind": self._bind,
            "listen": self._listen,
            "connect": self._connect,
        }

    def end_command(self) -> None:
        self._bound.clear()
        self._kept.drop_closed()

    def _bind(self, call: Syscall, fd: int, pointer: int, size: int, *_: int) -> int:
        address = _read_address(call, pointer, size)
        if not (own := self._socket_of(call, fd)):
            raise failure(errno.EINVAL)
        with own:
            self._kept.drop_closed()  # One of them may still hold the address.
            if not (own.family == socket.AF_UNIX and (path := _path_in(address))):
                linux.call("bind", own.fileno(), address, len(address))
                if own.family == socket.AF_UNIX:
                    self._bound.add(os.fsencode(own.getsockname()))
                return 0
            place = self._resolver.place(call.thread, AT_FDCWD, path, follow=False)
            if place.status():
                raise failure(errno.EADDRINUSE)
            # The address must stay as the command gave it, since programs read it back.
            os.chdir(self._resolver.open_file(call.thread, AT_FDCWD))
            with self._creating(call, place):
                linux.call("bind", own.fileno(), address, len(address))
        if status := place.status():
            self._bound.add((status.st_dev, status.st_ino))
        return 0

    def _listen(self, call: Syscall, fd: int, backlog: int, *_: int) -> int:
        if not (own := self._socket_of(call, fd)):
            return 0
        with own:
            if self._checks_tcp and own.family in _INTERNET:
                # SO_REUSEPORT would let it take a share of the connections of a host's server.
                if not all(self._are_own(own.getsockname()[1])):
                    raise failure(errno.EADDRINUSE)
                # Whatever address it has, no other machine can then reach it.
                if own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)[:3] != b"lo\0":
                    own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                mark_as_own(self._state, own)
            own.listen(as_int(backlog))
            self._kept.drop(own)
        return 0

    def _connect(self, call: Syscall, fd: int, pointer: int, size: int, *_: int) -> int | None:
        address = _read_address(call, pointer, size)
        if not (own := self._socket_of(call, fd)):
            raise failure(errno.EISCONN)
        with ExitStack() as held:
            held.enter_context(own)
            if own.family == socket.AF_UNIX and address.startswith(_UNIX):
                if (socket_file := self._unix_server(call, address)) is not None:
                    held.callback(os.close, socket_file)
                    address = _UNIX + b"/proc/self/fd/%d" % socket_file
            elif self._checks_tcp and own.family in _INTERNET:
                self._require_own_port(address)
            blocks = not fcntl.fcntl(own, fcntl.F_GETFL) & os.O_NONBLOCK
            connect = partial(self._make_connection, own, address, held.pop_all())
        if not blocks:
            return connect()
        call.answer_later(connect)
        return None

    def _make_connection(self, own: socket.socket, address: bytes, held: ExitStack) -> int:
        with held:
            try:
                linux.call("connect", own.fileno(), address, len(address))
            except OSError as error:
                if error.errno == errno.EINPROGRESS:
                    self._kept.drop(own)
                raise
            self._kept.drop(own)
        return 0

    def _unix_server(self, call: Syscall, address: bytes) -> int | None:
        """Raises unless it is the command's own. Returns the open socket file, if it has one."""
        if not (path := _path_in(address)):
            if not (self._own_network or address[2:] in self._bound):
                raise failure(errno.EPERM)
            return None
        place = self._resolver.place(call.thread, AT_FDCWD, path, follow=True)
        place = self._resolver.pinned(place)
        status = os.fstat(place.folder)
        # A second name or a new place could have been given to a socket of the host's.
        in_temp = place.path.startswith(self._temp) and status.st_nlink == 1
        if not (in_temp or (status.st_dev, status.st_ino) in self._bound):
            raise failure(errno.EACCES)
        return os.dup(place.folder)

    def _require_own_port(self, address: bytes) -> None:
        family = int.from_bytes(address[:2], sys.byteorder)
        if family == socket.AF_UNSPEC:  # This only ends a connection.
            return
        host = address[4:8] if family == socket.AF_INET else address[8:24]
        if len(host) == 16:
            host = host.removeprefix(_IPV4_IN_IPV6)
        is_loopback = host[0:1] == b"\x7f" if len(host) == 4 else host == bytes(15) + b"\1"
        if not is_loopback and any(host):
            raise failure(errno.ENETUNREACH)
        servers = list(self._are_own(int.from_bytes(address[2:4])))
        if not (servers and all(servers)):
            raise failure(errno.ECONNREFUSED)

    def _are_own(self, port: int) -> Iterator[bool]:
        """For each socket of this machine that listens on the port."""
        for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
            for row in read_proc(table).splitlines()[1:]:
                _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
                if state != _LISTENING:  # The kernel lists those first.
                    break
                if local.endswith(b":%04X" % port):
                    yield os.path.exists(_mark(self._state, int(inode)))


def _read_address(call: Syscall, pointer: int, size: int) -> bytes:
    if not 0 <= (size := as_int(size)) <= _MAX_ADDRESS_BYTES:
        raise failure(errno.EINVAL)
    return call.read(pointer, size)


def _path_in(address: bytes) -> bytes:
    """The path in a unix socket's address. It is empty for an abstract name."""
    return address[2:].partition(b"\0")[0]


def _mark(state: bytes, inode: int) -> bytes:
    return b"%s/socket-%d" % (state, inode)
