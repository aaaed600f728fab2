"""Runs a hook in the session's sandbox, with an input and a standard error of its own."""

import os
import re
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace
from trio.lowlevel import FdStream

from triode.actors.extensions.hooks.launcher import Ended, Launcher, collect, feed, text_of
from triode.actors.faults import start_contained
from triode.actors.sandbox import Cage, Command
from triode.actors.sandbox.denials import explain_denial
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions

if TYPE_CHECKING:
    from triode.actors.sandbox.cage import WaitingShell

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

    def __init__(self, cage: Cage, launcher: Launcher, nursery: trio.Nursery) -> None:
        self._cage = cage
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
                process = await self._cage.spawn(pipes.attached(command), permissions, pipes.shell)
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
            pipes.shell = await self._cage.start_ahead(pipes.attached(command), permissions)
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
