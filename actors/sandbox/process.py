"""A running command: its output, its status, and the end of its whole tree."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from signal import SIGINT

import trio

from triode.actors.sandbox.backend import ProcessTree
from triode.actors.sandbox.output import OutputPipe
from triode.actors.sandbox.supervised import Supervised
from triode.pipeline.errors import TriodeError, explained

# Time for a `tee` or the like to finish after the shell has.
_DRAIN = 0.2
# Time after SIGTERM, enough for git to remove its lock files.
_GRACE = 0.05
# A process stuck in the kernel is reported after this long, not waited for.
_START_SECONDS = 60
_PATIENCE = 3


class Process:
    """A shell that waits for its script, then the command. `notes` is complete once it ends."""

    def __init__(self, tree: ProcessTree, output: OutputPipe, script_fd: int, tty: bool) -> None:
        self.notes: list[str] = []
        # The notes that the user must hear too.
        self.warnings: list[str] = []
        self.blocked_hosts: list[str] = []
        # Each runs once the tree is dead, and may add to `notes`.
        self.at_end: list[Callable[[], object]] = []
        self._supervised = Supervised(tree)
        self._output = output
        self._script = trio.lowlevel.FdStream(script_fd)
        self._tty = tty
        self._ended = trio.Event()
        self._running = trio.CancelScope()
        self._errands: trio.Nursery | None = None

    @property
    def returncode(self) -> int | None:
        return self._supervised.status if self._ended.is_set() else None

    def warn(self, warnings: list[str]) -> None:
        self.notes += warnings
        self.warnings += warnings

    @property
    def notes_for_user(self) -> list[str]:
        """With the blocked hosts, which a model hears of together with how to ask for them."""
        blocked = [f"The sandbox blocked network access to {host}." for host in self.blocked_hosts]
        return blocked + self.notes

    @property
    def is_waiting(self) -> bool:
        return not self._supervised.exited.is_set()

    async def receive_some(self) -> bytes:
        """Stdout and stderr, merged; b"" after the end. Cancelling loses nothing."""
        if data := await self._output.receive_some():
            return data
        await self._ended.wait()
        return await self._output.receive_some()

    async def wait(self) -> int:
        """The exit status; 128 + N after signal N. A command waits for its output to be read."""
        await self._ended.wait()
        return self._supervised.status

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
            self._run_errand(lambda: self._supervised.tree.signal(SIGINT))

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
            await self._supervised.started.wait()
        if waited.cancelled_caught:
            raise TriodeError(f"The sandbox did not start within {_START_SECONDS} seconds.")
        if not self.is_waiting:
            reason = " ".join(self._supervised.complaints) or "it was stopped"
            raise TriodeError(f"The sandbox did not start: {reason}. See `triode doctor`.")
        self._run_errand(lambda: self._send(message))

    async def supervise(self) -> None:
        """The task that owns the tree. It outlives any cancellation, until `stop` or the end."""
        try:
            async with trio.open_nursery() as errands:
                self._errands = errands
                errands.cancel_scope.shield = True
                errands.start_soon(self._supervised.read_reports)
                await self._outlast()
                await self._kill()
                self._errands = None
                errands.cancel_scope.cancel()
        except Exception:
            self._errands = None
            self.notes.append("triode lost track of the command and stopped it.")
            self._supervised.started.set()
            self._supervised.exited.set()
            raise
        finally:
            self._end()
            with trio.move_on_after(_PATIENCE, shield=True):
                await self._supervised.tree.aclose()

    async def _outlast(self) -> None:
        with self._running:
            await self._supervised.exited.wait()
            with trio.move_on_after(_DRAIN) as drain:
                await self._supervised.alone.wait()
            if drain.cancelled_caught:
                self.notes.append(
                    "Processes left running in the background were stopped. To keep a server, run "
                    "it in the foreground as its own command; it then becomes a job."
                )

    async def _kill(self) -> None:
        await self._supervised.kill(_GRACE, _PATIENCE)
        if not self._supervised.alone.is_set():
            self.notes.append("A process is stuck in the kernel; it will die when it wakes.")

    def _end(self) -> None:
        self._output.close()
        self._script.close()
        self.notes += self._supervised.complaints
        for action in self.at_end:
            try:
                action()
            except Exception as error:  # The other actions must still run.
                self.warn([f"Cleaning up after the command failed: {explained(error)}"])
        self._ended.set()

    def _run_errand(self, errand: Callable[[], Awaitable[None]]) -> None:
        if self._errands:
            self._errands.start_soon(errand)

    async def _send(self, message: bytes) -> None:
        with suppress(trio.BrokenResourceError):
            await self._script.send_all(message)
        self._script.close()
