"""Starts child processes and waits for them, so that none is left running by mistake."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import trio

from triode.pipeline.errors import TriodeError

if sys.platform == "win32":
    from triode.actors.windows import pipes, processes

    DETACHED: dict[str, Any] = {"creationflags": processes.NO_TERMINAL}
    Pipe = pipes.PipeStream
else:
    import fcntl

    # The options of `Popen` for a child that has no terminal, and gets none of its signals.
    DETACHED: dict[str, Any] = {"start_new_session": True}
    Pipe = trio.lowlevel.FdStream

_BRIEF_SECONDS = 10


def child_pipe(*, child_writes: bool) -> tuple[Pipe, int]:
    """Our end of a new pipe, and the descriptor of the child's."""
    if sys.platform == "win32":
        return pipes.child_pipe(child_writes)
    reading, writing = os.pipe()
    return (Pipe(reading), writing) if child_writes else (Pipe(writing), reading)


async def run_tied(
    argv: Sequence[Any], seconds: float, pass_fds: Sequence[int] = (), **options: Any
) -> subprocess.CompletedProcess[bytes]:
    """`trio.run_process`, with no terminal. The program's group ends with this call."""
    with KillPipe() as kill_pipe, trio.move_on_after(seconds):
        if sys.platform == "win32":
            options.pop("umask", None)
            options["creationflags"] = processes.NO_TERMINAL | processes.SUSPENDED
            if options.get("env") is not None:
                options["env"] = processes.with_system_variables(options["env"])
        else:
            options |= DETACHED | {"pass_fds": (*kill_pipe.passed, *pass_fds)}
        return await trio.run_process(argv, check=False, task_status=kill_pipe, **options)
    raise TriodeError(f"{os.path.basename(argv[0])} took more than {seconds:g} seconds.")


def start_process(argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program from this very thread: a parent-death signal follows the starting thread."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    options = {**quiet, "env": {}, "cwd": "/", **options}
    return subprocess.Popen(argv, **DETACHED, **options)


async def run_briefly(
    argv: Sequence[str], stream: Literal["stdout", "stderr"], **options: Any
) -> tuple[bool, str]:
    """Whether a program succeeded in time, and what it wrote or why it could not start."""
    try:
        # A file, not a pipe: an agent that a login profile starts would hold a pipe open.
        with tempfile.TemporaryFile() as output:
            status = await reap(start_process(argv, **{stream: output, **options}), _BRIEF_SECONDS)
            output.seek(0)
            return status == 0, os.fsdecode(output.read())
    except OSError as error:
        return False, f"{argv[0]}: {error.strerror}"


async def reap(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """Waits for a program to end, and kills its group after `seconds` or on cancellation."""
    try:
        with trio.move_on_after(seconds):
            await _exit_of(process)
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            with trio.move_on_after(1, shield=True):
                await _exit_of(process)
    return process.returncode


class KillPipe:
    """A pipe that makes the kernel kill a child when triode ends, even by SIGKILL.

    The child inherits one end, and we hold the other. Linux can send a signal when a pipe changes,
    and the only change that this one ever sees is the closing of our end. That needs no wrapper
    process and, unlike a parent-death signal, reaches a whole process group. macOS cannot choose
    the signal, so there a child outlives a killed triode until it has done its work. On Windows
    a job object does the same.
    """

    def __init__(self) -> None:
        if sys.platform == "win32":
            self.passed, self._job = (), processes.Job()
        else:
            self.inherited, self._held = os.pipe()
            self.passed = (self.inherited,)  # The child's `pass_fds`.

    def tie(self, owner: int) -> None:
        """`owner` is killed when the pipe closes. It is a process id, or a negated group id."""
        if sys.platform == "win32":
            self._job.adopt(abs(owner))
        elif sys.platform == "linux":
            fcntl.fcntl(self.inherited, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.inherited, fcntl.F_SETFL, os.O_ASYNC)
            fcntl.fcntl(self.inherited, fcntl.F_SETOWN, owner)

    def started(self, process: Any = None) -> None:
        """As the `task_status` of `trio.run_process`, which calls this once there is a process."""
        self.tie(-process.pid)

    def __enter__(self) -> "KillPipe":
        return self

    def __exit__(self, *_: object) -> None:
        if sys.platform == "win32":
            self._job.close()
        else:
            os.close(self._held)
            os.close(self.inherited)


async def _exit_of(process: subprocess.Popen[bytes]) -> None:
    pause = 0.001
    while process.poll() is None:
        await trio.sleep(pause)
        pause = min(pause * 1.3, 0.02)
