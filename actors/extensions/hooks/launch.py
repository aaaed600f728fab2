"""Runs one session's hooks outside the sandbox, in flat memory whatever they print."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec import Struct
from msgspec.structs import replace
from trio.lowlevel import FdStream

from triode.actors.sandbox import Command, Sandbox
from triode.actors.sandbox.denials import explain_denial
from triode.actors.sandbox.supervisor import SupervisorHost, UnsandboxedProcess, open_unsandboxed
from triode.actors.system.channels import Reply
from triode.actors.system.faults import contained, start_contained
from triode.actors.tools.jobs import Capture
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import MAX_SHUTDOWN_SECONDS
from triode.pipeline.hooks.verdict import MAX_TEXT_BYTES
from triode.pipeline.policy.permissions import Permissions

if TYPE_CHECKING:
    from triode.actors.sandbox.sandbox import WaitingShell


# MERGED actors/extensions/hooks/launcher: Runs one session's hooks outside the sandbox, in flat memory whatever they print.
_MAX_ANSWER_BYTES = 2**20
_SHOWN_OF_A_FLOOD = MAX_TEXT_BYTES // 2
# For the last output of a hook that has left something behind which holds its pipes.
_DRAIN = 0.2


class Order(Struct, frozen=True):
    argv: Sequence[str]
    env: dict[str, str]
    cwd: Path
    stdin: bytes
    seconds: float
    umask: int | None = None


class Ended(Struct, frozen=True):
    status: int
    stdout: str
    stderr: str
    # What the sandbox kept it from doing, and what it had to put back.
    blocked: str | None = None
    warnings: tuple[str, ...] = ()


class Launcher:
    def __init__(
        self, supervisor_host: SupervisorHost, output_dir: Callable[[], Path], nursery: trio.Nursery
    ) -> None:
        self._supervisor_host = supervisor_host
        self.output_dir = output_dir
        self._nursery = nursery
        self._tasks: set[trio.Event] = set()

    async def run(self, order: Order) -> Ended:
        """Raises if it cannot start or takes too long. What it leaves lasts for the session."""
        reply, scope = Reply[Ended](), trio.CancelScope()
        self._nursery.start_soon(self._own, order, reply, scope)
        try:
            with trio.move_on_after(order.seconds):
                return await reply.wait()
            raise TriodeError(f"it timed out after {order.seconds:g} s.")
        finally:
            if not reply.answered:
                scope.cancel()

    def in_background(self, task: Callable[[], Awaitable[object]]) -> None:
        async def carry_out() -> None:
            async with contained("A hook"):
                await task()
            self._tasks.remove(done)
            done.set()

        self._tasks.add(done := trio.Event())
        self._nursery.start_soon(carry_out)

    async def finish(self) -> None:
        with trio.move_on_after(MAX_SHUTDOWN_SECONDS):
            while self._tasks:
                await next(iter(self._tasks)).wait()

    async def _own(self, order: Order, reply: Reply[Ended], scope: trio.CancelScope) -> None:
        with scope, reply.catching():
            async with open_unsandboxed(
                self._supervisor_host, order.argv, order.env, order.cwd, umask=order.umask
            ) as program:
                reply.send(await self._converse(program, order.stdin))
                await program.all_exited.wait()

    async def _converse(self, program: UnsandboxedProcess, stdin: bytes) -> Ended:
        with closing(self.capture()) as stdout, closing(self.capture()) as stderr:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(feed, program.stdin, stdin)
                nursery.start_soon(collect, program.stdout, stdout)
                nursery.start_soon(collect, program.stderr, stderr)
                await program.exited.wait()
                nursery.cancel_scope.relative_deadline = _DRAIN
            return Ended(program.status, text_of(stdout), text_of(stderr))

    def capture(self) -> Capture:
        return Capture(_MAX_ANSWER_BYTES, self.output_dir)


async def feed(stream: trio.abc.SendStream, data: bytes) -> None:
    async with stream:
        with suppress(trio.BrokenResourceError):  # A hook need not read it.
            await stream.send_all(data)


async def collect(stream: trio.abc.ReceiveStream, capture: Capture) -> None:
    async for data in stream:
        capture.add(bytes(data))


def text_of(capture: Capture) -> str:
    whole = capture.size <= _MAX_ANSWER_BYTES
    return capture.take(_MAX_ANSWER_BYTES if whole else _SHOWN_OF_A_FLOOD)


# MERGED actors/extensions/hooks/sandboxed: Runs a hook in the session's sandbox, with an input and a standard error of its own.
_MOST_WAITING = 4
# How notifiers, sound players and loggers fail where `explain_denial` can name no path or host.
_OUT_OF_REACH = (
    r"(?im)^.*(permission denied|not permitted|connection refused|could not connect|d-?bus"
    r"|open display|/dev/tty).*$"
)


class _Pipes:
    def __init__(self) -> None:
        with ExitStack() as theirs, ExitStack() as ours:
            their_stdin, stdin = os.pipe()
            theirs.callback(os.close, their_stdin)
            self.stdin = ours.enter_context(closing(FdStream(stdin)))
            stderr, their_stderr = os.pipe()
            theirs.callback(os.close, their_stderr)
            self.stderr = ours.enter_context(closing(FdStream(stderr)))
            self.theirs, self._ours = theirs.pop_all(), ours.pop_all()
        self._fds = (their_stdin, their_stderr)
        self.shell: WaitingShell | None = None

    def attached(self, command: Command) -> Command:
        redirect = "exec </dev/fd/{} 2>/dev/fd/{}".format(*self._fds)
        return replace(command, script=f"{redirect}\n{command.script}", pass_fds=self._fds)

    def close(self) -> None:
        if self.shell:
            self.shell.process.stop()
        self.theirs.close()
        self._ours.close()


class SandboxedLauncher:
    """A hook that ran in this turn gets its next sandbox started while the model writes."""

    def __init__(self, sandbox: Sandbox, launcher: Launcher, nursery: trio.Nursery) -> None:
        self._sandbox = sandbox
        self._launcher = launcher
        self._nursery = nursery
        self._expected: dict[str, tuple[Command, Permissions]] = {}
        self._waiting: dict[str, _Pipes] = {}

    async def run(
        self, command: Command, permissions: Permissions, stdin: bytes, recurs_as: str | None
    ) -> Ended:
        if recurs_as and (recurs_as in self._expected or len(self._expected) < _MOST_WAITING):
            self._expected[recurs_as] = command, permissions
        waiting = self._waiting.pop(recurs_as or "", None)
        with (
            closing(waiting or _Pipes()) as pipes,
            closing(self._launcher.capture()) as stdout,
            closing(self._launcher.capture()) as stderr,
        ):
            try:
                process = await self._sandbox.spawn(
                    pipes.attached(command), permissions, pipes.shell
                )
            except TriodeError as error:
                return Ended(1, "", str(error), blocked="No sandbox could be started for it.")
            pipes.theirs.close()
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(feed, pipes.stdin, stdin)
                    nursery.start_soon(collect, pipes.stderr, stderr)
                    while data := await process.receive_some():
                        stdout.add(data)
                    nursery.cancel_scope.cancel()
                # Every writer is dead, but the pipe would end only once the sandbox is taken down.
                with suppress(BlockingIOError):
                    while data := os.read(pipes.stderr.fileno(), 2**16):
                        stderr.add(data)
                ended = Ended(await process.wait(), text_of(stdout), text_of(stderr))
            finally:
                await process.aclose()
        blocked = _what_was_blocked(ended, command, permissions, process.blocked_hosts)
        return replace(ended, blocked=blocked, warnings=tuple(process.warnings))

    def output_dir(self) -> Path:
        """A folder of the user's own session that no command can write."""
        return self._sandbox.output_dir

    def prepare(self) -> None:
        for key in self._expected.keys() - self._waiting.keys():
            start = partial(self._start_ahead, key, *self._expected[key])
            start_contained(self._nursery, "Starting a hook's sandbox", start)

    def rest(self) -> None:
        self._expected.clear()
        while self._waiting:
            self._waiting.popitem()[1].close()

    async def _start_ahead(self, key: str, command: Command, permissions: Permissions) -> None:
        # The hook itself will meet the same failure, and report it.
        with suppress(TriodeError, OSError), ExitStack() as unwanted:
            pipes = unwanted.enter_context(closing(_Pipes()))
            pipes.shell = await self._sandbox.start_ahead(pipes.attached(command), permissions)
            if key in self._expected and self._waiting.setdefault(key, pipes) is pipes:
                unwanted.pop_all()


def _what_was_blocked(
    ended: Ended, command: Command, permissions: Permissions, hosts: list[str]
) -> str | None:
    # Hooks often end in `|| true`, so standard error counts whatever the status is.
    said = (f"{ended.stdout}\n" if ended.status else "") + ended.stderr
    if not (said or hosts):
        return None
    if denial := explain_denial(said, 1, command.cwd, permissions, hosts):
        return denial.message.partition(". ")[0].rstrip(".") + "."  # The rest is for a model.
    # With status 2, such words may be a guard's own reason.
    if ended.status != 2 and (found := re.search(_OUT_OF_REACH, ended.stderr[-2000:])):
        return f"The sandbox may be why it said: {found[0][:200].rstrip('.')}."
    return None
