"""Starts more worker processes on this machine when one core is not enough."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable

import trio

from triode.actors.system.installation import was_reinstalled
from triode.actors.system.interpreter import python_command
from triode.actors.system.spawn import DETACHED
from triode.actors.system.streams import Lines
from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.base import Transport

AttachWorker = Callable[[Transport], Awaitable[None]]
SHUTDOWN_SECONDS = 20
_BUSY_LOAD = 0.7  # As a share of one core.
_SAMPLE_SECONDS = 1


async def run_child(caller: Caller, module: str, attach: AttachWorker) -> None:
    """Runs a worker process. It stops when its input ends, so even if this process is killed."""
    process = await trio.lowlevel.open_process(
        python_command(module),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=caller.env,
        cwd=caller.cwd,
        **DETACHED,
    )
    assert process.stdio and process.stdin and process.stdout
    try:
        await attach(Lines(process.stdout, process.stdin, math.inf))
    finally:
        with trio.move_on_after(SHUTDOWN_SECONDS, shield=True):
            await process.stdio.aclose()
            await process.wait()
        process.kill()


async def add_processes_when_busy(start_child: Callable[[], Awaitable[None]], jobs: int) -> None:
    """Starts a child whenever this process is busy, up to one process for each core.

    Runs are shared out evenly, so this process's load is a measure of every child's too.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    async with trio.open_nursery() as children:
        while True:
            before = time.thread_time()
            await trio.sleep(_SAMPLE_SECONDS)
            load = (time.thread_time() - before) / _SAMPLE_SECONDS
            if load > _BUSY_LOAD and len(children.child_tasks) + 1 < min(cores, jobs):
                if was_reinstalled():  # A new child would run other code than this process.
                    return
                children.start_soon(start_child)
