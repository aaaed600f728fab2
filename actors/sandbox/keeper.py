"""Commands without a process namespace run under the keeper, which outlives a killed triode."""

import marshal
import os
import socket
import subprocess
import sys
from array import array
from contextlib import suppress
from pathlib import Path
from signal import Signals

import trio

from triode.actors.installation import script_arguments
from triode.actors.sandbox.backend import Invocation, ProcessTree, stream_pair
from triode.actors.sandbox.programs import launch, reap


class Keeper:
    """One small process for all sessions, started when first needed."""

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
        order = (
            [os.fsencode(word) for word in invocation.argv],
            {os.fsencode(name): os.fsencode(value) for name, value in invocation.env.items()},
            os.fsencode(invocation.cwd),
            invocation.umask,
            tuple(passed),
            calls,
        )
        message = marshal.dumps(order)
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
        return _Kept(report)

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
        program = Path(__file__).with_name("keeper_main.py")
        with theirs:
            argv = [os.path.realpath(sys.executable), "-IS", *script_arguments(program)]
            self._process = launch(argv, stdin=theirs, env=None)
        return self._control


class _Kept:
    """Each byte that its supervisor reads is a signal to pass on; the end of them is SIGKILL."""

    def __init__(self, report: trio.SocketStream) -> None:
        self.report = report

    async def signal(self, number: Signals) -> None:
        with suppress(OSError):
            await self.report.socket.send(bytes([number]))

    async def aclose(self) -> None:
        await self.report.aclose()
