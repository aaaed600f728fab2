"""A thread's page: its conversation, what waits for the user, and the composer."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from markupsafe import Markup

from triode.pipeline.errors import TriodeError
from triode.pipeline.goals import changed_tests_text
from triode.pipeline.protocol import items, requests
from triode.pipeline.protocol.queue import QueueDelete, QueuedSubmission, QueueStart
from triode.ui import wording
from triode.ui.app.cells import CellList
from triode.ui.app.dialogs import Dialog
from triode.ui.app.editor import context_in, editor_context
from triode.ui.app.inbox import cards_html
from triode.ui.app.tab import Address, Page, Redirect, Tab, macros
from triode.ui.app.thread import AppThread, attempts_address
from triode.ui.chat import notes
from triode.ui.chat.commands.best_of import start_request
from triode.ui.chat.commands.goal import goal_terms
from triode.ui.chat.completions import Completer, word_at_end
from triode.ui.chat.message import TypedMessage, is_command, mention
from triode.ui.chat.notes import Entry, TurnEnd
from triode.ui.chat.state import queued_message
from triode.ui.text import one_line

_TITLE_LENGTH = 120


class ThreadPage(Page):
    """`/thread/ID`, or `/new?cwd=FOLDER` for one that has had no turn yet."""

    thread: AppThread

    def __init__(self, tab: Tab, address: Address) -> None:
        super().__init__(tab, address)
        self.requests = {"send": self.send, "complete": self.complete, "recall": self.recall}
        self._cells = CellList(tab, "cell", self._buttons)
        self._completing: tuple[Completer, re.Match[str]] | None = None

    async def load(self) -> None:
        if self.address.page == "new":
            folder = self.address.query.get("cwd") or str(self.app.caller.cwd)
            setup = await self.app.read_setup(folder)
            if setup.trust or setup.providers:
                raise Redirect(f"/setup?{urlencode({'cwd': folder})}")
            self.thread = await self.app.blank(folder)
        else:
            self.thread = await self.app.open(self.address.subject)
        self.thread.refresh_branch()

    def render(self) -> Markup:
        tab, thread, chat, template = self.tab, self.thread, self.thread.chat, macros("thread")
        self.title = one_line(thread.title, _TITLE_LENGTH)
        self._return_messages()
        parts = {
            "cells": self._cells.render(
                chat.transcript.cells, thread.unasked_items, chat.files_cwd, not chat.host
            ),
            "cards": cards_html(tab, thread),
            "activity": template.activity(tab, self, chat, notes, wording),
            "composer": macros("composer").composer(tab, self, chat, wording),
            "dialogs": macros("dialogs").dialogs(tab, self, thread.dialogs.open),
        }
        named = {name: tab.part(name, html) for name, html in parts.items()}
        return Markup(template.page(tab, self, chat, named, wording))

    @property
    def queue(self) -> list[tuple[str, TypedMessage, QueuedSubmission | None]]:
        """The messages that no turn has taken yet, each with how it stands."""
        chat = self.thread.chat
        sent = chat.sent_label.capitalize()
        return [
            *(("Sent", each, None) for each in self.thread.recorded),
            *((sent, each, None) for each in chat.sent.values()),
            *(("Queued", queued_message(each), each) for each in chat.stored),
            *(("Queued", each, None) for each in chat.queued),
        ]

    @property
    def suggestions(self) -> tuple[str, Sequence[tuple[notes.Choice[str], str, str]]]:
        """The word, and each choice with what Enter and Tab put in its place."""
        if not self._completing:
            return "", ()
        completer, word = self._completing
        found = []
        for choice in completer.suggest(word[1]):
            text = mention(choice.value) if completer.is_path else choice.value
            narrows = completer.narrows and completer.narrows(choice.value)
            goes_below = narrows and choice.value != word[1]
            found.append((choice, text, f"@{choice.value}" if goes_below else text))
        return word[0], found

    async def send(
        self, thread: str, text: str, images: list[str], queue: bool, open_files: object = None
    ) -> None:
        """Once this returns the message is ours to keep, and the browser forgets it."""
        if thread != self.thread.id:
            raise TriodeError("Another thread was being opened, so your message is still a draft.")
        self._completing = None
        await self.app.attach(self.thread)
        message = TypedMessage(text.strip(), tuple(map(self._image, images)), is_command(text))
        await self.thread.enter(
            message._replace(context=editor_context(open_files, self.thread.chat)), queue
        )

    async def complete(self, before: str) -> None:
        """`before` is the draft up to the caret."""
        completing = word_at_end(self.thread.completions.completers, before)
        if completing and completing[0].prepare and not self._completing:
            completing[0].prepare()
        self._completing = completing

    async def recall(self, back: int) -> str | None:
        """An earlier prompt of this thread, where 0 is the last."""
        cells = reversed(self.thread.chat.transcript.cells)
        messages = (cell for cell in cells if isinstance(cell, items.UserMessage))
        prompts = (TypedMessage.of(message) for message in messages if not message.is_label)
        texts = dict.fromkeys(prompt.editable for prompt in prompts)
        return [*texts][back] if 0 <= back < len(texts) else None

    async def command(self, text: str) -> None:
        """For a button that does what a slash command does. Nothing of it goes to the draft."""
        name, _, argument = text.removeprefix("/").partition(" ")
        command = self.thread.commands.table[name]
        if command.waits_for_turn(argument) and self.thread.chat.busy:
            raise TriodeError("That works between turns. Stop this one, or wait for it.")
        await self.app.attach(self.thread)
        self.thread.actions.enqueue(partial(command.run, argument))

    async def stop(self) -> None:
        self.thread.outbox.interrupt()

    async def toggle_worktree(self) -> None:
        self.thread.wants_worktree = not self.thread.wants_worktree
        self.thread.redraw()

    async def set_goal(self, fields: dict[str, str]) -> None:
        given = (fields[name].strip() or None for name in ("objective", "check", "budget"))
        objective, terms = goal_terms(*given)
        await self.app.attach(self.thread)
        self.thread.outbox.send(
            TypedMessage(objective, context=context_in(fields, self.thread.chat)), terms
        )

    async def answer_offer(self, offer: Dialog[object], fields: dict[str, str]) -> None:
        self.thread.commands.plan.context = context_in(fields, self.thread.chat)
        await offer.close(offer.choices[int(fields["place"])].value)

    async def start_attempts(self, fields: dict[str, str]) -> None:
        if self.thread.chat.busy:
            raise TriodeError("Attempts start between turns. Stop this one, or wait for it.")
        await self.app.attach(self.thread)
        task, check, models = (fields[name].strip() for name in ("task", "check", "models"))
        given = int(float(fields["count"])), task, check or None, tuple(models.split())
        message = TypedMessage(task, context=context_in(fields, self.thread.chat))
        started = await self.app.start_attempts(start_request(self.thread.chat, *given, message))
        self.tab.go(attempts_address(started))

    async def unqueue(self, submission: QueuedSubmission, edits: bool) -> None:
        removal = await self.app.client.call(QueueDelete(self.thread.id, submission.id))
        if removal.deleted and edits:
            self.thread.give_back([queued_message(submission)])

    async def send_queued(self, submission: QueuedSubmission) -> None:
        """Starts a turn for it, or steers the one that is running. A command is run."""
        if not (self.thread.chat.busy or submission.is_command):
            await self.app.client.call(QueueStart(self.thread.id, submission.id))
        elif (await self.app.client.call(QueueDelete(self.thread.id, submission.id))).deleted:
            self.thread.router.enter(queued_message(submission), queue=False)

    async def rewind(self, turn_id: str) -> None:
        if self.thread.chat.turn:
            raise TriodeError("Stop the turn before you rewind.")
        await self.app.attach(self.thread)
        self.thread.actions.enqueue(partial(self.thread.commands.threads.rewind_to, turn_id))

    async def copy(self, text: str) -> None:
        self.tab.send("copy", text=text)

    async def archive(self) -> None:
        if self.thread.chat.busy:
            raise TriodeError("Stop the turn before you archive its thread.")
        await self.app.client.call(requests.ThreadArchive(self.thread.id))
        self.tab.toast("Archived. A search still finds it.")
        self.tab.go("/new")

    async def reopen(self) -> None:
        if self.is_archived:
            await self.app.client.call(requests.ThreadUnarchive(self.thread.id))
        await self.app.attach(self.thread)

    @property
    def is_archived(self) -> bool:
        return "is archived" in self.thread.problem

    @property
    def changed_tests(self) -> str | None:
        goal = self.thread.chat.goal
        return changed_tests_text(goal.changed_tests) if goal else None

    def _buttons(self, cell: Entry) -> Markup:
        template, prompts = macros("cells"), self.thread.chat.transcript.prompts
        match cell:
            case items.UserMessage():
                turn_id = next((key for key in reversed(prompts) if prompts[key] == cell), None)
                return Markup(template.message_buttons(self.tab, self, cell.text, turn_id))
            case items.AgentMessage() if cell.id not in self.thread.chat.transcript.live:
                return Markup(template.message_buttons(self.tab, self, cell.text, None))
            case TurnEnd() if cell.diff:
                return Markup(template.review_link(self.thread.address(pane="review")))
        return Markup()

    def _image(self, url: str) -> Path | items.ImageInput:
        """A file that came back to the draft has the address at which we served it."""
        if path := self.app.files.get(url.removeprefix("/images/")):
            return path
        if not url.startswith("data:image/"):
            raise TriodeError("An attached image is no longer available. Remove it to go on.")
        return items.ImageInput(url)

    def _return_messages(self) -> None:
        returned, self.thread.returned = self.thread.returned, []
        if returned:
            images = [
                self.app.image_url(str(image)) if isinstance(image, Path) else image.url
                for message in returned
                for image in message.images
            ]
            text = TypedMessage.joined(returned).editable
            take_back = partial(self.thread.give_back, returned)
            self.tab.hand_over("restore", take_back, text=text, images=images)
