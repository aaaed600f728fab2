"""Waiting for what another process will bring about."""

import sys
import time

import trio
from trio.testing import active_thread_count, wait_all_tasks_blocked, wait_all_threads_completed

# Seconds. Only a failing test waits this long.
PATIENCE = 240 if sys.platform == "win32" else 60  # Under Wine, each program is slow to start.


def wait_until(condition, seconds=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


async def eventually(condition):
    """`wait_until` for a trio test. The condition runs in a thread."""
    return await trio.to_thread.run_sync(wait_until, condition)


async def settled():
    """Waits until no task can go on. A task that waits for a worker thread soon could."""
    await wait_all_tasks_blocked()
    while active_thread_count():
        await wait_all_threads_completed()
        await wait_all_tasks_blocked()


def describe_tasks(task=None, indent=""):
    """The tree of trio's tasks, each with the functions that it is waiting in."""
    task = task or trio.lowlevel.current_root_task()
    calls = " > ".join(f"{frame.f_code.co_name}:{line}" for frame, line in task.iter_await_frames())
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return "\n".join([indent + calls, *(describe_tasks(each, f"{indent}  ") for each in children)])
