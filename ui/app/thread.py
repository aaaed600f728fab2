"""A thread that the app has open: its chat, its questions, and the commands that act on it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlencode

import trio
from msgspec.structs import replace

from triode.actors.server.client import Client, Event, Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.best_of import BestOf, BestOfList, BestOfStart
from triode.pipeline.protocol.diffs import Diff
from triode.pipeline.protocol.extensions import ThreadExport
from triode.pipeline.protocol.requests import (
    CollaborationMode,
    ThreadOpened,
    ThreadOpening,
    ThreadRead,
    ThreadSettingsUpdate,
    ThreadStart,
)
from triode.pipeline.protocol.settings import BranchRead, FrontEndSetup
from triode.pipeline.protocol.threads import Thread, ThreadSettings, Turn
from triode.ui.app.choices import Choices, ChoiceStore
from triode.ui.app.dialogs import AppDialogs
from triode.ui.app.questions import Card, card_for
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands import best_of
from triode.ui.chat.commands.table import SlashCommand, SlashCommands
from triode.ui.chat.completions import Completions
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import Entry, TurnEnd, warning
from triode.ui.chat.outbox import UserOutbox
from triode.ui.chat.router import InputRouter
from triode.ui.chat.sign_in import SignIn
from triode.ui.chat.state import Chat
from triode.ui.chat.transcript import Transcript
from triode.ui.threads import find_thread


class Host(Protocol):
    """What a thread needs of the app."""

    @property
    def client(self) -> Client: ...

    @property
    def user_home(self) -> Path: ...

    @property
    def choices(self) -> ChoiceStore: ...

    def browser_env(self) -> dict[str, str]: ...

    def changed(self, thread: "AppThread | None" = None) -> None:
        """Redraws the tabs that show it, or with None all of them."""

    def tell(self, thread: "AppThread", name: str, /, **detail: Any) -> None:
        """Sends an event to the scripts of the tabs that show it."""

    async def open_new(
        self, request: ThreadOpening[ThreadOpened], is_blank: bool
    ) -> "AppThread": ...

    async def start_attempts(self, request: BestOfStart) -> BestOf: ...


@dataclass(frozen=True)
class _OwnCommands:
    """The slash commands that the app carries out in its own way."""

    thread: "AppThread"
    host: Host

    @property
    def extra(self) -> dict[str, SlashCommand]:
        return {
            "best-of": SlashCommand(
                self.best_of, best_of.SUMMARY, "[N TASK]", True, with_message=self.best_of_task
            ),
            "voice": SlashCommand(self.voice, "talk with a voice model"),
        }

    async def voice(self, _: str) -> None:
        self.host.tell(self.thread, "toggle-conversation")

    async def best_of(self, argument: str) -> None:
        await self.best_of_task(TypedMessage(argument))

    async def best_of_task(self, task: TypedMessage) -> None:
        """With no task it returns to the latest attempts."""
        chat = self.thread.chat
        if task.text or task.images:
            request = best_of.start_request(chat, *best_of.parse_best_of(task.text), task)
            found = await self.host.start_attempts(request)
        elif listed := (await self.host.client.call(BestOfList(chat.cwd))).data:
            found = listed[-1]
        else:
            raise TriodeError(f"There are no attempts to compare. {best_of.USAGE}")
        self.host.tell(self.thread, "go", address=attempts_address(found))

    async def help(self, commands: SlashCommands, topic: str) -> None:
        self.thread.go(pane="help")

    async def agents(self, _: str) -> None:
        self.thread.go(pane="agents")

    async def diff(self, _: str) -> None:
        self.thread.go(pane="review")

    async def resume(self, name: str) -> None:
        if name:
            found = await find_thread(self.host.client, name, None)
            self.host.tell(self.thread, "go", address=address_of(found))
        else:
            self.host.tell(self.thread, "search")

    async def export(self, name: str) -> None:
        from triode.ui.export import as_markdown

        read = await self.host.client.call(ThreadExport(self.thread.id))
        name = name or f"triode-{read.thread.id}.md"
        self.host.tell(self.thread, "download", name=name, text=as_markdown(read))


class AppThread:
    """It is also the `View` and the `Composer` of the parts that it shares with the terminal.

    `AppState` owns it, gives it its events and runs it for as long as it is open.
    """

    def __init__(self, host: Host, cwd: str) -> None:
        self.chat = chat = Chat(Transcript(), cwd, self._turn_ended)
        self.dialogs = AppDialogs(self.redraw)
        self.cards: dict[int, Card] = {}  # By the id of the question.
        self.is_attached = False  # It is subscribed on the present connection.
        self.attaching = trio.Lock()
        self.problem = ""  # Why it could not be attached.
        self.is_new = False  # It has had no turn, so it is not stored.
        self.folder = cwd  # Where it was started, if it is new.
        self.wants_worktree = False  # Its first message is to go to a new worktree.
        self.turn_began = 0.0  # In seconds since 1970.
        self.last_used = trio.current_time()
        self.shown_diff: tuple[str, Diff] | None = None
        self.returned: list[TypedMessage] = []  # For the draft of the next tab that shows it.
        self.recorded: list[TypedMessage] = []  # Taken by a daemon that went before showing them.
        self.running = trio.CancelScope()
        self._host = host
        self._last_turn = ""
        self._choices = Choices()  # What the user has changed.
        self._seen = Choices()  # All of the settings, as they were last drawn.

        client = host.client
        self.actions = actions = Actions(self)
        self.outbox = outbox = UserOutbox(client, chat, self, actions, self.move_if_wanted)
        self.commands = commands = SlashCommands(
            client,
            chat,
            self,
            self,
            outbox,
            actions,
            _OwnCommands(self, host),
            SignIn(client, self, host.browser_env),
            self._open_other,
            self._moved,
            host.user_home,
        )
        self.completions = completions = Completions(client, chat, self, commands, actions)
        self.router = InputRouter(
            chat,
            self,
            actions,
            outbox,
            commands,
            completions,
            self.show,
            "Alt+Enter",
            returns_failed=True,
        )

    @property
    def id(self) -> str:
        return self.chat.thread_id

    @property
    def title(self) -> str:
        prompts = (prompt.text for prompt in self.chat.transcript.prompts.values())
        return self.chat.name or next(prompts, "")[:200] or "New thread"

    @property
    def draft_key(self) -> str:
        """Names its drafts in the browser. Until its first turn, a restart changes its id."""
        return f"new:{self.folder}" if self.is_new else self.id

    @property
    def is_idle(self) -> bool:
        """Whether closing it would lose nothing."""
        chat = self.chat
        return not (chat.busy or chat.jobs or chat.queued or self.returned or self.dialogs.open)

    @property
    def unasked_items(self) -> list[items.ThreadItem]:
        """The open items, without those that a card shows."""
        asked = {getattr(card.question.request, "item_id", "") for card in self.cards.values()}
        return [item for item in self.chat.transcript.live.values() if item.id not in asked]

    def address(self, **query: str) -> str:
        if self.is_new:
            return new_address(self.folder, **query)
        return address_of(self.id, **query)

    def go(self, **query: str) -> None:
        self._host.tell(self, "go", address=self.address(**query))

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        with self.running:
            async with trio.open_nursery() as self.actions.nursery:
                task_status.started()
                await self.actions.run_queue(after_each=self.router.submit_queued)

    async def restored_settings(self, opened: ThreadOpened) -> ThreadSettings:
        """Chooses again what the user had chosen, since a new daemon has forgotten it.

        The model and the mode give way to those of a turn that another client has run since.
        """
        before, turns = self.chat.settings, opened.thread.turns
        if before is None:
            return opened
        change = ThreadSettingsUpdate(opened.thread.id)
        own = self.chat.own_sandbox if before.mode == "plan" else before.sandbox
        if own and (own != opened.sandbox or opened.mode == "plan"):
            change = replace(change, sandbox_policy=own)
        if _choice_of(before) != _choice_of(opened) and (
            not turns or turns[-1].id == self._last_turn
        ):
            change = replace(
                change,
                model=before.model,
                model_provider=before.model_provider,
                effort=before.reasoning_effort,
                collaboration_mode=CollaborationMode(before.mode),
                cwd=before.cwd,
            )
        is_same = change == ThreadSettingsUpdate(opened.thread.id)
        return opened if is_same else await self._host.client.call(change)

    async def choose_again(self) -> None:
        """Brings back what the user had chosen before the app last closed this thread."""
        kept = self._host.choices.get(self.draft_key, self._last_turn)
        for update in kept.updates(self.id):
            try:
                self.chat.settings = await self._host.client.call(update)
            except TriodeError as error:
                self.show(warning(f"A setting that you chose earlier no longer applies: {error}"))
        self.chat.own_sandbox = kept.sandbox or self.chat.own_sandbox
        self.wants_worktree = kept.wants_worktree
        self._choices, self._seen = kept, self._settings_now()
        if kept != Choices():  # A frame between the updates has stored only some of them.
            self._keep_choices()
        self.refresh_branch()

    def leave_new(self) -> None:
        """Its first turn has begun, so the folder's next new thread starts from the defaults."""
        self._host.choices.put(self.draft_key, "", Choices())
        self.is_new = False
        self._keep_choices()

    def attach(self, opened: ThreadOpened, settings: ThreadSettings) -> None:
        shown, turns = self.chat.transcript.cells, opened.thread.turns
        own_sandbox = self.chat.own_sandbox
        self.chat.open(opened)
        self.chat.settings = settings
        self.chat.own_sandbox = own_sandbox or self.chat.own_sandbox
        if turns and turns[-1].id == self._last_turn and not self.chat.turn:
            self.chat.transcript.cells = _caught_up(shown, turns[-1])
        self.is_attached, self.problem, self.recorded = True, "", []
        self._seen = self._settings_now()
        if turns:
            self._note_start(turns[-1])
        self.refresh_branch()

    def show_stored(self, thread: Thread, problem: str) -> None:
        """For a thread that can only be read, such as one that another process has open."""
        chat = self.chat
        chat.thread, chat.name, self.problem = thread, thread.name, problem
        chat.transcript.load(thread.turns)
        self.recorded = []

    def detach(self, problem: str) -> None:
        """The server has recorded each message that it took, and refuses the others."""
        chat = self.chat
        self.is_attached, self.problem = False, problem
        for question_id in [*self.cards]:
            self._remove_card(question_id)
        self.recorded += [each for key, each in chat.sent.items() if key in chat.turn_of]
        chat.sent = {key: each for key, each in chat.sent.items() if key not in chat.turn_of}
        chat.turn, chat.turn_of, chat.jobs = None, {}, ()
        chat.transcript.end_turn()
        if chat.voice:
            chat.voice.cancel()

    def receive(self, event: Event) -> None:
        self.last_used = trio.current_time()
        match event:
            case Question():
                if card := card_for(event, self.show):
                    self.cards[event.id] = card
                self._host.changed()
            case notifications.QuestionResolved():
                self._remove_card(event.request_id)
                self._host.changed()
            case notifications.TurnStarted():
                self._note_start(event.turn)
                self._keep_choices()
                self.commands.plan.withdraw_offer()
                self.chat.apply(event)
            case notifications.ThreadReverted():
                self.actions.enqueue(self._reload)
            case notifications.ThreadClosed():
                self.detach("The daemon has closed this thread.")
            case _:
                self.chat.apply(event)
        self.redraw()

    async def enter(self, message: TypedMessage, queue: bool = False) -> None:
        """Returns once a message is with the daemon, where it outlasts the app, or is returned."""
        self.router.enter(message, queue and self.chat.busy)
        if not message.is_command:
            await self.actions.catch_up()

    async def move_if_wanted(self, hint: str) -> None:
        """Moves the thread into the worktree that the user has asked for."""
        if self.wants_worktree:
            await self.commands.worktrees.create(hint=hint)

    def refresh_branch(self) -> None:
        self.actions.start(self._read_branch)

    def show(self, *entries: Entry) -> None:
        for entry in entries:
            self.chat.transcript.add(entry)
        self.redraw()

    def show_diff(self, title: str, diff: Diff) -> None:
        self.shown_diff = title, diff
        self.go(pane="diff")

    def copy(self, text: str) -> str:
        self._host.tell(self, "copy", text=text)
        return "the clipboard"

    def configure(self, setup: FrontEndSetup) -> None:
        self.chat.shows_reasoning = not setup.hide_reasoning

    def redraw(self) -> None:
        """Every change of a setting is drawn, whichever button or command has made it."""
        if self._seen != (now := self._settings_now()):
            self._choices, self._seen = self._choices.with_changes(self._seen, now), now
            self._keep_choices()
        self._host.changed(self)

    refresh = redraw  # Suggestions are made anew for each frame.

    def insert(self, text: str) -> None:
        self._host.tell(self, "insert", text=text)

    def give_back(self, messages: Sequence[TypedMessage]) -> None:
        self.returned += messages
        self.redraw()

    def withhold(self, blocked: TypedMessage) -> None:
        """The app keeps no history of its own."""

    def _remove_card(self, question_id: int) -> None:
        """An answer that was half written goes to the composer."""
        if (card := self.cards.pop(question_id, None)) and not card.is_answered:
            self._host.tell(self, "withdrawn", name=card.draft, draftKey=self.draft_key)

    def _settings_now(self) -> Choices:
        if not (settings := self.chat.settings):
            return Choices()
        own = self.chat.own_sandbox if settings.mode == "plan" else settings.sandbox
        return replace(Choices.of(settings, own), wants_worktree=self.wants_worktree)

    def _keep_choices(self) -> None:
        # The daemon keeps the folder of a stored thread, which may move while the app is closed.
        choices = self._choices if self.is_new else replace(self._choices, cwd=None)
        self._host.choices.put(self.draft_key, self._last_turn, choices)

    def _moved(self) -> None:
        self.wants_worktree = False
        self.refresh_branch()
        self.redraw()

    def _note_start(self, turn: Turn) -> None:
        self._last_turn, self.turn_began = turn.id, turn.started_at or time.time()

    async def _open_other(
        self,
        request: ThreadOpening[ThreadOpened],
        heading: str,
        replay: bool = True,
        has_task: bool = False,
    ) -> UserOutbox:
        is_blank = isinstance(request, ThreadStart) and not has_task
        other = await self._host.open_new(replace(request, cwd=self.chat.cwd), is_blank)
        other.chat.chosen_config = dict(self.chat.chosen_config)
        if other.chat.chosen_config:
            other._choices = Choices(other._seen.model)
        other._keep_choices()
        self._host.tell(self, "go", address=other.address())
        return other.outbox

    async def _read_branch(self) -> None:
        try:
            request = BranchRead(self.chat.cwd, self.chat.folder_thread_id)
            self.chat.branch = (await self._host.client.call(request)).name
        except TriodeError:
            self.chat.branch = None

    async def _reload(self) -> None:
        read = await self._host.client.call(ThreadRead(self.id, include_turns=True))
        self.chat.transcript.rewind(turns := read.thread.turns)
        self._last_turn = turns[-1].id if turns else ""
        self._keep_choices()

    def _turn_ended(self, ended: notifications.TurnCompleted) -> None:
        chat = self.chat
        self.outbox.turn_ended(ended, keeps_stored=True)
        self.refresh_branch()
        if chat.proposed and not (chat.has_queue or chat.busy):
            self.actions.start(partial(self.commands.plan.offer_to_implement, chat.proposed))
        self.router.submit_queued()


def _caught_up(shown: list[Entry], last: Turn) -> list[Entry]:
    """What was shown has notes, plans and the start of a cut answer, which are not stored."""
    ids = {getattr(cell, "id", None) for cell in shown}
    has_ended = any(isinstance(cell, TurnEnd) and cell.turn.id == last.id for cell in shown)
    ending = [] if has_ended or last.status == "completed" else [TurnEnd(last)]
    return [*shown, *(item for item in last.items if item.id not in ids), *ending]


def _choice_of(settings: ThreadSettings) -> tuple[object, ...]:
    model = settings.model_provider, settings.model, settings.reasoning_effort
    return *model, settings.mode, settings.cwd


def new_address(folder: str, **query: str) -> str:
    return f"/new?{urlencode({'cwd': folder, **query})}"


def attempts_address(attempts: BestOf) -> str:
    return f"/best-of/{attempts.id}?{urlencode({'cwd': attempts.cwd})}"


def address_of(thread_id: str, **query: str) -> str:
    return f"/thread/{thread_id}{'?' * bool(query)}{urlencode(query)}"
