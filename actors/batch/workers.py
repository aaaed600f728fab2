"""More processes on this machine, once one core is not enough."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable

import trio

from triode.actors.system.installation import was_reinstalled
from triode.actors.system.interpreter import python_command
from triode.actors.system.streams import Lines
from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.base import Transport

AttachWorker = Callable[[Transport], Awaitable[None]]
WIND_DOWN_SECONDS = 20
_BUSY = 0.7  # Of a core.
_LOOK_SECONDS = 1


async def run_child(caller: Caller, module: str, employ: AttachWorker) -> None:
    """The child stops when its input ends, which it does even if this process is killed."""
    process = await trio.lowlevel.open_process(
        python_command(module),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=caller.env,
        cwd=caller.cwd,
        start_new_session=True,
    )
    assert process.stdio and process.stdin and process.stdout
    try:
        await employ(Lines(process.stdout, process.stdin, math.inf))
    finally:
        with trio.move_on_after(WIND_DOWN_SECONDS, shield=True):
            await process.stdio.aclose()
            await process.wait()
        process.kill()


async def spread_when_busy(start_child: Callable[[], Awaitable[None]], jobs: int) -> None:
    """Runs are dealt out evenly, so this process's load stands for each one's."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    async with trio.open_nursery() as children:
        while True:
            before = time.thread_time()
            await trio.sleep(_LOOK_SECONDS)
            load = (time.thread_time() - before) / _LOOK_SECONDS
            if load > _BUSY and len(children.child_tasks) + 1 < min(cores, jobs):
                if was_reinstalled():  # A new child would run other code than this process.
                    return
                children.start_soon(start_child)
