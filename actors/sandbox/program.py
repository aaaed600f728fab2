"""Runs one program in a sandbox of its own, as the protocol's `command/exec` asks."""

import math
import os
import re
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

import trio

from triode.actors.sandbox.backends import Sandboxes
from triode.actors.sandbox.denials import denial_of
from triode.actors.sandbox.grants import granting
from triode.actors.sandbox.process import Process
from triode.actors.sandbox.sandbox import Command, open_sandbox
from triode.actors.system.spawn import Pipe, child_pipe
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.output import HeadAndTail
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.protocol.commands import (
    TIMED_OUT,
    CommandExec,
    CommandOutput,
    CommandResult,
    Stream,
    TerminalSize,
)


class Program:
    """A program with separate stdout and stderr. Cancelling `run` kills all its processes."""

    def __init__(
        self, request: CommandExec, emit: Callable[[CommandOutput], Awaitable[None]]
    ) -> None:
        self._request = request
        self._emit = emit
        self._cap = sys.maxsize if request.disable_output_cap else max(request.output_bytes_cap, 2)
        self._streams = request.tty or request.stream_stdout_stderr
        self._sizes = {"stdout": 0, "stderr": 0}
        self._kept = {stream: HeadAndTail(self._cap) for stream in self._sizes}
        self._running = trio.CancelScope()
        self._process: Process | None = None
        self._stdin: Pipe | None = None
        self._writing = trio.StrictFIFOLock()
        self._started = trio.Event()
        if request.process_id is None and (self._streams or request.stream_stdin):
            raise ProtocolError("a terminal or a stream needs a processId")

    async def run(self, sandboxes: Sandboxes, settings: Settings) -> CommandResult:
        request = self._request
        seconds = math.inf if request.disable_timeout else max(request.timeout_ms, 0) / 1000
        with ExitStack() as ours, ExitStack() as theirs:
            ours.callback(self._started.set)
            command, stderr = self._connect_streams(settings, ours, theirs)
            async with (
                open_sandbox(sandboxes, settings.caller, "") as sandbox,
                trio.open_nursery() as readers,
            ):
                sandbox.configure(settings)
                permissions = granting(sandbox.permissions(settings), request.granted_paths)
                process = self._process = await sandbox.spawn(command, permissions)
                theirs.close()
                self._started.set()
                readers.start_soon(self._read, "stdout", process.receive_some)
                readers.start_soon(self._read, "stderr", stderr.receive_some)
                with self._running, trio.move_on_after(seconds) as limit:
                    await process.wait()
                await process.aclose()
        for note in process.notes_for_user:
            await self._add_output("stderr", f"triode: {note}\n".encode(errors="replace"))
        code = TIMED_OUT if limit.cancelled_caught else await process.wait()
        stdout, errors = (kept.text(self._cap) for kept in self._kept.values())
        if not code or limit.cancelled_caught:
            return CommandResult(code, stdout, errors)
        denial = denial_of(process, stdout + errors, code, settings.caller.cwd, permissions)
        return CommandResult(code, stdout, errors, denial)

    def stop(self) -> None:
        self._running.cancel()

    async def write(self, data: bytes, close: bool) -> None:
        async with self._writing:
            await self._started.wait()
            if self._process and self._request.tty:
                return await self._process.write(data + b"\4" * close)
            if self._stdin:
                with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                    await self._stdin.send_all(data)
                    return self._stdin.close() if close else None
        raise TriodeError("the command's input is closed, or streamStdin was not set")

    async def resize(self, size: TerminalSize) -> None:
        await self._started.wait()
        if not (self._process and self._request.tty):
            raise TriodeError("the command has no terminal; start it with tty")
        self._process.resize(size.rows, size.cols)

    def _connect_streams(
        self, settings: Settings, ours: ExitStack, theirs: ExitStack
    ) -> tuple[Command, Pipe]:
        """The sandbox merges a command's outputs, so the other streams get pipes of their own."""
        passed = {}
        stderr, passed["2>"] = child_pipe(child_writes=True)
        ours.callback(stderr.close)
        if self._request.stream_stdin and not self._request.tty:
            self._stdin, passed["<"] = child_pipe(child_writes=False)
            ours.callback(self._stdin.close)
        for fd in passed.values():
            theirs.callback(os.close, fd)
        if sys.platform == "win32":
            request, numbers = self._request, {"<": 0, "2>": 2}
            return Command(
                _script(request),
                settings.caller.cwd,
                tty=request.tty,
                streams={numbers[arrow]: fd for arrow, fd in passed.items()},
                argv=tuple(request.command),
                variables={name.upper(): value for name, value in request.env.items()},
            ), stderr
        command = partial(Command, cwd=settings.caller.cwd, shell="bash", login=False)
        if self._request.tty:
            size = self._request.size
            sizing = f"stty rows {size.rows} cols {size.cols}; " if size else ""
            return command(sizing + _script(self._request), tty=True), stderr
        moves = "".join(f" {arrow}&{fd} {fd}>&-" for arrow, fd in passed.items())
        return command(_script(self._request) + moves, pass_fds=tuple(passed.values())), stderr

    async def _read(self, stream: Stream, receive: Callable[[], Awaitable[bytes]]) -> None:
        while data := await receive():
            await self._add_output(stream, data)

    async def _add_output(self, stream: Stream, data: bytes) -> None:
        remaining = self._cap - self._sizes[stream]
        self._sizes[stream] += len(data)
        if not self._streams:
            self._kept[stream].add(data)
        elif remaining > 0:
            name = self._request.process_id or ""
            await self._emit(CommandOutput(name, stream, data[:remaining], len(data) >= remaining))


def _script(request: CommandExec) -> str:
    if not request.command:
        raise ProtocolError("command cannot be empty")
    lines = []
    for name, value in request.env.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ProtocolError(f"env: {name!r} is not the name of a variable")
        lines.append(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")
    return "; ".join([*lines, f"exec -- {shlex.join(request.command)}"])
