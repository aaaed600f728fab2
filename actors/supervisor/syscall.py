"""A system call that the seccomp filter has stopped: its arguments, and the answer to it."""

import _thread
import ctypes
import errno
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

from triode.actors.supervisor import linux
from triode.actors.supervisor.processes import status_field

if sys.platform != "win32":  # Undo and the policy import what imports this.
    import fcntl

PATH_MAX = 4096

_RECEIVE, _ID_VALID, _ADD_FD = 0xC0502100, 0x40082102, 0x40182103
_SEND = ctypes.c_ulong(0xC0182101)
_CONTINUE = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_ANSWER = struct.Struct("QqiI")
_VECTOR = struct.Struct("PN")
_ADDITION = struct.Struct("QIIII")
_USUAL_PATH_BYTES = 256
# The kernel turns this into EINTR or a restart, as the signal's handler asks.
_ERESTARTSYS = 512

# Only the listener's main thread reads a command's memory, so one buffer serves.
_buffer = ctypes.create_string_buffer(2**16)
_into_buffer = _VECTOR.pack(ctypes.addressof(_buffer), len(_buffer))
_read_memory = linux.libc["process_vm_readv"] if hasattr(linux.libc, "process_vm_readv") else None
_ONE, _ZERO = ctypes.c_ulong(1), ctypes.c_ulong(0)


class Syscall:
    """The calling thread waits until this is answered, or until it is killed."""

    __slots__ = ("_id", "_listener", "arguments", "number", "thread")

    def __init__(self, listener: int) -> None:
        """Waits for the next call."""
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, notification)
        self._listener = listener
        self._id, self.thread, _, self.number, _, _, *self.arguments = _NOTIFICATION.unpack(
            notification
        )

    def read(self, address: int, size: int) -> bytes:
        if size > len(_buffer):
            raise failure(errno.E2BIG)
        if size and self._copy(address, size) < size:
            raise failure(errno.EFAULT)
        return ctypes.string_at(_buffer, size)

    def read_path(self, address: int) -> bytes:
        for size in (_USUAL_PATH_BYTES, PATH_MAX):
            copied = self._copy(address, size)
            _buffer[copied] = b"\0"
            if len(path := _buffer.value) < copied:
                return path
        raise failure(errno.ENAMETOOLONG if copied == PATH_MAX else errno.EFAULT)

    def raise_if_interrupted(self) -> None:
        """For a call that waits. The kernel holds back the caller's signals until the answer."""
        if not self._is_waiting():
            raise failure(errno.EINTR)
        pending, shared, blocked = (
            int(status_field(self.thread, name) or b"0", 16)
            for name in (b"SigPnd", b"ShdPnd", b"SigBlk")
        )
        # A signal for the whole process goes to its first thread, unless that blocks it.
        is_first = status_field(self.thread, b"Tgid") == b"%d" % self.thread
        if pending & ~blocked:
            raise failure(_ERESTARTSYS)
        if is_first and shared & ~blocked:
            # Another thread might take it first, and the caller would then see that odd number.
            is_alone = status_field(self.thread, b"Threads") == b"1"
            raise failure(_ERESTARTSYS if is_alone else errno.EINTR)

    def answer_with(self, make: Callable[..., int | None], *arguments: object) -> None:
        """Answers with what `make` returns or raises. None means that it answers by itself."""
        try:
            if (result := make(*arguments)) is not None:
                self._answer(result, 0, 0)
        except OSError as error:
            self._answer(0, error.errno or errno.EIO, 0)
        except (ValueError, OverflowError):  # An argument that the kernel would refuse too.
            self._answer(0, errno.EINVAL, 0)
        except Exception:
            self._answer(0, errno.EIO, 0)
            raise

    def answer_later(self, make: Callable[[], int]) -> None:
        """For a call that may wait for another process, which may need the listener meanwhile."""
        _thread.start_new_thread(self.answer_with, (make,))

    def let_through(self) -> None:
        """Only for a call that is harmless with any arguments, since those may still change."""
        self._answer(0, 0, _CONTINUE)

    def give(self, fd: int, close_on_exec: bool) -> int:
        """Moves a descriptor to the caller, and returns its number there."""
        try:
            request = _ADDITION.pack(self._id, 0, fd, 0, os.O_CLOEXEC * close_on_exec)
            number: int = fcntl.ioctl(self._listener, _ADD_FD, bytearray(request))
            return number
        finally:
            # Before the answer, or the caller could find a file that it has closed still busy.
            os.close(fd)

    def _is_waiting(self) -> bool:
        with suppress(OSError):
            fcntl.ioctl(self._listener, _ID_VALID, struct.pack("Q", self._id))
            return True
        return False

    def _copy(self, address: int, size: int) -> int:
        assert _read_memory
        source = _VECTOR.pack(address, size)
        copied: int = _read_memory(self.thread, _into_buffer, _ONE, source, _ONE, _ZERO)
        if copied < 0:
            raise linux.last_error()
        return copied

    def _answer(self, result: int, error: int, flags: int) -> None:
        answer = _ANSWER.pack(self._id, result, -error, flags)
        linux.libc.ioctl(self._listener, _SEND, answer)  # It fails if the caller was killed.


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def as_int(argument: int) -> int:
    """The value of an argument whose type is C's `int`."""
    return (argument + 2**31) % 2**32 - 2**31
