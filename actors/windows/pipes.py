"""Named pipes under trio. They are the only pipes whose reads Windows can cancel.

Each is made so that only its user can open it, and only from this machine.
"""

import ctypes
import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import trio

assert sys.platform == "win32"

import msvcrt

import pywintypes
import win32api
import win32con
import win32file
import win32pipe
import win32security

from triode.actors.windows.files import Overlapped, pipe_name

_BUFFER_BYTES = 2**16
_BUSY, _CONNECTED, _PENDING, _CLOSED = 231, 535, 997, 232
_FIRST_INSTANCE, _NO_REMOTE_CLIENTS = 0x80000, 8
# The server may learn who the client is, but cannot act as it.
_IDENTIFY_ONLY = 0x100000 | 0x10000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


class PipeStream(trio.abc.Stream):
    """One end of a pipe. Like trio's `FdStream`, it can be closed without waiting."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @classmethod
    def of(cls, handle: Any) -> "PipeStream":
        trio.lowlevel.register_with_iocp(int(handle))
        return cls(handle)

    @property
    def server_pid(self) -> int:
        return int(win32pipe.GetNamedPipeServerProcessId(self._handle))

    @property
    def has_unread(self) -> bool:
        with suppress(pywintypes.error):
            return bool(self._handle and win32pipe.PeekNamedPipe(self._handle, 0)[1])
        return False

    def send_nowait(self, data: bytes) -> None:
        """For a key or two, which are dropped if the reader has gone."""

        async def send() -> None:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self.send_all(data)

        trio.lowlevel.spawn_system_task(send)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        buffer = bytearray(max_bytes or _BUFFER_BYTES)
        try:
            # A write of no bytes arrives as such, and is not the end.
            while not (size := await trio.lowlevel.readinto_overlapped(self._open(), buffer)):
                pass
        except BrokenPipeError:
            await trio.lowlevel.checkpoint()
            return b""
        except OSError as error:
            self._open()
            raise trio.BrokenResourceError(error.strerror) from error
        return bytes(buffer[:size])

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await trio.lowlevel.write_overlapped(self._open(), data)
        except OSError as error:
            self._open()
            raise trio.BrokenResourceError(error.strerror) from error

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        self._handle.Close()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def _open(self) -> int:
        if not self._handle:
            raise trio.ClosedResourceError
        return int(self._handle)


def child_pipe(child_writes: bool) -> tuple[PipeStream, int]:
    """Our end, and the child's, which is an ordinary blocking descriptor."""
    name = rf"\\.\pipe\triode-child-{os.urandom(16).hex()}"
    direction = win32pipe.PIPE_ACCESS_INBOUND if child_writes else win32pipe.PIPE_ACCESS_OUTBOUND
    # Programs ask a pipe about itself, whichever way it runs.
    rights = win32con.GENERIC_WRITE | 0x80 if child_writes else win32con.GENERIC_READ | 0x100
    with _as_os_error():
        ours = _instance(name, direction | _FIRST_INSTANCE)
        theirs = win32file.CreateFile(name, rights, 0, None, win32con.OPEN_EXISTING, 0, None)
    return PipeStream.of(ours), msvcrt.open_osfhandle(theirs.Detach(), os.O_NOINHERIT)


class PipeListener:
    """Stands in for a unix socket at `path`. An empty file there shows that it listens."""

    def __init__(self, path: Path) -> None:
        if os.path.lexists(path) and (not path.is_file() or path.stat().st_size):
            raise FileExistsError(errno.EEXIST, "another file is there")
        self._path, self._name = path, pipe_name("server", path)
        try:
            with _as_os_error():
                self._next = _instance(self._name, win32pipe.PIPE_ACCESS_DUPLEX | _FIRST_INSTANCE)
        except PermissionError:
            raise OSError(errno.EADDRINUSE, "a server is already listening there") from None
        path.touch()

    async def accept(self) -> PipeStream:
        """After a cancellation it can only be closed."""
        stream, overlapped = PipeStream.of(self._next), Overlapped()
        handle = int(self._next)
        if not _kernel.ConnectNamedPipe(ctypes.c_void_p(handle), ctypes.byref(overlapped)):
            if (code := ctypes.get_last_error()) == _PENDING:
                await trio.lowlevel.wait_overlapped(handle, ctypes.addressof(overlapped))
            elif code not in (_CONNECTED, _CLOSED):
                raise ctypes.WinError(code)
        # There is always one instance, so that no other user can take the name.
        with _as_os_error():
            self._next = _instance(self._name, win32pipe.PIPE_ACCESS_DUPLEX)
        return stream

    def close(self) -> None:
        self._next.Close()
        self._path.unlink(missing_ok=True)


async def connect(path: Path) -> PipeStream:
    """Connects to the `PipeListener` at `path`, unless another user made that pipe."""
    rights = win32con.GENERIC_READ | win32con.GENERIC_WRITE
    flags, name = win32con.FILE_FLAG_OVERLAPPED | _IDENTIFY_ONLY, pipe_name("server", path)
    with trio.move_on_after(10):
        while True:
            try:
                with _as_os_error():
                    pipe = win32file.CreateFile(
                        name, rights, 0, None, win32con.OPEN_EXISTING, flags, None
                    )
                    return _of_this_user(pipe)
            except OSError as error:
                if error.winerror != _BUSY:
                    raise
            await trio.sleep(0.01)
    raise TimeoutError(errno.ETIMEDOUT, "it accepts no connection")


async def read_standard_input() -> bytes:
    """Cancelling loses nothing: the read goes on in its thread, and the next call takes it."""
    reader, reads = _standard_input()
    await trio.lowlevel.checkpoint_if_cancelled()
    if not reads:
        reads.append(read := Future())
        threading.Thread(target=_read_into, args=(reader, read), daemon=True).start()
    await trio.to_thread.run_sync(wait, reads[:1], abandon_on_cancel=True)
    return reads.pop().result()


@cache
def _standard_input() -> tuple[BinaryIO, list[Future[bytes]]]:
    return open(0, "rb", buffering=0, closefd=False), []


def _read_into(reader: BinaryIO, read: Future[bytes]) -> None:
    try:
        # While a pipe is being read, Windows blocks every library that looks at it as it loads.
        with suppress(pywintypes.error):  # It is no pipe, or has ended.
            pause = 0.001
            while not win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(0), 0)[1]:
                time.sleep(pause := min(pause * 1.2, 0.02))
        read.set_result(reader.read(_BUFFER_BYTES))
    except OSError as error:
        read.set_exception(error)


@cache
def user_sid() -> Any:
    token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32con.TOKEN_QUERY)
    return win32security.GetTokenInformation(token, win32security.TokenUser)[0]


def _of_this_user(pipe: Any) -> PipeStream:
    kind, part = win32security.SE_KERNEL_OBJECT, win32security.OWNER_SECURITY_INFORMATION
    if win32security.GetSecurityInfo(pipe, kind, part).GetSecurityDescriptorOwner() != user_sid():
        pipe.Close()
        raise PermissionError(errno.EACCES, "it belongs to another user")
    return PipeStream.of(pipe)


def _instance(name: str, mode: int) -> Any:
    return win32pipe.CreateNamedPipe(
        name,
        mode | win32con.FILE_FLAG_OVERLAPPED,
        _NO_REMOTE_CLIENTS,
        win32pipe.PIPE_UNLIMITED_INSTANCES,
        *(_BUFFER_BYTES, _BUFFER_BYTES, 0),
        _for_this_user(),
    )


@cache
def _for_this_user() -> Any:
    user = win32security.ConvertSidToStringSid(user_sid())
    attributes = pywintypes.SECURITY_ATTRIBUTES()
    attributes.bInheritHandle = False
    attributes.SECURITY_DESCRIPTOR = (
        win32security.ConvertStringSecurityDescriptorToSecurityDescriptor(
            f"O:{user}D:P(A;;FA;;;{user})", win32security.SDDL_REVISION_1
        )
    )
    return attributes


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        raise ctypes.WinError(error.winerror) from None
