"""A running command: its output, its status, and the end of its whole tree."""

import errno
import fcntl
import os
import sys
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress
from signal import SIGINT, SIGKILL, SIGTERM

import trio

from triode.actors.sandbox.backend import ProcessTree
from triode.pipeline.errors import TriodeError, explained

_PIPE_BYTES, _WIDE_PIPE_BYTES = 2**16, 2**20
_READ_BYTES = 2**17  # A read locks the pipe, so a larger one would hold up the command.
_FILL_SECONDS = 0.0005

# Time for a `tee` or the like to finish after the shell has.
_DRAIN_SECONDS = 0.2
# Time after SIGTERM, enough for git to remove its lock files.
_GRACE_SECONDS = 0.05
_START_SECONDS = 60
# A process stuck in the kernel is reported after this long, not waited for.
_KILL_SECONDS = 3


class OutputPipe:
    """Our end of a command's output pipe, or of its terminal."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd: int | None = fd
        self._wide = False
        self._filling = False
        self._unread = b""
        self._writing = trio.Lock()

    @classmethod
    def open(cls, tty: bool) -> tuple["OutputPipe", int]:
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


class TreeMonitor:
    """The state of a process tree, from its supervisor's reports.

    Every event is set, at the latest, when the supervisor is gone.
    """

    def __init__(self, tree: ProcessTree) -> None:
        self.tree = tree
        self.started = trio.Event()
        self.exited = trio.Event()
        self.all_exited = trio.Event()  # What the program started has ended too.
        self.status = 128 + SIGKILL
        self.errors: list[str] = []

    async def read_reports(self) -> None:
        partial = b""
        with suppress(trio.BrokenResourceError):
            async for data in self.tree.report:
                *lines, partial = (partial + data).split(b"\n")
                for line in lines:
                    self._handle_report(line.decode(errors="replace"))
        for event in (self.exited, self.started, self.all_exited):
            event.set()

    async def kill(self, grace: float, timeout: float) -> None:
        """Send SIGTERM, then SIGKILL after `grace` seconds, then wait up to `timeout`."""
        steps = [(SIGTERM, grace)] if self.started.is_set() else []
        for number, seconds in [*steps, (SIGKILL, timeout)]:
            if not self.all_exited.is_set():
                with trio.move_on_after(seconds):
                    await self.tree.signal(number)
                    await self.all_exited.wait()

    def _handle_report(self, line: str) -> None:
        match line.split():
            case ["started"]:
                self.errors.clear()
                self.started.set()
            case ["exit", status] if status.isdecimal():
                self.status = int(status)
                self.exited.set()
            case ["alone"]:
                self.all_exited.set()
            case _:
                self.errors.append(line)


class Process:
    """A shell that waits for its script, and then the command that it runs.

    Its `Sandbox` owns it, and runs `supervise` in a task. Cancelling a read or a wait leaves the
    command running; `stop` and `aclose` end it. `notes`, for the model, is complete once it ends.
    """

    def __init__(self, tree: ProcessTree, output: OutputPipe, script_fd: int, tty: bool) -> None:
        self.notes: list[str] = []
        # The notes that are shown to the user as well as to the model.
        self.warnings: list[str] = []
        self.blocked_hosts: list[str] = []
        # Each runs once the tree is dead, and may add to `notes`.
        self.at_end: list[Callable[[], object]] = []
        self._monitor = TreeMonitor(tree)
        self._output = output
        self._script = trio.lowlevel.FdStream(script_fd)
        self._tty = tty
        self._ended = trio.Event()
        self._running = trio.CancelScope()
        self._tasks: trio.Nursery | None = None

    @property
    def returncode(self) -> int | None:
        return self._monitor.status if self._ended.is_set() else None

    def warn(self, warnings: list[str]) -> None:
        self.notes += warnings
        self.warnings += warnings

    @property
    def notes_for_user(self) -> list[str]:
        """The notes and the blocked hosts. The model learns of those from a `Denial`."""
        blocked = [f"The sandbox blocked network access to {host}." for host in self.blocked_hosts]
        return blocked + self.notes

    @property
    def is_waiting(self) -> bool:
        return not self._monitor.exited.is_set()

    async def receive_some(self) -> bytes:
        """Stdout and stderr, merged; b"" after the end. Cancelling loses nothing."""
        if data := await self._output.receive_some():
            return data
        await self._ended.wait()
        return await self._output.receive_some()

    async def wait(self) -> int:
        """The exit status; 128 + N after signal N. A command waits for its output to be read."""
        await self._ended.wait()
        return self._monitor.status

    async def write(self, data: bytes) -> None:
        if not self._tty:
            raise TriodeError("This command's input is closed. Run it with tty: true to type.")
        await self._output.send_all(data)

    def interrupt(self) -> None:
        """Press Ctrl-C."""
        if self._tty:
            with suppress(TriodeError):
                self._output.send_some(b"\3")
        else:
            self._start_task(lambda: self._monitor.tree.signal(SIGINT))

    def stop(self) -> None:
        """Begin to stop the whole tree, without waiting."""
        self._running.cancel()

    async def aclose(self) -> None:
        """Stop the whole tree, even in a cancelled scope. What it printed can still be read."""
        self.stop()
        with trio.CancelScope(shield=True):
            await self._ended.wait()

    async def run(self, message: bytes) -> None:
        """Give the waiting shell its script."""
        with trio.move_on_after(_START_SECONDS) as waited:
            await self._monitor.started.wait()
        if waited.cancelled_caught:
            raise TriodeError(f"The sandbox did not start within {_START_SECONDS} seconds.")
        if not self.is_waiting:
            reason = " ".join(self._monitor.errors) or "it was stopped"
            raise TriodeError(f"The sandbox did not start: {reason}. See `triode doctor`.")
        self._start_task(lambda: self._send(message))

    async def supervise(self) -> None:
        """Watch the tree until it ends or `stop` is called, then kill it. Ignores cancellation."""
        try:
            async with trio.open_nursery() as tasks:
                self._tasks = tasks
                tasks.cancel_scope.shield = True
                tasks.start_soon(self._monitor.read_reports)
                await self._wait_for_exit()
                await self._kill()
                self._tasks = None
                tasks.cancel_scope.cancel()
        except Exception:
            self._tasks = None
            self.notes.append("triode lost track of the command and stopped it.")
            self._monitor.started.set()
            self._monitor.exited.set()
            raise
        finally:
            self._end()
            with trio.move_on_after(_KILL_SECONDS, shield=True):
                await self._monitor.tree.aclose()

    async def _wait_for_exit(self) -> None:
        with self._running:
            await self._monitor.exited.wait()
            with trio.move_on_after(_DRAIN_SECONDS) as drain:
                await self._monitor.all_exited.wait()
            if drain.cancelled_caught:
                self.notes.append(
                    "Processes left running in the background were stopped. To keep a server, run "
                    "it in the foreground as its own command; it then becomes a job."
                )

    async def _kill(self) -> None:
        await self._monitor.kill(_GRACE_SECONDS, _KILL_SECONDS)
        if not self._monitor.all_exited.is_set():
            self.notes.append("A process is stuck in the kernel; it will die when it wakes.")

    def _end(self) -> None:
        self._output.close()
        self._script.close()
        self.notes += self._monitor.errors
        for action in self.at_end:
            try:
                action()
            except Exception as error:  # The other actions must still run.
                self.warn([f"Cleaning up after the command failed: {explained(error)}"])
        self._ended.set()

    def _start_task(self, task: Callable[[], Awaitable[None]]) -> None:
        if self._tasks:
            self._tasks.start_soon(task)

    async def _send(self, message: bytes) -> None:
        with suppress(trio.BrokenResourceError):
            await self._script.send_all(message)
        self._script.close()
