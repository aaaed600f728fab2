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
from collections.abc import Sequence
from typing import Any

import trio

from triode.pipeline.errors import TriodeError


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
