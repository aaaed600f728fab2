"""Runs programs under a supervisor process, so that none of their children outlives triode.

Killing a process group is not enough, since a child can leave the group, and a triode that was
itself killed can clean up nothing. Bubblewrap solves both with a process namespace. Everything else
comes here: Landlock, Seatbelt, commands with full access, MCP servers and unsandboxed hooks.

    triode -- control socket --> host (supervisor_main.py), one for all sessions
                                   `- supervisor, forked for each program
                                        `- the program and its descendants

The host exists because forking a small process is much faster than starting Python. To start a
program, triode passes the host some descriptors: a new report socket, the program's streams, and
perhaps a Landlock ruleset. The host forks a supervisor, which reads the arguments and environment
from the report socket. From then on, the supervisor writes the lines that `backend.py` describes,
and each byte that triode writes is the number of a signal to pass on.

On Linux the supervisor is a subreaper, so it adopts orphans and can find every descendant. When
the report socket closes, as it does even if triode is killed, it kills them. If a supervisor is
killed, its processes fall to the host, which kills them. A host that died is started again.
"""

import marshal
import os
import shutil
import socket
import subprocess
import sys
from array import array
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from signal import Signals

import trio
from trio.lowlevel import FdStream

from triode.actors.sandbox.backend import Invocation, ProcessTree, stream_pair
from triode.actors.sandbox.process import TreeMonitor
from triode.actors.system.installation import script_arguments
from triode.actors.system.spawn import reap, start_process
from triode.pipeline.errors import TriodeError

_AFTER_SIGTERM, _AFTER_SIGKILL = 0.25, 1


class SupervisorHost:
    """Our end of the host process, which starts when first needed. `Sandboxes` owns it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._control: trio.SocketStream | None = None

    async def start(
        self, invocation: Invocation, ruleset: int | None = None, calls: bytes = b""
    ) -> ProcessTree:
        """With a Landlock `ruleset` and a filter of `calls`, the program is confined by them."""
        passed = {fd: fd for fd in invocation.passed} | (
            {2: invocation.errors} if invocation.errors else {}
        )
        request = (
            [os.fsencode(word) for word in invocation.argv],
            {os.fsencode(name): os.fsencode(value) for name, value in invocation.env.items()},
            os.fsencode(invocation.cwd),
            invocation.umask,
            tuple(passed),
            calls,
        )
        message = marshal.dumps(request)
        report, reporter = stream_pair()
        try:
            with reporter:
                fds = [reporter.fileno(), invocation.stdin, invocation.output, *passed.values()]
                await self._send(fds if ruleset is None else [*fds, ruleset])
            with suppress(trio.BrokenResourceError):
                await report.send_all(len(message).to_bytes(8) + message)
        except BaseException:
            report.socket.close()
            raise
        return _HostedTree(report)

    async def aclose(self) -> None:
        if self._process and self._control:
            self._control.socket.close()
            await reap(self._process, 3)

    async def _send(self, fds: list[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds).tobytes())]
        while True:
            # Many tasks send here, and trio lets only one wait on a socket.
            with suppress(trio.BusyResourceError):
                await self._connection().socket.sendmsg([b"."], rights)
                return
            await trio.sleep(0.005)

    def _connection(self) -> trio.SocketStream:
        if self._control and self._process and self._process.poll() is None:
            return self._control
        if self._control:
            self._control.socket.close()
        self._control, theirs = stream_pair()
        program = Path(__file__).with_name("supervisor_main.py")
        with theirs:
            argv = [os.path.realpath(sys.executable), "-IS", *script_arguments(program)]
            self._process = start_process(argv, stdin=theirs, env=None)
        return self._control


class UnsandboxedProcess(TreeMonitor):
    """A program of the user's, such as an MCP server, that runs outside the sandbox."""

    def __init__(
        self, tree: ProcessTree, stdin: FdStream, stdout: FdStream, stderr: FdStream
    ) -> None:
        super().__init__(tree)
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr

    async def supervise(self, scope: trio.CancelScope) -> None:
        with scope:
            await self.read_reports()

    async def stop(self, patience: float) -> None:
        self.stdin.close()
        with trio.move_on_after(patience):
            await self.exited.wait()
        await self.kill(_AFTER_SIGTERM, _AFTER_SIGKILL)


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
            invocation = Invocation(
                argv=argv,
                env=dict(env),
                cwd=cwd,
                stdin=stdin,
                output=stdout,
                errors=stderr,
                passed=(),
                tty=False,
                umask=umask,
            )
            tree = await supervisor_host.start(invocation)
        ours.callback(tree.report.socket.close)
        process, supervising = UnsandboxedProcess(tree, *streams), trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(process.supervise, supervising)
            try:
                yield process
            finally:
                with trio.CancelScope(shield=True):
                    await process.stop(patience)
                supervising.cancel()


class _HostedTree:
    """The `ProcessTree` of a supervisor that the host forked. Closing it kills the tree."""

    def __init__(self, report: trio.SocketStream) -> None:
        self.report = report

    async def signal(self, number: Signals) -> None:
        with suppress(OSError):
            await self.report.socket.send(bytes([number]))

    async def aclose(self) -> None:
        await self.report.aclose()


def _find_program(name: str, env: Mapping[str, str], cwd: Path) -> str:
    if not cwd.is_dir():
        raise TriodeError(f"its folder {cwd} does not exist")
    folders = [entry for entry in env.get("PATH", os.defpath).split(":") if entry.startswith("/")]
    found = shutil.which(cwd / name if "/" in name else name, path=":".join(folders))
    if found is None:
        raise TriodeError(f"there is no program {name!r}{'' if '/' in name else ' on PATH'}")
    return str(found)
