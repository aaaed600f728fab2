"""triode's end of the supervisors, which actors/supervisor explains.

Killing a process group is not enough to end a command, since a child can leave the group, and a
triode that was itself killed can clean up nothing. So every program runs under a supervisor:
commands in and outside the sandbox, hooks and MCP servers.
"""

import math
import os
import socket
import subprocess
import sys
from array import array
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from signal import Signals
from typing import Literal
from weakref import WeakSet

import trio
from msgspec import Struct

from triode.actors.supervisor import messages
from triode.actors.supervisor.messages import Confinement, JournalSpec, Network
from triode.actors.system.installation import loader_of
from triode.actors.system.programs import folders_on_path, which
from triode.actors.system.spawn import Pipe, child_pipe, reap, start_process
from triode.pipeline.errors import TriodeError

_START_SECONDS = 60
_SWITCH_SECONDS = 2
_AFTER_SIGTERM, _AFTER_SIGKILL = 0.25, 1
_UNCONFINED = Confinement()
_RUN_HOST = "from triode.actors.supervisor.host import main; main()"

_State = Literal["idle", "starting", "running", "exited", "gone"]
_HAS_PROCESSES: tuple[_State, ...] = ("running", "exited")


class Invocation(Struct, frozen=True, kw_only=True):
    """A program to start, with all that it inherits."""

    argv: list[str]
    env: dict[str, str]
    cwd: Path
    fds: dict[int, int]  # By the number under which the program finds each.
    tty: bool = False
    umask: int | None = None  # By default, this process's.
    journal: JournalSpec | None = None
    network: Network = Network()
    # It gets the address and port of each TCP server, and the port that was asked for.
    on_listen: Callable[[str, int, int], None] | None = None
    # It gets the program's process id, if that has a network but no listener.
    on_start: Callable[[int], None] | None = None


class NotStarted(TriodeError):
    """The supervisor ended before it had started the program."""


class Supervisor:
    """One supervisor, and the state of the command that it runs or ran last.

    Closing it kills that command's processes. Once `is_idle`, it can run another command. Its
    reports are read only by whoever waits for it, which one task at a time may do.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.status = 128 + Signals.SIGKILL
        self.errors: list[str] = []
        self.refused: list[Path] = []
        self.aside: list[tuple[str, str]] = []  # What it moved to a scratch folder, and where.
        self.journalled = 0, ""  # How many bytes it saved, and why its journal failed if it did.
        self._switched = trio.Event()
        self._socket = connection
        self._state: _State = "idle"
        self._unread = b""
        self._on_listen: Callable[[str, int, int], None] | None = None
        self._on_start: Callable[[int], None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._state == "idle"

    async def start(self, invocation: Invocation) -> None:
        """If this raises, close the supervisor."""
        self._state, self.status = "starting", 128 + Signals.SIGKILL
        self.errors, self.refused, self.aside, self.journalled = [], [], [], (0, "")
        self._on_listen, self._on_start = invocation.on_listen, invocation.on_start
        run = messages.Run(
            argv=[os.fsencode(word) for word in invocation.argv],
            env=_joined(invocation.env),
            cwd=os.fsencode(invocation.cwd),
            umask=invocation.umask,
            fd_numbers=tuple(invocation.fds),
            tty=invocation.tty,
            journal=invocation.journal and invocation.journal[:],
            network=invocation.network[:],
        )
        with trio.move_on_after(_START_SECONDS):
            await self.send(run, list(invocation.fds.values()))
            await self._read_while("starting")
            if self._state in _HAS_PROCESSES:
                return
            raise NotStarted(" ".join(self.errors) or "it was stopped")
        raise NotStarted(f"it took over {_START_SECONDS} seconds")

    async def wait_for_exit(self) -> None:
        """Until the program has ended. What it started may go on."""
        await self._read_while("running")

    async def wait_for_all(self, seconds: float) -> bool:
        """Whether the command's last process ended in time."""
        if self._state in _HAS_PROCESSES:
            with trio.move_on_after(seconds):
                await self._read_while(*_HAS_PROCESSES)
        return self._state not in _HAS_PROCESSES

    async def switch_journal(self, journal: JournalSpec) -> None:
        """Returns once the command's writes go there. Another task must be waiting for its end."""
        self._switched = trio.Event()
        await self.send(journal)
        with trio.move_on_after(_SWITCH_SECONDS):
            await self._switched.wait()

    def signal(self, number: Signals) -> None:
        with suppress(OSError):  # The supervisor is gone, or has many signals still to read.
            self._socket.send(messages.encode(messages.Signal(number.value)))

    async def kill(self, grace: float, timeout: float) -> bool:
        """Sends SIGTERM, then SIGKILL after `grace` seconds. False if `timeout` then passes."""
        for number, seconds in ((Signals.SIGTERM, grace), (Signals.SIGKILL, timeout)):
            if self._state in _HAS_PROCESSES:
                self.signal(number)
                await self.wait_for_all(seconds)
        return self._state not in _HAS_PROCESSES

    async def send(self, message: messages.Message, fds: Sequence[int] = ()) -> None:
        """If the supervisor is gone, the next read says so."""
        data = messages.encode(message)
        with suppress(ConnectionError):
            while data:
                try:
                    data, fds = data[self._socket.sendmsg([data], _rights(fds)) :], ()
                except BlockingIOError:
                    await trio.lowlevel.wait_writable(self._socket)

    def close(self) -> None:
        self._state = "gone"
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    async def _read_while(self, *states: _State) -> None:
        while self._state in states:
            if b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                self._handle_report(line.decode(errors="replace"))
                continue
            await trio.lowlevel.wait_readable(self._socket)
            data = b""
            with suppress(ConnectionError):
                data = self._socket.recv(4096)
            self._unread += data
            if not data:
                self._state = "gone"

    def _handle_report(self, line: str) -> None:
        match line.split():
            case ["started"]:
                self._state = "running"
            case ["program", pid]:
                if self._on_start:
                    self._on_start(int(pid))
            case ["refused", path]:
                self.refused.append(Path(_decoded(path)))
            case ["exit", status] if status.isdecimal():
                self._state, self.status = "exited", int(status)
            case ["listen", address, port, asked_port]:
                if self._on_listen:
                    self._on_listen(address, int(port), int(asked_port))
            case ["aside", source, target]:
                self.aside.append((_decoded(source), _decoded(target)))
            case ["journalled", saved, *failure]:
                self.journalled = int(saved), " ".join(failure) or self.journalled[1]
            case ["switched"]:
                self._switched.set()
            case ["alone"]:
                self._switched.set()
                self._state = "idle"
            case _:
                self.errors.append(line)


class SupervisorHost:
    """Our end of the host process, which starts when it is needed. `Sandboxes` owns it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._sending = trio.Lock()
        self._sockets = WeakSet[socket.socket]()  # To its children.

    async def new_supervisor(
        self, confinement: Confinement = _UNCONFINED, fds: Sequence[int] = ()
    ) -> Supervisor:
        """It enters the sandbox in the background. If that fails, its first `start` says why."""
        if sys.platform == "win32":
            from triode.actors.sandbox.on_windows import JobSupervisor

            return JobSupervisor()
        supervisor = Supervisor(await self.fork())
        try:
            await supervisor.send(confinement, fds)
        except BaseException:
            supervisor.close()
            raise
        return supervisor

    async def fork(self) -> socket.socket:
        """The socket to a new child of the host, which waits for its first request."""
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            if sys.platform == "darwin":
                await self._hand_over(theirs)
            else:
                # With many threads, a lock that everyone took would let one pass in each of trio's
                # rounds, which are then long.
                while not _try_to_send(self._connection(), theirs):
                    async with self._sending:
                        await trio.lowlevel.wait_writable(self._connection())
            on_failure.pop_all()
        self._sockets.add(ours)
        return ours

    async def stop_if_unused(self) -> None:
        if not self._sending.locked() and all(each.fileno() < 0 for each in self._sockets):
            await self.aclose()

    async def aclose(self) -> None:
        process, control, self._process, self._control = self._process, self._control, None, None
        if process and control:
            trio.lowlevel.notify_closing(control)
            control.close()
            with trio.CancelScope(shield=True):
                await reap(process, 3)

    async def _hand_over(self, end: socket.socket) -> None:
        """Waits until the host has it, since macOS may destroy a socket closed on its way."""
        async with self._sending:
            control = self._connection()
            with (
                trio.move_on_after(_START_SECONDS, shield=True),
                suppress(ConnectionError, trio.ClosedResourceError),
            ):
                control.sendmsg([messages.CONFIRM], _rights([end.fileno()]))
                await trio.lowlevel.wait_readable(control)
                control.recv(1)

    def _connection(self) -> socket.socket:
        if self._control and self._process and self._process.poll() is None:
            return self._control
        if self._control:
            self._control.close()
        self._control, theirs = socket.socketpair()
        with theirs:
            code = loader_of("triode.actors.supervisor") + _RUN_HOST
            argv = [os.path.realpath(sys.executable), "-IS", "-c", code]
            self._process = start_process(argv, stdin=theirs, env=None)
        return self._control


class UnsandboxedProcess:
    """A program of the user's, such as an MCP server, that runs outside the sandbox."""

    def __init__(self, supervisor: Supervisor, stdin: Pipe, stdout: Pipe, stderr: Pipe) -> None:
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        self.exited, self.all_exited = trio.Event(), trio.Event()
        self._supervisor = supervisor
        self._running = trio.CancelScope()

    @property
    def status(self) -> int:
        return self._supervisor.status

    async def supervise(self) -> None:
        """Ends with the program's last process, or after `stop`. It ignores cancellation."""
        with trio.CancelScope(shield=True):
            with self._running:
                await self._supervisor.wait_for_exit()
                self.exited.set()
                await self._supervisor.wait_for_all(math.inf)
            await self._supervisor.kill(_AFTER_SIGTERM, _AFTER_SIGKILL)
        self.exited.set()
        self.all_exited.set()

    async def stop(self, patience: float) -> None:
        """It ignores cancellation."""
        self.stdin.close()
        with trio.move_on_after(patience, shield=True):
            await self.exited.wait()
        self._running.cancel()


@asynccontextmanager
async def open_unsandboxed(
    supervisor_host: SupervisorHost,
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: Path,
    patience: float = 0,
    umask: int | None = None,
) -> AsyncIterator[UnsandboxedProcess]:
    """Run a program. On exit its input is closed, and after `patience` seconds it is killed."""
    argv = [find_program(argv[0], env, cwd), *argv[1:]]
    with ExitStack() as ours:
        with ExitStack() as theirs:
            streams, passed = [], {}
            for number in range(3):
                stream, passed[number] = child_pipe(child_writes=number > 0)
                theirs.callback(os.close, passed[number])
                streams.append(ours.enter_context(closing(stream)))
            supervisor = ours.enter_context(closing(await supervisor_host.new_supervisor()))
            await supervisor.start(
                Invocation(argv=argv, env=dict(env), cwd=cwd, fds=passed, umask=umask)
            )
        process = UnsandboxedProcess(supervisor, *streams)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(process.supervise)
            try:
                yield process
            finally:
                await process.stop(patience)


def _try_to_send(control: socket.socket, end: socket.socket) -> bool:
    with suppress(BlockingIOError):
        return bool(control.sendmsg([b"."], _rights([end.fileno()]), socket.MSG_DONTWAIT))
    return False


def _joined(env: dict[str, str]) -> bytes:
    if "\0" in "".join(entries := [*map("=".join, env.items())]):
        name = next(entry for entry in entries if "\0" in entry).partition("=")[0]
        raise TriodeError(f"The variable {name!r} holds a NUL character.")
    return os.fsencode("\0".join(entries))


def _decoded(path: str) -> str:
    return os.fsdecode(bytes.fromhex(path))


def _rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds).tobytes())] if fds else []


def find_program(name: str, env: Mapping[str, str], cwd: Path) -> str:
    if not cwd.is_dir():
        raise TriodeError(f"its folder {cwd} does not exist")
    if (found := which(name, folders_on_path(env), cwd)) is None:
        raise TriodeError(f"there is no program {name!r}{' on PATH' * (not os.path.dirname(name))}")
    return str(Path(found))
