"""The queue of a thread's actions."""

import trio
from trio.testing import wait_all_tasks_blocked

from triode.ui.chat.actions import Actions


async def test_an_action_that_is_started_after_the_end_is_dropped():
    """As when the app stops while it is opening a thread, which no cancellation cuts short."""
    actions, ran = Actions(view=None), []

    async def action():
        ran.append(True)

    async with trio.open_nursery() as actions.nursery:
        actions.nursery.start_soon(actions.run_queue, lambda: None)
        await wait_all_tasks_blocked()
        actions.nursery.cancel_scope.cancel()
    actions.start(action)
    await wait_all_tasks_blocked()
    assert not ran
