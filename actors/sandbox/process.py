"""A running command: its output, its status, and the end of its whole tree."""

import errno
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from signal import SIGINT

import trio

from triode.actors.sandbox.forwarding import Servers
from triode.actors.sandbox.supervisor import Supervisor
from triode.actors.supervisor.messages import JournalSpec
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.json_text import valid_unicode

if sys.platform != "win32":
    import fcntl
    import termios

_PIPE_BYTES, _WIDE_PIPE_BYTES = 2**16, 2**20
_READ_BYTES = 2**17  # A read locks the pipe, so a larger one would hold up the command.
_FILL_SECONDS = 0.0005

# Time for a `tee` or the like to finish after the shell has.
_DRAIN_SECONDS = 0.2
# Time after SIGTERM, enough for git to remove its lock files.
_GRACE_SECONDS = 0.05
# A process stuck in the kernel is reported after this long, not waited for.
_KILL_SECONDS = 3
_NAMED_MOVES = 10
_LEFT_RUNNING = (
    "Processes left running in the background were stopped. To keep a server, run it in the "
    "foreground as its own command; it then becomes a job."
)


class _UnixOutputPipe:
    """Our end of a command's output pipe, or of its terminal."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd: int | None = fd
        self._wide = False
        self._filling = False
        self._unread = b""
        self._writing = trio.Lock()

    @classmethod
    def open(cls, tty: bool) -> tuple["_UnixOutputPipe", int]:
        """Our end, and the command's."""
        ours, theirs = os.openpty() if tty else os.pipe()
        if tty:
            termios.tcsetwinsize(theirs, (24, 80))
        return cls(ours), theirs

    async def receive_some(self) -> bytes:
        # Letting a busy pipe fill costs the command far less than waking for each of its writes.
        await trio.sleep(_FILL_SECONDS if self._filling else 0)
        self._filling = False
        while self._fd is not None:
            if (data := self._read(self._fd)) is not None:
                self._filling = self._wide and len(data) < _READ_BYTES
                return data
            with suppress(trio.ClosedResourceError):
                await trio.lowlevel.wait_readable(self._fd)
        rest, self._unread = self._unread, b""
        return rest

    async def send_all(self, data: bytes) -> None:
        async with self._writing:
            rest = memoryview(data)
            while rest := rest[self.send_some(rest) :]:
                with suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_writable(self._open_fd())

    def send_some(self, data: bytes | memoryview) -> int:
        try:
            return os.write(self._open_fd(), data)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise TriodeError("The command has closed its terminal.") from error

    def resize(self, rows: int, columns: int) -> None:
        if self._fd is not None:
            termios.tcsetwinsize(self._fd, (rows, columns))

    def close(self) -> None:
        """Keep what is still unread, so that closing loses nothing."""
        fd, self._fd = self._open_fd(), None
        while len(self._unread) < _WIDE_PIPE_BYTES and (data := self._read(fd)):
            self._unread += data
        trio.lowlevel.notify_closing(fd)
        os.close(fd)

    def _open_fd(self) -> int:
        if self._fd is None:
            raise TriodeError("The command has ended.")
        return self._fd

    def _read(self, fd: int) -> bytes | None:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # A terminal's way to say that it has ended.
                raise
            return b""
        # Only busy pipes are widened: each user has a small budget for them.
        if len(data) >= _PIPE_BYTES and not self._wide and sys.platform == "linux":
            self._wide = True
            with suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)
        return data


if sys.platform == "win32":
    from triode.actors.sandbox.on_windows import OutputPipe
else:
    OutputPipe = _UnixOutputPipe


class Process:
    """A command that a supervisor has started.

    Its `Sandbox` owns it, and runs `supervise` in a task. Cancelling a read or a wait leaves the
    command running; `stop` and `aclose` end it. `notes`, for the model, is complete once it ends.
    """

    def __init__(
        self, supervisor: Supervisor, output: OutputPipe, tty: bool, keeps_services: bool = False
    ) -> None:
        self.notes: list[str] = []
        # The notes that are shown to the user as well as to the model.
        self.warnings: list[str] = []
        self.blocked_hosts: list[str] = []
        self.servers: Servers | None = None  # None if its ports are not to be forwarded.
        self.refused_paths: list[Path] = []  # The last that it was kept from writing.
        self.journalled = 0, ""  # How many bytes it saved, and why its journal failed if it did.
        # Each runs once the tree is dead, and may add to `notes`.
        self.at_end: list[Callable[[], object]] = []
        self._supervisor = supervisor
        self._output = output
        self._tty = tty
        self._keeps_services = keeps_services
        self._exited = trio.Event()
        self._status: int | None = None
        self._ended = trio.Event()
        self._running = trio.CancelScope()

    @property
    def returncode(self) -> int | None:
        return self._status

    def warn(self, warnings: list[str]) -> None:
        self.notes += warnings
        self.warnings += warnings

    @property
    def notes_for_user(self) -> list[str]:
        """The notes and the blocked hosts. The model learns of those from a `Denial`."""
        blocked = [f"The sandbox blocked network access to {host}." for host in self.blocked_hosts]
        return blocked + self.notes

    async def receive_some(self) -> bytes:
        """Stdout and stderr, merged; b"" after the end. Cancelling loses nothing."""
        if data := await self._output.receive_some():
            return data
        await self._ended.wait()
        return await self._output.receive_some()

    async def wait(self) -> int:
        """The exit status; 128 + N after signal N. A command waits for its output to be read."""
        await self._ended.wait()
        assert self._status is not None
        return self._status

    async def wait_for_shell(self) -> int:
        """The exit status of a command that keeps its services. With none left, it has ended."""
        await self._exited.wait()
        return self._supervisor.status if self._status is None else self._status

    async def write(self, data: bytes) -> None:
        if not self._tty:
            raise TriodeError("This command's input is closed. Run it with tty: true to type.")
        await self._output.send_all(data)

    def resize(self, rows: int, columns: int) -> None:
        if sys.platform == "win32":
            self._supervisor.resize(rows, columns)
        else:
            self._output.resize(rows, columns)

    async def switch_journal(self, journal: JournalSpec) -> None:
        """From its return on, the command's writes are logged in this journal."""
        if not self._ended.is_set():
            await self._supervisor.switch_journal(journal)

    def interrupt(self) -> None:
        """Press Ctrl-C."""
        if self._tty:
            with suppress(TriodeError):
                self._output.send_some(b"\3")
        elif not self._ended.is_set():  # After that, the supervisor may have another command.
            self._supervisor.signal(SIGINT)

    def stop(self) -> None:
        """Begin to stop the whole tree, without waiting."""
        self._running.cancel()

    async def aclose(self) -> None:
        """Stop the whole tree, even in a cancelled scope. What it printed can still be read."""
        self.stop()
        with trio.CancelScope(shield=True):
            await self._ended.wait()

    async def supervise(self) -> None:
        """Kills the tree at the command's end or at `stop`. It ignores cancellation."""
        try:
            with trio.CancelScope(shield=True):
                with self._running:
                    await self._supervisor.wait_for_exit()
                    if not await self._supervisor.wait_for_all(_DRAIN_SECONDS):
                        await self._leave_running()
                if not await self._supervisor.kill(_GRACE_SECONDS, _KILL_SECONDS):
                    self.notes.append(
                        "A process is stuck in the kernel; it will die when it wakes."
                    )
        except Exception:
            self.notes.append("triode lost track of the command and stopped it.")
            self._supervisor.close()
            raise
        finally:
            self._end()

    async def _leave_running(self) -> None:
        if self._keeps_services:
            self._exited.set()
            await self._supervisor.wait_for_all(math.inf)
        else:
            self.notes.append(_LEFT_RUNNING)

    def _end(self) -> None:
        self._output.close()
        self._status = self._supervisor.status
        self.notes += self._supervisor.errors
        self.refused_paths = self._supervisor.refused
        self.journalled = self._supervisor.journalled
        if self._supervisor.aside:
            self.warn([_moved_aside(self._supervisor.aside)])
        for action in self.at_end:
            try:
                action()
            except Exception as error:  # The other actions must still run.
                self.warn([f"Cleaning up after the command failed: {explained(error)}"])
        self._exited.set()
        self._ended.set()


def _moved_aside(moves: list[tuple[str, str]]) -> str:
    sources = {source for source, _ in moves}  # What a moved folder holds is not named again.
    moves = [move for move in moves if os.path.dirname(move[0]) not in sources]
    named = ", ".join(f"{source} to {target}" for source, target in moves[:_NAMED_MOVES])
    more = f", and {len(moves) - _NAMED_MOVES} more" * (len(moves) > _NAMED_MOVES)
    return valid_unicode(
        f"The command moved {named}{more}. That place is private to the sandbox and does not "
        "last. To keep what was moved, move it back or undo this turn."
    )
