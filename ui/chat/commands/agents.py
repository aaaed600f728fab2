"""Commands for plan mode, reviews, and side questions."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from uuid import uuid4

import trio

from triode.actors.server.client import Client
from triode.pipeline.config.environments import only_local
from triode.pipeline.config.schema import Mode
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import extensions, items
from triode.pipeline.protocol.requests import (
    ClientContext,
    CollaborationMode,
    ThreadSettingsUpdate,
    ThreadSideAsk,
    ThreadSideCancel,
    ThreadStart,
)
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.threads import ThreadOpener
from triode.ui.chat.frontend import View
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import BOLD, FAINT, Choice, Note, notice
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.state import AnyChat, SideQuestion
from triode.ui.text import one_line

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
    chat: AnyChat
    view: View
    outbox: UserOutbox
    actions: Actions
    open_thread: ThreadOpener
    # What an editor showed when the offer was answered.
    context: ClientContext | None = field(default=None, init=False)
    _offer: trio.CancelScope = field(default_factory=trio.CancelScope, init=False)

    async def plan(self, task: str) -> None:
        await self.plan_task(TypedMessage(task))

    async def plan_task(self, task: TypedMessage) -> None:
        """Plans the task, or with no task turns plan mode on or off."""
        planning = self.chat.current_settings.mode == "plan"
        has_task = bool(task.text or task.images)
        await self._set_mode("plan" if has_task or not planning else "default")
        if has_task and self.chat.turn:
            self.chat.queued.append(task)  # The running turn can still write.
        elif has_task:
            self.outbox.send(task)

    async def offer_to_implement(self, proposed: str) -> None:
        with trio.CancelScope() as self._offer:
            offer = self.view.dialogs.offer
            if where := await offer("Implement this plan?", _IMPLEMENT_CHOICES, "keep planning"):
                self.actions.enqueue(partial(self._implement, proposed, where == "in_new_thread"))

    def withdraw_offer(self) -> None:
        """Closes the offer's dialog, if it is open, because the user has moved on."""
        self._offer.cancel()

    async def _implement(self, proposed: str, in_new_thread: bool) -> None:
        if in_new_thread:
            start = ThreadStart(config=self.chat.next_config | {"collaboration_mode": "default"})
            outbox = await self.open_thread(start, "New thread", has_task=True)
            outbox.send(TypedMessage(f"Implement this plan:\n\n{proposed}", context=self.context))
        else:
            await self._set_mode("default")
            self.outbox.send(TypedMessage("Implement the plan.", context=self.context))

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
    """/review and /side."""

    client: Client
    chat: AnyChat
    view: View
    actions: Actions

    async def review(self, instructions: str) -> None:
        if self.chat.host:  # Before the user is made to choose what to review.
            raise only_local("A review", self.chat.host)
        target = extensions.Custom(instructions) if instructions else await self._choose_target()
        if target:
            with self.chat.starting_turn():
                await self.client.call(extensions.ReviewStart(self.chat.thread_id, target))

    async def side(self, question: str) -> None:
        """It waits for the answer in a task of its own, so that the user can go on."""
        if question:
            self.view.show(notice("Asking on the side. The thread will not know of it."))
            self.chat.side_questions.append(asked := SideQuestion(question))
            self.actions.start(partial(self._ask_aside, self.chat.thread_id, asked))
        elif not self.chat.cancel_side_questions():
            raise TriodeError("Put a question after it, as in /side which file was that in?")

    async def _ask_aside(self, thread_id: str, asked: SideQuestion) -> None:
        request = ThreadSideAsk(thread_id, asked.text, question_id := str(uuid4()))
        try:
            with asked.waiting:
                answer = (await self.client.call(request)).answer
                heading = Note([(BOLD, "On the side"), (FAINT, f"  {one_line(asked.text, 200)}")])
                self.view.show(heading, items.AgentMessage("", answer))
        finally:
            self.chat.side_questions = [q for q in self.chat.side_questions if q is not asked]
        if asked.waiting.cancelled_caught:
            with suppress(TriodeError):  # The thread has been closed, which stops it too.
                await self.client.call(ThreadSideCancel(thread_id, question_id))
            self.view.show(notice("The side question is cancelled."))

    async def _choose_target(self) -> extensions.ReviewTarget | None:
        enter = self.view.dialogs.enter
        match await self.view.dialogs.choose("Review what?", _REVIEW_TARGETS):
            case "uncommitted":
                return extensions.UncommittedChanges()
            case "branch" if name := await enter("Against which branch?", text="main"):
                return extensions.BaseBranch(name)
            case "commit" if name := await enter("Which commit?", text="HEAD"):
                return extensions.Commit(name)
        return None
