"""Runs a program that triode itself talks to, such as a language server, in the sandbox."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.sandbox.process import Process
from triode.actors.sandbox.sandbox import Command, Sandbox
from triode.actors.system.programs import which
from triode.actors.system.spawn import Pipe, child_pipe
from triode.pipeline.hosts import Hosts
from triode.pipeline.output import HeadAndTail
from triode.pipeline.policy.permissions import Permissions

_ERROR_BYTES = 600


class Piped(Struct, frozen=True):
    """A running program. Its `process` gives only its errors. The pipes close when it ends."""

    process: Process
    stdin: Pipe
    stdout: Pipe

    async def errors(self) -> str:
        """Reads what it writes to stderr until it ends, and returns the gist."""
        kept = HeadAndTail(_ERROR_BYTES)
        while data := await self.process.receive_some():
            kept.add(data)
        return kept.text(_ERROR_BYTES).strip() or f"exit code {await self.process.wait()}"


def reading_only(permissions: Permissions) -> Permissions:
    """The same view of the files, without the network and without the right to change them.

    The programs that get it are this machine's own, so they do not run in an image.
    """
    if not permissions.confined:
        return permissions
    return replace(
        permissions.outside_image(),
        mode="read-only",
        shown=(*permissions.shown, *permissions.writable),
        writable=(),
        granted=(),
        open_network=False,
        hosts=Hosts(),
        sockets=(),
    )


async def start_piped(
    sandbox: Sandbox,
    argv: Sequence[str],
    cwd: Path,
    permissions: Permissions,
    *,
    login: bool = False,
    path: Sequence[Path] = (),
) -> Piped:
    """`path` goes in front of the program's PATH. The sandbox kills it at the latest on closing."""
    with ExitStack() as theirs, ExitStack() as ours:
        stdin, their_input = child_pipe(child_writes=False)
        theirs.callback(os.close, their_input)
        ours.callback(stdin.close)
        stdout, their_output = child_pipe(child_writes=True)
        theirs.callback(os.close, their_output)
        ours.callback(stdout.close)
        folders = "".join(f"{shlex.quote(str(folder))}:" for folder in path)
        script = f"PATH={folders}$PATH; exec {shlex.join(argv)} <&{their_input} >&{their_output}"
        command = Command(script, cwd, login=login, pass_fds=(their_input, their_output))
        if sys.platform == "win32":
            program = which(argv[0], map(str, path), cwd) or argv[0]
            streams = {0: their_input, 1: their_output}
            command = replace(command, argv=(program, *argv[1:]), streams=streams)
        process = await sandbox.spawn(command, permissions)
        process.at_end.append(ours.pop_all().close)
    return Piped(process, stdin, stdout)


# What reading or writing a pipe raises once the program has ended.
ENDED = (trio.BrokenResourceError, trio.ClosedResourceError)
