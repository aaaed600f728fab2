"""Starts a hook's process, in the sandbox or outside it, and collects a bounded output."""

import os
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.sandbox import Command, Process, Sandbox
from triode.actors.sandbox.backends import NoSandbox
from triode.actors.sandbox.denials import explain_denial
from triode.actors.sandbox.supervisor import SupervisorHost, UnsandboxedProcess, open_unsandboxed
from triode.actors.system.channels import Reply
from triode.actors.system.faults import contained
from triode.actors.system.spawn import child_pipe
from triode.actors.tools.capture import Capture
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import MAX_SHUTDOWN_SECONDS
from triode.pipeline.hooks.verdict import MAX_TEXT_BYTES
from triode.pipeline.policy.permissions import Permissions

_MAX_OUTPUT_BYTES = 2**20
_EXCERPT_BYTES = MAX_TEXT_BYTES // 2  # What is kept of a larger output.
# How long to read on after a hook exits, since a process that it started may hold its pipes open.
_DRAIN_SECONDS = 0.2
# How notifiers, sound players and loggers fail where `explain_denial` can name no path or host.
_ACCESS_ERROR = (
    r"(?im)^.*(permission denied|not permitted|connection refused|could not connect|d-?bus"
    r"|open display|/dev/tty).*$"
)
NOT_STARTED = "No sandbox could be started for it."


class ProcessSpec(Struct, frozen=True):
    """How to run a hook outside the sandbox."""

    argv: Sequence[str]
    env: dict[str, str]
    cwd: Path
    stdin: bytes
    seconds: float
    umask: int | None = None


class HookResult(Struct, frozen=True):
    """How a hook's process ended."""

    status: int
    stdout: str
    stderr: str
    blocked: str | None = None  # What the sandbox seems to have kept it from doing.
    failed_by_sandbox: bool = False  # Its status of 2 comes from that, and is no objection.
    # From the sandbox, such as that it has restored a protected file.
    warnings: tuple[str, ...] = ()


class Launcher:
    """Runs hooks outside the sandbox, and owns the tasks of hooks that no turn waits for.

    Cancelling `run` kills the hook. Once it has exited, its children last until the session ends.
    """

    def __init__(
        self, supervisor_host: SupervisorHost, output_dir: Callable[[], Path], nursery: trio.Nursery
    ) -> None:
        self._supervisor_host = supervisor_host
        self.output_dir = output_dir
        self._nursery = nursery
        self._tasks: set[trio.Event] = set()

    async def run(self, spec: ProcessSpec) -> HookResult:
        """Raises if it cannot start or takes too long."""
        reply, scope = Reply[HookResult](), trio.CancelScope()
        self._nursery.start_soon(self._run_process, spec, reply, scope)
        try:
            with trio.move_on_after(spec.seconds):
                return await reply.wait()
            raise TriodeError(f"it timed out after {spec.seconds:g} s.")
        finally:
            if not reply.answered:
                scope.cancel()

    def in_background(self, task: Callable[[], Awaitable[object]]) -> None:
        async def run_task() -> None:
            async with contained("A hook"):
                await task()
            self._tasks.remove(done)
            done.set()

        self._tasks.add(done := trio.Event())
        self._nursery.start_soon(run_task)

    async def finish(self) -> None:
        """Gives the background tasks a short time to end."""
        with trio.move_on_after(MAX_SHUTDOWN_SECONDS):
            while self._tasks:
                await next(iter(self._tasks)).wait()

    async def _run_process(
        self, spec: ProcessSpec, reply: Reply[HookResult], scope: trio.CancelScope
    ) -> None:
        with scope, reply.catching():
            async with open_unsandboxed(
                self._supervisor_host, spec.argv, spec.env, spec.cwd, umask=spec.umask
            ) as program:
                reply.send(await self._communicate(program, spec.stdin))
                await program.all_exited.wait()

    async def _communicate(self, program: UnsandboxedProcess, stdin: bytes) -> HookResult:
        with closing(self.capture()) as stdout, closing(self.capture()) as stderr:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_feed, program.stdin, stdin)
                nursery.start_soon(_collect, program.stdout, stdout)
                nursery.start_soon(_collect, program.stderr, stderr)
                await program.exited.wait()
                nursery.cancel_scope.relative_deadline = _DRAIN_SECONDS
            return HookResult(program.status, _text_of(stdout), _text_of(stderr))

    def capture(self) -> Capture:
        return Capture(_MAX_OUTPUT_BYTES, self.output_dir)


class SandboxedLauncher:
    """Runs hooks in the session's sandbox. Cancelling `run` kills the hook and its children."""

    def __init__(self, sandbox: Sandbox, launcher: Launcher) -> None:
        self._sandbox = sandbox
        self._launcher = launcher

    async def run(
        self,
        command: Command,
        permissions: Permissions,
        stdin: bytes,
        on_start: Callable[[Process], None],
    ) -> HookResult:
        with (
            closing(_Pipes()) as pipes,
            closing(self._launcher.capture()) as stdout,
            closing(self._launcher.capture()) as stderr,
        ):
            try:
                process = await self._sandbox.spawn(pipes.attached(command), permissions)
            except NoSandbox as error:  # No other failure to start is a reason to leave it.
                return HookResult(1, "", str(error), blocked=NOT_STARTED)
            on_start(process)
            pipes.theirs.close()
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_feed, pipes.stdin, stdin)
                    nursery.start_soon(_collect, pipes.stderr, stderr)
                    while data := await process.receive_some():
                        stdout.add(data)
                    nursery.cancel_scope.cancel()
                # Every writer is dead, so what is left can be read without waiting.
                if sys.platform == "win32":
                    await _collect(pipes.stderr, stderr)
                else:
                    with suppress(BlockingIOError):
                        while data := os.read(pipes.stderr.fileno(), 2**16):
                            stderr.add(data)
                result = HookResult(await process.wait(), _text_of(stdout), _text_of(stderr))
            finally:
                await process.aclose()
        blocked = _what_was_blocked(result, command, permissions, process.blocked_hosts)
        misleads = result.status == 2 and _is_sandbox_error(result.stderr, command, permissions)
        return replace(
            result, blocked=blocked, failed_by_sandbox=misleads, warnings=tuple(process.warnings)
        )

    def output_dir(self) -> Path:
        """A folder of the user's own session that no command can write."""
        return self._sandbox.output_dir


class _Pipes:
    """A standard input and error for a sandboxed hook. Commands have no separate ones."""

    def __init__(self) -> None:
        with ExitStack() as theirs, ExitStack() as ours:
            stdin, their_stdin = child_pipe(child_writes=False)
            theirs.callback(os.close, their_stdin)
            self.stdin = ours.enter_context(closing(stdin))
            stderr, their_stderr = child_pipe(child_writes=True)
            theirs.callback(os.close, their_stderr)
            self.stderr = ours.enter_context(closing(stderr))
            self.theirs, self._ours = theirs.pop_all(), ours.pop_all()
        self._fds = (their_stdin, their_stderr)

    def attached(self, command: Command) -> Command:
        if sys.platform == "win32":
            return replace(command, streams={0: self._fds[0], 2: self._fds[1]})
        redirect = "exec </dev/fd/{} 2>/dev/fd/{}".format(*self._fds)
        return replace(command, script=f"{redirect}\n{command.script}", pass_fds=self._fds)

    def close(self) -> None:
        self.theirs.close()
        self._ours.close()


async def _feed(stream: trio.abc.SendStream, data: bytes) -> None:
    async with stream:
        with suppress(trio.BrokenResourceError):  # A hook need not read it.
            await stream.send_all(data)


async def _collect(stream: trio.abc.ReceiveStream, capture: Capture) -> None:
    async for data in stream:
        capture.add(bytes(data))


def _text_of(capture: Capture) -> str:
    whole = capture.size <= _MAX_OUTPUT_BYTES
    return capture.take(_MAX_OUTPUT_BYTES if whole else _EXCERPT_BYTES)


def _is_sandbox_error(stderr: str, command: Command, permissions: Permissions) -> bool:
    """Whether a hook printed nothing but its own programs' errors at what the sandbox refused.

    dash exits with 2 when a redirection fails, and so does Python when it cannot open its script.
    A hook that means to object gives a reason too, such as the output of failing tests.
    """
    named = re.findall(r"[\w.+-]+", command.script)

    def is_refusal(line: str) -> bool:
        program = line.partition(": ")[0]
        is_own = os.path.basename(program) in named or (
            "/" in program and "\0" not in program and os.access(command.cwd / program, os.X_OK)
        )
        return is_own and explain_denial(line, 1, command.cwd, permissions) is not None

    lines = stderr.strip().splitlines()
    return bool(lines) and all(map(is_refusal, lines))


def _what_was_blocked(
    result: HookResult, command: Command, permissions: Permissions, hosts: list[str]
) -> str | None:
    # Hooks often end in `|| true`, so standard error counts whatever the status is.
    output = (f"{result.stdout}\n" if result.status else "") + result.stderr
    if not (output or hosts):
        return None
    if denial := explain_denial(output, 1, command.cwd, permissions, hosts):
        return denial.message.partition(". ")[0].rstrip(".") + "."  # The rest advises the model.
    # With status 2, such words may be a guard's own reason.
    if result.status != 2 and (found := re.search(_ACCESS_ERROR, result.stderr[-2000:])):
        return f"The sandbox may be why it output: {found[0][:200].rstrip('.')}."
    return None
