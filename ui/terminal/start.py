"""From the first frame to an open thread."""

from typing import TYPE_CHECKING

from triode.pipeline.protocol.requests import ThreadFork, ThreadResume, ThreadStart
from triode.pipeline.protocol.settings import SetupRead
from triode.ui.opening import Opening
from triode.ui.terminal.dialogs.setup import ThreadPicker, settle_provider, settle_trust
from triode.ui.threads import find_thread

if TYPE_CHECKING:
    from triode.ui.terminal.app import App


async def open_first_thread(app: "App", opening: Opening) -> bool:
    """False if the user backed out."""
    client, dialogs = app.client, app.dialogs
    setup = await client.call(SetupRead())
    app.view.options = setup.terminal
    app.chat.shows_reasoning = not setup.hide_reasoning
    if setup.trust and not await settle_trust(client, dialogs, setup.trust, app.caller.user_home):
        return False
    if opening.action != "start":
        return await _reopen(app, opening)  # A stored thread brings its own provider.
    if setup.providers and not await settle_provider(client, dialogs, setup.providers):
        return False
    await app.open(ThreadStart())
    return True


async def _reopen(app: "App", opening: Opening) -> bool:
    if (thread_id := await _stored_thread(app, opening)) is None:
        return False
    cwd = str(app.caller.cwd) if opening.moves else None
    if opening.action == "fork":
        await app.open(ThreadFork(thread_id=thread_id, cwd=cwd), "Forked")
    else:
        await app.open(ThreadResume(thread_id=thread_id, cwd=cwd), "Resumed")
    return True


async def _stored_thread(app: "App", opening: Opening) -> str | None:
    if opening.thread or opening.last:
        folder = None if opening.everywhere else app.caller.cwd
        return await find_thread(app.client, opening.thread, folder)
    picker = ThreadPicker(app.client, app.caller, opening.everywhere)
    return await picker.pick(app.dialogs, f"{opening.action.title()} a thread")
