"""Commands for plan mode, reviews, side questions and sub-agents."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import trio
from msgspec.structs import replace

from triode.actors.server.client import Client
from triode.pipeline.config.schema import Mode
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import extensions, items
from triode.pipeline.protocol.extensions import AgentRead, AgentsList, AgentSummary
from triode.pipeline.protocol.requests import CollaborationMode, ThreadSettingsUpdate, ThreadSideAsk
from triode.ui.terminal.actions import Actions
from triode.ui.terminal.agent_viewer import AgentViewer, Wish
from triode.ui.terminal.chat import Chat
from triode.ui.terminal.dialogs.widgets import Menu, TextEntry
from triode.ui.terminal.input.draft import TypedMessage
from triode.ui.terminal.outbox import UserOutbox
from triode.ui.terminal.render.cells import Note, agent_details, branches, notice
from triode.ui.terminal.render.choices import Choice
from triode.ui.terminal.render.rows import BOLD, FAINT, Layout
from triode.ui.terminal.view import TICK, TerminalView
from triode.ui.text import one_line
from triode.ui.wording import agent_name

_MODE_NOTICES: dict[Mode, str] = {
    "plan": "Plan mode{when}: it reads and plans, and can change nothing.",
    "default": "Plan mode is off{when}.",
}
_IMPLEMENT_CHOICES = (
    Choice("Implement it", "here", "leaves plan mode"),
    Choice("Implement it in a new thread", "in_new_thread", "with only the plan as context"),
    Choice("Keep planning", ""),
)
_REVIEW_TARGETS = (
    Choice("Uncommitted changes", "uncommitted"),
    Choice("This branch, against another", "branch"),
    Choice("One commit", "commit"),
)


@dataclass
class PlanCommands:
    """/plan, and the offer to implement the plan that a turn ends with."""

    client: Client
    chat: Chat
    view: TerminalView
    outbox: UserOutbox
    actions: Actions
    open_new_thread: Callable[[], Awaitable[None]]
    _offer: trio.CancelScope = field(default_factory=trio.CancelScope, init=False)

    async def plan(self, task: str) -> None:
        """Plans the task, or with no task turns plan mode on or off."""
        planning = self.chat.current_settings.mode == "plan"
        await self._set_mode("plan" if task or not planning else "default")
        if task and self.chat.turn:
            self.chat.queued.append(TypedMessage(task))  # The running turn can still write.
        elif task:
            self.outbox.send(TypedMessage(task))

    async def offer_to_implement(self, proposed: str) -> None:
        with trio.CancelScope() as self._offer:
            menu = Menu("Implement this plan?", _IMPLEMENT_CHOICES, escape="keep planning")
            if where := await self.view.dialogs.ask_unprompted(menu):
                self.actions.enqueue(partial(self._implement, proposed, where == "in_new_thread"))

    def withdraw_offer(self) -> None:
        """Closes the offer's dialog, if it is open, because the user has moved on."""
        self._offer.cancel()

    async def _implement(self, proposed: str, in_new_thread: bool) -> None:
        if in_new_thread:
            await self.open_new_thread()
        await self._set_mode("default")
        text = f"Implement this plan:\n\n{proposed}" if in_new_thread else "Implement the plan."
        self.outbox.send(TypedMessage(text))

    async def _set_mode(self, mode: Mode) -> None:
        self.withdraw_offer()
        if self.chat.current_settings.mode != mode:
            change = ThreadSettingsUpdate(
                self.chat.thread_id, collaboration_mode=CollaborationMode(mode)
            )
            self.chat.settings = await self.client.call(change)
            when = ", from the next turn on" if self.chat.turn else ""
            self.view.show(notice(_MODE_NOTICES[mode].format(when=when)))


@dataclass(frozen=True)
class AgentCommands:
    """/review, /side and /agents."""

    client: Client
    chat: Chat
    view: TerminalView
    actions: Actions

    async def review(self, instructions: str) -> None:
        target = extensions.Custom(instructions) if instructions else await self._choose_target()
        if target:
            await self.client.call(extensions.ReviewStart(self.chat.thread_id, target))

    async def side(self, question: str) -> None:
        """It waits for the answer in a task of its own, so that the user can go on."""

        async def ask(request: ThreadSideAsk) -> None:
            answer = (await self.client.call(request)).answer
            heading = Note([(BOLD, "On the side"), (FAINT, f"  {one_line(question, 200)}")])
            self.view.show(heading, items.AgentMessage("", answer))

        if not question:
            raise TriodeError("Put a question after it, as in /side which file was that in?")
        self.view.show(notice("Asking on the side. The thread will not know of it."))
        self.actions.start(partial(ask, ThreadSideAsk(self.chat.thread_id, question)))

    async def agents(self, _: str) -> None:
        listed = (await self.client.call(AgentsList(self.chat.thread_id))).data
        if not listed:
            self.view.show(notice("This thread has no sub-agents. Ask the model to delegate."))
            return
        choices = [
            Choice(
                lines + each.path.rpartition("/")[2], each, f"{each.status} · {agent_details(each)}"
            )
            for lines, each in branches(listed)
        ]
        if agent := await self.view.dialogs.ask(Menu("Sub-agents", choices)):
            while wish := await self._watch(agent):
                await self._carry_out(wish, agent)

    async def _watch(self, agent: AgentSummary) -> Wish | None:
        """Shows its work as it happens, until the user leaves or wants something of it."""
        viewer = AgentViewer(agent, Layout(0, self.chat.cwd, full=True))
        request = AgentRead(self.chat.thread_id, agent.path)
        with viewer.while_open:
            while True:
                viewer.show(read := await self.client.call(request))
                self.view.open(viewer)
                request = replace(request, skip=len(viewer.completed), revision=read.revision)
                await trio.sleep(TICK)
        return viewer.wish

    async def _carry_out(self, wish: Wish, agent: AgentSummary) -> None:
        thread_id, name = self.chat.thread_id, agent_name(agent.path)
        if wish == "stop":
            await self.client.call(extensions.AgentInterrupt(thread_id, agent.path))
        elif text := await self.view.dialogs.ask(TextEntry(f"Message to {name}")):
            try:
                steer = extensions.AgentSteer(thread_id, agent.path, (items.TextInput(text),))
                await self.client.call(steer)
            except TriodeError as error:
                raise TriodeError(f"{error} Not sent: {text}") from None

    async def _choose_target(self) -> extensions.ReviewTarget | None:
        ask = self.view.dialogs.ask
        match await ask(Menu("Review what?", _REVIEW_TARGETS)):
            case "uncommitted":
                return extensions.UncommittedChanges()
            case "branch" if name := await ask(TextEntry("Against which branch?", text="main")):
                return extensions.BaseBranch(name)
            case "commit" if name := await ask(TextEntry("Which commit?", text="HEAD")):
                return extensions.Commit(name)
        return None
