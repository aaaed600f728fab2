"""Ties a program's life to ours, so that not even SIGKILL leaves it running.

The program inherits one end of a pipe, and we hold the other. Linux can send a signal when a pipe
changes, and the only change that this one ever sees is the closing of our end. That takes no
launcher and, unlike a parent-death signal, reaches a whole process group. macOS cannot choose the
signal, so there a program outlives a killed triode until it has done its work.
"""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import trio

from triode.actors.config.project import original_of, project_top
from triode.actors.system.files import is_in_checkout, located, resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.sandbox.environment import can_wait


# MERGED actors/lifeline: Ties a program's life to ours, so that not even SIGKILL leaves it running.
#
# The program inherits one end of a pipe, and we hold the other. Linux can send a signal when a pipe
# changes, and the only change that this one ever sees is the closing of our end. That takes no
# launcher and, unlike a parent-death signal, reaches a whole process group. macOS cannot choose the
# signal, so there a program outlives a killed triode until it has done its work.
class Lifeline:
    def __init__(self) -> None:
        self.inherited, self._held = os.pipe()

    def tie(self, owner: int) -> None:
        """`owner` is a process's id, or the negative of a group's. It dies as this closes."""
        if sys.platform == "linux":
            fcntl.fcntl(self.inherited, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.inherited, fcntl.F_SETFL, os.O_ASYNC)
            fcntl.fcntl(self.inherited, fcntl.F_SETOWN, owner)

    def started(self, process: Any = None) -> None:
        """As the `task_status` of `trio.run_process`, which calls this once there is a process."""
        self.tie(-process.pid)

    def __enter__(self) -> "Lifeline":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._held)
        os.close(self.inherited)


async def run_tied(
    argv: Sequence[Any], seconds: float, pass_fds: Sequence[int] = (), **options: Any
) -> subprocess.CompletedProcess[bytes]:
    """`trio.run_process`, with no terminal. The program's group ends with this call."""
    with Lifeline() as lifeline, trio.move_on_after(seconds):
        return await trio.run_process(
            argv,
            check=False,
            pass_fds=(lifeline.inherited, *pass_fds),
            start_new_session=True,
            task_status=lifeline,
            **options,
        )
    raise TriodeError(f"{os.path.basename(argv[0])} took more than {seconds:g} seconds.")


# MERGED actors/sandbox/programs: Finding and running the programs that work outside the sandbox.
_PATIENCE = 10
_SEARCH_PATHS = {"PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "CLASSPATH"}
_SEARCH_PATHS |= {"LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "GIT_EXEC_PATH"}


def outside_environment(settings: Settings) -> dict[str, str]:
    """The caller's variables, less the folders where the model or its project can put code."""
    exposed, env = _exposed(settings), dict(settings.caller.env)
    for name in _SEARCH_PATHS & env.keys():
        # An empty or relative entry means the working folder.
        absolute = (entry for entry in env.pop(name).split(":") if entry.startswith("/"))
        if kept := [each for each in absolute if _are_outside(exposed, each, str(resolved(each)))]:
            env[name] = ":".join(kept)
    return {"PATH": os.defpath} | env


def find_programs(settings: Settings, *names: str) -> Iterator[str | None]:
    """Where each of triode's own tools is on PATH, passing over any that a project supplies."""
    folders, home = _search_path(settings), resolved(settings.caller.user_home)
    known = (name for name in settings.config.projects if not home.is_relative_to(name))
    exposed = (*_exposed(settings), *(f"{name.rstrip('/')}/" for name in known))

    def is_supplied(path: str) -> bool:
        folder = Path(path).parent
        in_environment = folder.name == ".bin" or os.path.exists(folder.parent / "pyvenv.cfg")
        return in_environment or is_in_checkout(folder, home)

    def candidates(name: str) -> Iterator[str]:
        for path in (os.path.join(folder, name) for folder in folders):
            if os.access(path, os.X_OK) and os.path.isfile(path):
                # With its folder resolved, no link on the way can be swapped later.
                folder, file = os.path.split(path)
                fixed = os.path.join(resolved(folder), file)
                target = str(resolved(fixed)) if os.path.islink(fixed) else fixed
                if _are_outside(exposed, fixed, target) and not any(
                    map(is_supplied, {fixed, target})
                ):
                    yield fixed

    return (next(candidates(name), None) for name in names)


def default_shell(settings: Settings) -> str:
    """The user's shell if it is bash or zsh, the dialects that models write; else bash or sh."""
    own = settings.caller.env.get("SHELL", "")
    found = find_programs(settings, own if can_wait(own) else "bash", "bash", "/bin/bash")
    return next(filter(None, found), "/bin/sh")


def _search_path(settings: Settings) -> list[str]:
    entries = settings.caller.env.get("PATH", os.defpath).split(":")
    return [entry for entry in entries if entry.startswith("/")]


def _exposed(settings: Settings) -> tuple[str, ...]:
    cwd, home = settings.caller.cwd, resolved(settings.caller.user_home)
    # The caller's shell may have set PATH up for another folder than the one that is worked in.
    shells = Path(settings.caller.env.get("PWD") or cwd)
    others = [project_top(shells, settings)] if shells.is_absolute() and shells != cwd else []
    others += filter(None, [original_of(settings.project_root or cwd, settings)])
    own = map(resolved, {cwd, settings.project_root or cwd, settings.trust_folder or cwd, *others})
    added = settings.config.sandbox_workspace_write.writable_roots
    roots = [root for root in own if not home.is_relative_to(root)]
    return tuple(f"{root}/" for root in [*roots, *(located(root, cwd, home) for root in added)])


def _are_outside(exposed: tuple[str, ...], *paths: str) -> bool:
    return not any(f"{path}/".startswith(exposed) for path in paths)


def start_process(argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program from this very thread: a parent-death signal follows the starting thread."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    options = {**quiet, "env": {}, "cwd": "/", **options}
    return subprocess.Popen(argv, start_new_session=True, **options)


async def run_briefly(
    argv: Sequence[str], stream: Literal["stdout", "stderr"], **options: Any
) -> tuple[bool, str]:
    """Whether a program succeeded in time, and what it wrote or why it could not start."""
    try:
        # A file, not a pipe: an agent that a login profile starts would hold a pipe open.
        with tempfile.TemporaryFile() as output:
            status = await reap(start_process(argv, **{stream: output, **options}), _PATIENCE)
            output.seek(0)
            return status == 0, os.fsdecode(output.read())
    except OSError as error:
        return False, f"{argv[0]}: {error.strerror}"


async def reap(process: subprocess.Popen[bytes], patience: float) -> int | None:
    """Wait for a program to end. Out of patience, or cancelled, kill its group."""
    try:
        with trio.move_on_after(patience):
            await _exit_of(process)
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with trio.move_on_after(1, shield=True):
                await _exit_of(process)
    return process.returncode


async def _exit_of(process: subprocess.Popen[bytes]) -> None:
    pause = 0.001
    while process.poll() is None:
        await trio.sleep(pause)
        pause = min(pause * 1.3, 0.02)
