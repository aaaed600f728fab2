"""Commands for plan mode, reviews and sub-agents."""

from functools import partial
from typing import TYPE_CHECKING

import trio

from triode.pipeline.config.schema import Mode
from triode.pipeline.protocol import extensions, items
from triode.pipeline.protocol.extensions import AgentsList
from triode.pipeline.protocol.requests import CollaborationMode, ThreadSettingsUpdate
from triode.ui.terminal.commands.threads import new
from triode.ui.terminal.dialogs.widgets import Menu, TextEntry
from triode.ui.terminal.input.draft import TypedMessage
from triode.ui.terminal.render.cells import branches, facts, notice
from triode.ui.terminal.render.choices import Choice
from triode.ui.wording import agent_name

if TYPE_CHECKING:
    from triode.ui.terminal.app import App

_SAID: dict[Mode, str] = {
    "plan": "Plan mode{when}: it reads and plans, and can change nothing.",
    "default": "Plan mode is off{when}.",
}
_OFFERS = (
    Choice("Implement it", "here", "leaves plan mode"),
    Choice("Implement it in a new thread", "afresh", "with only the plan as context"),
    Choice("Keep planning", ""),
)
_SUBJECTS = (
    Choice("Uncommitted changes", "uncommitted"),
    Choice("This branch, against another", "branch"),
    Choice("One commit", "commit"),
)


async def plan(app: "App", task: str) -> None:
    """With a task, it plans that. Without, it turns plan mode on or off."""
    await _switch(app, "plan" if task or app.settings.mode != "plan" else "default")
    if task and app.chat.turn:
        app.chat.queued.append(TypedMessage(task))  # The running turn can still write.
    elif task:
        app.outbox.send(TypedMessage(task))


async def offer_to_implement(app: "App", proposed: str) -> None:
    with trio.CancelScope() as app.offer:
        menu = Menu("Implement this plan?", _OFFERS, escape="keep planning")
        if where := await app.dialogs.interpose(menu):
            app.do(partial(_implement, app, proposed, where == "afresh"))


async def _implement(app: "App", proposed: str, afresh: bool) -> None:
    if afresh:
        await new(app, "")
    await _switch(app, "default")
    app.outbox.send(
        TypedMessage(f"Implement this plan:\n\n{proposed}" if afresh else "Implement the plan.")
    )


async def _switch(app: "App", mode: Mode) -> None:
    app.offer.cancel()
    if app.settings.mode != mode:
        change = ThreadSettingsUpdate(
            app.chat.thread_id, collaboration_mode=CollaborationMode(mode)
        )
        app.chat.settings = await app.client.call(change)
        app.show(notice(_SAID[mode].format(when=", from the next turn on" * bool(app.chat.turn))))


async def review(app: "App", instructions: str) -> None:
    if target := extensions.Custom(instructions) if instructions else await _choose_target(app):
        await app.client.call(extensions.ReviewStart(app.chat.thread_id, target))


async def _choose_target(app: "App") -> extensions.ReviewTarget | None:
    match await app.dialogs.ask(Menu("Review what?", _SUBJECTS)):
        case "uncommitted":
            return extensions.UncommittedChanges()
        case "branch" if name := await app.dialogs.ask(
            TextEntry("Against which branch?", text="main")
        ):
            return extensions.BaseBranch(name)
        case "commit" if name := await app.dialogs.ask(TextEntry("Which commit?", text="HEAD")):
            return extensions.Commit(name)
    return None


async def agents(app: "App", _: str) -> None:
    listed = (await app.client.call(AgentsList(app.chat.thread_id))).data
    if not listed:
        app.show(notice("This thread has no sub-agents. Ask the model to delegate."))
        return
    choices = [
        Choice(lines + each.path.rpartition("/")[2], each, f"{each.status} · {facts(each)}")
        for lines, each in branches(listed)
    ]
    if agent := await app.dialogs.ask(Menu("Sub-agents", choices)):
        asked = items.UserMessage("", (items.TextInput(agent.task),))
        title = f"{agent_name(agent.path)} · {agent.status}"
        app.view.page(title, [asked, items.AgentMessage("", agent.message)])
