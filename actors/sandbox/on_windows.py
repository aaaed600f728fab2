"""What stands in on Windows for a supervisor and for a command's output pipe.

No process is needed there: a job object ends a command's tree, also when triode is killed.
"""

import sys
from pathlib import Path
from typing import Any

import trio

assert sys.platform == "win32"

from triode.actors.windows.pipes import PipeStream, child_pipe
from triode.actors.windows.processes import Child
from triode.pipeline.errors import TriodeError

_KILLED = 137  # As on Unix, so that a stopped command looks the same.
_CONSOLE_SECONDS = 1


class JobSupervisor:
    """It has the interface of `Supervisor`, and runs one command."""

    is_idle = False

    def __init__(self) -> None:
        self.status = _KILLED
        self.errors: list[str] = []
        self.refused: list[Path] = []
        self.aside: list[tuple[str, str]] = []
        self.journalled = 0, ""
        self._child: Child | None = None
        self._tty = False

    async def start(self, invocation: Any) -> None:
        """Takes an `Invocation`."""
        await trio.lowlevel.checkpoint()
        streams, self._tty = [invocation.fds[number] for number in range(3)], invocation.tty
        self._child = Child(invocation.argv, invocation.env, invocation.cwd, streams, tty=self._tty)

    async def wait_for_exit(self) -> None:
        if self._child:
            await trio.lowlevel.WaitForSingleObject(int(self._child.handle))
            self.status = self._child.status

    async def wait_for_all(self, seconds: float) -> bool:
        """Windows does not promise to report that a job is empty, so this looks."""
        pause = 0.001
        with trio.move_on_after(seconds):
            while self._child and not self._child.job.is_empty:  # noqa: ASYNC110
                await trio.sleep(pause := min(pause * 1.5, 0.25))
            return True
        return False

    async def switch_journal(self, journal: object) -> None:
        """No journal sees a command's writes here."""

    def signal(self, number: int) -> None:
        """A program without a terminal can be sent no signal, so this ends it."""
        if self._child:
            self._child.job.kill(128 + number)

    def resize(self, rows: int, columns: int) -> None:
        if self._child:
            self._child.resize(rows, columns)

    async def kill(self, grace: float, timeout: float) -> bool:
        if self._child:
            self._child.job.kill(_KILLED)
        has_ended = await self.wait_for_all(timeout)
        if self._child and self._tty:
            await trio.to_thread.run_sync(self._child.close_console().join, _CONSOLE_SECONDS)
        return has_ended

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


class OutputPipe:
    """Our end of a command's output pipe, or of its pseudo console."""

    def __init__(self, output: PipeStream) -> None:
        self._output = output
        self._input: PipeStream | None = None
        self._has_ended = False
        self._reading = trio.CancelScope()
        self._writing = trio.Lock()

    @classmethod
    def open(cls, tty: bool) -> tuple["OutputPipe", int]:
        """Our end, and the command's."""
        ours, theirs = child_pipe(child_writes=True)
        return cls(ours), theirs

    def open_input(self) -> int:
        """A pseudo console takes its keys from a second pipe. Returns the command's end."""
        self._input, theirs = child_pipe(child_writes=False)
        return theirs

    async def receive_some(self) -> bytes:
        while not self._has_ended or self._output.has_unread:
            with trio.CancelScope() as self._reading:
                return await self._output.receive_some()
        self._output.close()
        await trio.lowlevel.checkpoint()
        return b""

    async def send_all(self, data: bytes) -> None:
        async with self._writing:
            # A console takes a line feed for Ctrl-J, and not for Enter.
            keys = data.replace(b"\r\n", b"\n").replace(b"\n", b"\r")
            try:
                await self._open_input().send_all(keys)
            except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                raise TriodeError("The command has closed its terminal.") from error

    def send_some(self, data: bytes) -> None:
        self._open_input().send_nowait(data)

    def close(self) -> None:
        """What is still unread can be read afterwards."""
        self._has_ended = True
        self._reading.cancel()
        if self._input:
            self._input.close()

    def _open_input(self) -> PipeStream:
        if self._has_ended or not self._input:
            raise TriodeError("The command has ended.")
        return self._input
