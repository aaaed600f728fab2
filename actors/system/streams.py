"""Byte streams under trio: standard input and output, and a `Transport` of lines over any pair.

The standard streams are shared with the parent's shell, so they stay in blocking mode. A write that
could block goes to a thread, which keeps signals and interrupts working while a pager waits.
"""

import os
import select
import sys

import trio

from triode.pipeline.json_text import without_lookalikes
from triode.pipeline.protocol.jsonrpc import MAX_MESSAGE_BYTES


class Lines:
    """A `Transport` with one message on each line.

    Of a line that is too long, only enough is kept for the reader to refuse it.
    """

    def __init__(
        self,
        incoming: trio.abc.ReceiveStream,
        outgoing: trio.abc.SendStream,
        max_bytes: float = MAX_MESSAGE_BYTES,
    ) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._max_bytes = max_bytes
        self._unfinished = bytearray()

    async def receive(self) -> list[bytes]:
        while True:
            data = await self._read()
            rest, *later = (data or b"\n").split(b"\n")
            if len(self._unfinished) <= self._max_bytes:
                self._unfinished += rest
            if later:
                lines = [bytes(self._unfinished), *later[:-1]]
                self._unfinished = bytearray(later[-1])
                if (messages := [line for line in lines if line.strip()]) or not data:
                    return messages

    async def send(self, messages: list[bytes]) -> None:
        await self._outgoing.send_all(without_lookalikes(b"\n".join([*messages, b""])))

    async def _read(self) -> bytes:
        try:
            return bytes(await self._incoming.receive_some())
        except trio.BrokenResourceError:
            return b""


class StandardInput(trio.abc.ReceiveStream):
    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if sys.platform == "win32":
            from triode.actors.windows.pipes import read_standard_input

            return await read_standard_input()
        await trio.lowlevel.checkpoint_if_cancelled()
        if select.select([0], [], [], 0)[0]:
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await trio.lowlevel.wait_readable(0)
        return os.read(0, max_bytes or 2**16)

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class StandardOutput(trio.abc.SendStream):
    def __init__(self, fd: int) -> None:
        self._fd = fd

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            if self._has_room_for(len(data)):
                self._write(data)
                await trio.lowlevel.checkpoint()
            else:
                await trio.to_thread.run_sync(self._write, data, abandon_on_cancel=True)
        except OSError as error:
            raise trio.BrokenResourceError(error.strerror) from error

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()

    def _has_room_for(self, size: int) -> bool:
        if sys.platform == "win32":  # It cannot tell.
            return False
        return size <= select.PIPE_BUF and bool(select.select([], [self._fd], [], 0)[1])

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        if sys.platform == "win32":  # Unlike `os.write`, this gives a console text, not bytes.
            with open(self._fd, "wb", closefd=False) as file:
                file.write(data)
            return
        rest = memoryview(data)
        while rest:
            select.select([], [self._fd], [])  # A parent may have made it non-blocking.
            rest = rest[os.write(self._fd, rest) :]
