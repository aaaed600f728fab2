"""Gives the listener a descriptor of its own for a command's socket.

The kernel copies one with `pidfd_getfd`, but Docker's default profile refuses that call. There the
listener makes each socket for the command, and keeps a copy until it is connected or listening.
"""

import errno
import os
import socket
import stat
from contextlib import suppress

from triode.actors.supervisor import linux
from triode.actors.supervisor.processes import status_field
from triode.actors.supervisor.syscall import Syscall, as_int, failure

_CHECK_EVERY = 64


def kernel_copies_descriptors() -> bool:
    try:
        linux.call("pidfd_getfd", -1, 0, 0)
    except OSError as error:
        return error.errno not in (errno.EPERM, errno.EACCES, errno.ENOSYS)
    return True


def copy_socket(call: Syscall, fd: int) -> socket.socket:
    process = linux.call("pidfd_open", int(status_field(call.thread, b"Tgid")), 0)
    try:
        own = linux.call("pidfd_getfd", process, as_int(fd), 0)
    finally:
        os.close(process)
    try:
        return socket.socket(fileno=own)
    except OSError:
        os.close(own)
        raise


class KeptSockets:
    """The sockets that the listener has made. A copy keeps one open, so none is kept for long."""

    def __init__(self) -> None:
        # By inode: our copy, and the path in /proc of the descriptor that the command got.
        self._kept: dict[int, tuple[socket.socket, bytes]] = {}

    def give(self, call: Syscall, own: socket.socket, close_on_exec: bool) -> int:
        if len(self._kept) % _CHECK_EVERY == 0:
            self.drop_closed()
        try:
            number = call.give(os.dup(own.fileno()), close_on_exec)
        except OSError:
            own.close()
            raise
        given = b"/proc/%s/fd/%d" % (status_field(call.thread, b"Tgid"), number)
        self._kept[_inode(own)] = own, given
        return number

    def copy(self, call: Syscall, fd: int) -> socket.socket | None:
        """None if the socket is already connected or listening."""
        try:
            status = os.stat(b"/proc/%d/fd/%d" % (call.thread, as_int(fd)))
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        if not stat.S_ISSOCK(status.st_mode):
            raise failure(errno.ENOTSOCK)
        kept = self._kept.get(status.st_ino)
        # Not `dup()`, which would change whether the command's own descriptor blocks.
        return socket.socket(fileno=os.dup(kept[0].fileno())) if kept else None

    def drop(self, own: socket.socket) -> None:
        if own.type != socket.SOCK_DGRAM:  # That kind can be connected again.
            self._drop(_inode(own))

    def drop_closed(self) -> None:
        for inode, (_, given) in list(self._kept.items()):
            with suppress(OSError):
                if os.stat(given).st_ino == inode:
                    continue
            self._drop(inode)

    def _drop(self, inode: int) -> None:
        if kept := self._kept.pop(inode, None):
            kept[0].close()


def _inode(own: socket.socket) -> int:
    return os.fstat(own.fileno()).st_ino
