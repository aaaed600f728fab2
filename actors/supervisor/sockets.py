"""Makes a command's calls on sockets, so that it reaches its own servers and not the host's.

With a closed network, TCP is decided in ports.py. Unix sockets come here where the kernel cannot
judge them: before Linux 7.1, and in a sandbox that has no namespaces.

A unix socket may be reached if the command bound it, if it lies in the session's temp folder or its
image, or if the user has granted it.
"""

import errno
import fcntl
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial

from triode.actors.supervisor import linux
from triode.actors.supervisor.descriptors import KeptSockets, copy_socket
from triode.actors.supervisor.linux import AT_FDCWD
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.paths import Place, Resolver
from triode.actors.supervisor.policy import WritePolicy
from triode.actors.supervisor.ports import Ports
from triode.actors.supervisor.syscall import Syscall, as_int, failure

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_UNIX = socket.AF_UNIX.to_bytes(2, sys.byteorder)
_MAX_ADDRESS_BYTES = 128


class Sockets:
    """The handlers of one listener's calls on sockets."""

    def __init__(
        self,
        confinement: Confinement,
        policy: WritePolicy,
        resolver: Resolver,
        creating: Callable[[Syscall, Place], AbstractContextManager[None]],
        ports: Ports,
    ) -> None:
        self._resolver = resolver
        self._creating = creating
        self._temp = confinement.temp + b"/"
        self._image_policy = policy if confinement.in_image else None
        self._ports = ports
        self._granted = confinement.sockets
        self._own_network = "net" in confinement.namespaces
        self._open_network = confinement.open_network
        # Then no call needs a check, and only those that `Ports` must see come here.
        self._kernel_judges = "bind" not in confinement.calls.values()
        # An abstract name, or the identity of a socket file.
        self._bound: set[bytes | tuple[int, int]] = set()
        self._kept = KeptSockets()
        self._keeps = "socket" in confinement.calls.values()
        self._socket_of = self._kept.copy if self._keeps else copy_socket

    def handlers(self) -> dict[str, Callable[..., int | None]]:
        return {
            "socket": self._socket,
            "udp_socket": self._socket,
            "bind": self._bind,
            "listen": self._listen,
            "connect": self._connect,
        }

    def end_command(self) -> None:
        self._bound.clear()
        self._kept.drop_closed()

    def _socket(self, call: Syscall, family: int, kind: int, protocol: int, *_: int) -> int:
        own = socket.socket(as_int(family), as_int(kind), as_int(protocol))
        if self._is_mute(own):
            with ExitStack() as on_failure:
                _mute(on_failure.enter_context(own))
                _require_muting_works()
                on_failure.pop_all()
        close_on_exec = bool(kind & socket.SOCK_CLOEXEC)
        if self._keeps:
            return self._kept.give(call, own, close_on_exec)
        return call.give(own.detach(), close_on_exec)

    def _bind(self, call: Syscall, fd: int, pointer: int, size: int, *_: int) -> int:
        address = _read_address(call, pointer, size)
        if not (own := self._socket_of(call, fd)):
            raise failure(errno.EINVAL)
        with own:
            self._kept.drop_closed()  # One of them may still hold the address.
            if self._is_closed_tcp(own):
                self._ports.bind(own, address)
                return 0
            if self._is_mute(own) and any(address[2:4]):  # It could take a host's server's packets.
                raise failure(errno.EPERM)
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

    def _listen(self, call: Syscall, fd: int, backlog: int, *_: int) -> int | None:
        if not (own := self._socket_of(call, fd)):
            return 0
        with own:
            if self._is_closed_tcp(own):
                self._ports.listen(own, as_int(backlog))
            elif self._kernel_judges:  # Clients are told who made this call, if they ask.
                call.let_through()
                return None
            else:
                own.listen(as_int(backlog))
            self._kept.drop(own)
        return 0

    def _connect(self, call: Syscall, fd: int, pointer: int, size: int, *_: int) -> int | None:
        address, request = _read_address(call, pointer, size), b""
        if self._kernel_judges and self._ports.is_settled(address):
            call.let_through()
            return None
        if not (own := self._socket_of(call, fd)):
            raise failure(errno.EISCONN)
        with ExitStack() as held:
            held.enter_context(own)
            if own.family == socket.AF_UNIX and address.startswith(_UNIX):
                if (socket_file := self._unix_server(call, address)) is not None:
                    held.callback(os.close, socket_file)
                    address = _UNIX + b"/proc/self/fd/%d" % socket_file
            elif self._is_closed_tcp(own):
                address, request = self._ports.route(address)
            elif self._is_mute(own):
                raise failure(errno.ENETUNREACH)
            connect: Callable[[], object]
            if request:
                connect = partial(self._ports.divert, call, own, request)
            else:
                connect = partial(linux.call, "connect", own.fileno(), address, len(address))
            waits = request or not fcntl.fcntl(own, fcntl.F_GETFL) & os.O_NONBLOCK
            make = partial(self._make_connection, own, connect, held.pop_all())
        if not waits:
            return make()
        call.answer_later(make)
        return None

    def _make_connection(
        self, own: socket.socket, connect: Callable[[], object], held: ExitStack
    ) -> int:
        with held:
            try:
                connect()
            except OSError as error:
                if error.errno == errno.EINPROGRESS:
                    self._kept.drop(own)
                raise
            self._kept.drop(own)
        return 0

    def _is_closed_tcp(self, own: socket.socket) -> bool:
        return not self._open_network and own.family in _INTERNET and own.type == socket.SOCK_STREAM

    def _is_mute(self, own: socket.socket) -> bool:
        """UDP cannot be confined in a shared network, but Java and Gradle need such a socket."""
        is_udp = own.family in _INTERNET and own.type == socket.SOCK_DGRAM
        return is_udp and not (self._own_network or self._open_network)

    def _unix_server(self, call: Syscall, address: bytes) -> int | None:
        """Raises unless it may be reached. Returns the open socket file, if it has one."""
        if not (path := _path_in(address)):
            if not (self._own_network or address[2:] in self._bound):
                raise failure(errno.EPERM)
            return None
        place = self._resolver.place(call.thread, AT_FDCWD, path, follow=True)
        place = self._resolver.pinned(place)
        status = os.fstat(place.folder)
        # A second name or a new place could have been given to a socket of the host's.
        in_image = self._image_policy and self._image_policy.zone(place.path) == "scratch"
        is_own = (in_image or place.path.startswith(self._temp)) and status.st_nlink == 1
        identity = status.st_dev, status.st_ino
        if not (is_own or identity in self._bound or identity in self._granted):
            raise failure(errno.EACCES)
        return os.dup(place.folder)


def _mute(own: socket.socket) -> None:
    """Neither step can be undone without a capability."""
    own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    with suppress(OSError):  # The kernel says that it is not connected, and does it all the same.
        own.shutdown(socket.SHUT_WR)


@cache
def _require_muting_works() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as trial:
        _mute(trial)
        trial.bind(("127.0.0.1", 0))
        try:
            trial.sendto(b"", trial.getsockname())
        except BrokenPipeError:
            return
    raise failure(errno.EPERM)


def _read_address(call: Syscall, pointer: int, size: int) -> bytes:
    if not 0 <= (size := as_int(size)) <= _MAX_ADDRESS_BYTES:
        raise failure(errno.EINVAL)
    return call.read(pointer, size)


def _path_in(address: bytes) -> bytes:
    """The path in a unix socket's address. It is empty for an abstract name."""
    return address[2:].partition(b"\0")[0]
