"""Waiting for what another process will bring about."""

import time

import trio
from trio.testing import active_thread_count, wait_all_tasks_blocked, wait_all_threads_completed

# Seconds. Only a failing test waits this long.
PATIENCE = 60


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
