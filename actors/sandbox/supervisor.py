"""triode's end of the supervisors, which actors/supervisor explains.

Killing a process group is not enough to end a command, since a child can leave the group, and a
triode that was itself killed can clean up nothing. So every program runs under a supervisor:
commands in and outside the sandbox, hooks and MCP servers.
"""

import os
import shutil
import socket
import subprocess
import sys
from array import array
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from signal import SIGKILL, SIGTERM, Signals

import trio
from msgspec import Struct
from trio.lowlevel import FdStream

from triode.actors.supervisor import messages
from triode.actors.supervisor.messages import Confinement
from triode.actors.system.installation import loader_of
from triode.actors.system.spawn import reap, start_process
from triode.pipeline.errors import TriodeError

_START_SECONDS = 60
_AFTER_SIGTERM, _AFTER_SIGKILL = 0.25, 1
_UNCONFINED = Confinement()
_RUN_HOST = "from triode.actors.supervisor.host import main; main()"


class Invocation(Struct, frozen=True, kw_only=True):
    """A program to start, with all that it inherits."""

    argv: list[str]
    env: dict[str, str]
    cwd: Path
    fds: dict[int, int]  # By the number under which the program finds each.
    tty: bool = False
    umask: int | None = None  # By default, this process's.
    journal: Path | None = None
    saves_content: bool = False  # In the journal.


class NotStarted(TriodeError):
    """The supervisor ended before it had started the program."""


class Supervisor:
    """One supervisor, and the state of the command that it runs or ran last.

    Closing it kills that command's processes. After `all_exited` it can run another command.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.exited = trio.Event()
        self.all_exited = trio.Event()  # What the program started has ended too.
        self.status = 128 + SIGKILL
        self.errors: list[str] = []
        self.refused: list[Path] = []
        self.is_idle = True
        self._socket = trio.socket.from_stdlib_socket(connection)
        self._unread = b""

    async def start(self, invocation: Invocation) -> None:
        """Call `follow` next. If this raises, close the supervisor."""
        self.exited, self.all_exited, self.is_idle = trio.Event(), trio.Event(), False
        self.status, self.errors, self.refused = 128 + SIGKILL, [], []
        journal = invocation.journal
        run = messages.Run(
            argv=[os.fsencode(word) for word in invocation.argv],
            env={os.fsencode(name): os.fsencode(value) for name, value in invocation.env.items()},
            cwd=os.fsencode(invocation.cwd),
            umask=invocation.umask,
            fd_numbers=tuple(invocation.fds),
            tty=invocation.tty,
            journal=(os.fsencode(journal), invocation.saves_content) if journal else None,
        )
        reasons = []
        with trio.move_on_after(_START_SECONDS):
            await self.send(run, list(invocation.fds.values()))
            while (line := await self._read_line()) is not None:
                if line == "started":
                    return
                reasons.append(line)
            raise NotStarted(" ".join(reasons) or "it was stopped")
        raise NotStarted(f"it took over {_START_SECONDS} seconds")

    async def follow(self) -> None:
        """Reads the reports until the command's last process has ended, or the supervisor has."""
        while not self.is_idle and (line := await self._read_line()) is not None:
            self._handle_report(line)
        self.exited.set()
        self.all_exited.set()

    async def signal(self, number: Signals) -> None:
        await self.send(messages.Signal(number.value))

    async def kill(self, grace: float, timeout: float) -> None:
        """Sends SIGTERM, then SIGKILL after `grace` seconds, then waits up to `timeout`."""
        for number, seconds in ((SIGTERM, grace), (SIGKILL, timeout)):
            if not self.all_exited.is_set():
                with trio.move_on_after(seconds):
                    await self.signal(number)
                    await self.all_exited.wait()

    async def send(self, message: messages.Message, fds: Sequence[int] = ()) -> None:
        """If the supervisor is gone, the next read says so."""
        data = messages.encode(message)
        with suppress(ConnectionError):
            sent = await self._socket.sendmsg([data], _rights(fds))
            while sent < len(data):
                sent += await self._socket.send(data[sent:])

    def close(self) -> None:
        self.is_idle = False
        self._socket.close()

    def _handle_report(self, line: str) -> None:
        match line.split():
            case ["refused", path]:
                self.refused.append(Path(os.fsdecode(bytes.fromhex(path))))
            case ["exit", status] if status.isdecimal():
                self.status = int(status)
                self.exited.set()
            case ["alone"]:
                self.is_idle = True
            case _:
                self.errors.append(line)

    async def _read_line(self) -> str | None:
        while b"\n" not in self._unread:
            try:
                data = await self._socket.recv(4096)
            except ConnectionError:
                return None
            if not data:
                return None
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")


class SupervisorHost:
    """Our end of the host process, which starts when it is needed. `Sandboxes` owns it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._sending = trio.Lock()
        self._sockets: list[socket.socket | trio.socket.SocketType] = []

    async def new_supervisor(
        self, confinement: Confinement = _UNCONFINED, fds: Sequence[int] = ()
    ) -> Supervisor:
        """It enters the sandbox in the background. If that fails, its first `start` says why."""
        supervisor = Supervisor(await self.fork())
        self._sockets.append(supervisor._socket)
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
            async with self._sending:
                await trio.lowlevel.wait_writable(control := self._connection())
                control.sendmsg([b"."], _rights([theirs.fileno()]))
            on_failure.pop_all()
        self._sockets = [*(each for each in self._sockets if each.fileno() >= 0), ours]
        return ours

    async def stop_if_unused(self) -> None:
        if not self._sending.locked() and all(each.fileno() < 0 for each in self._sockets):
            await self.aclose()

    async def aclose(self) -> None:
        process, control, self._process, self._control = self._process, self._control, None, None
        if process and control:
            control.close()
            with trio.CancelScope(shield=True):
                await reap(process, 3)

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

    def __init__(
        self, supervisor: Supervisor, stdin: FdStream, stdout: FdStream, stderr: FdStream
    ) -> None:
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        self.exited, self.all_exited = supervisor.exited, supervisor.all_exited
        self._supervisor = supervisor

    @property
    def status(self) -> int:
        return self._supervisor.status

    async def supervise(self, scope: trio.CancelScope) -> None:
        with scope:
            await self._supervisor.follow()

    async def stop(self, patience: float) -> None:
        self.stdin.close()
        with trio.move_on_after(patience):
            await self.exited.wait()
        await self._supervisor.kill(_AFTER_SIGTERM, _AFTER_SIGKILL)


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
    argv = [_find_program(argv[0], env, cwd), *argv[1:]]
    with ExitStack() as ours:
        with ExitStack() as theirs:
            (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (
                os.pipe() for _ in range(3)
            )
            for fd in (stdin, stdout, stderr):
                theirs.callback(os.close, fd)
            fds = (to_stdin, from_stdout, from_stderr)
            streams = [ours.enter_context(closing(FdStream(fd))) for fd in fds]
            supervisor = ours.enter_context(closing(await supervisor_host.new_supervisor()))
            passed = {0: stdin, 1: stdout, 2: stderr}
            await supervisor.start(
                Invocation(argv=argv, env=dict(env), cwd=cwd, fds=passed, umask=umask)
            )
        process = UnsandboxedProcess(supervisor, *streams)
        supervising = trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(process.supervise, supervising)
            try:
                yield process
            finally:
                with trio.CancelScope(shield=True):
                    await process.stop(patience)
                supervising.cancel()


def _rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds).tobytes())] if fds else []


def _find_program(name: str, env: Mapping[str, str], cwd: Path) -> str:
    if not cwd.is_dir():
        raise TriodeError(f"its folder {cwd} does not exist")
    folders = [entry for entry in env.get("PATH", os.defpath).split(":") if entry.startswith("/")]
    found = shutil.which(cwd / name if "/" in name else name, path=":".join(folders))
    if found is None:
        raise TriodeError(f"there is no program {name!r}{'' if '/' in name else ' on PATH'}")
    return str(found)
