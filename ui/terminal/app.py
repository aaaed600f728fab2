"""Wires the terminal's tasks, and holds its connection to the app server.

terminal
├─ view           paints, at most once a frame
├─ keyboard       reads keys, from before the server is up
├─ signals
└─ connection
   ├─ listener    applies the server's events, and starts the asker for its questions
   └─ actions     messages and commands, in the order they were entered
"""

import math
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from typing import Any

import trio

from triode.actors.server.client import Client, Event, Question, open_client
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol import notifications as news
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.handshake import ServerStatusRead
from triode.pipeline.protocol.threads import ThreadSettings, Turn
from triode.ui.opening import Opening
from triode.ui.terminal.asker import Asker
from triode.ui.terminal.chat import Chat
from triode.ui.terminal.commands.agents import offer_to_implement
from triode.ui.terminal.device.screen import Screen
from triode.ui.terminal.input.completions import Completions
from triode.ui.terminal.input.composer import Composer, PromptHistory
from triode.ui.terminal.keyboard import Keyboard
from triode.ui.terminal.outbox import UserOutbox
from triode.ui.terminal.render import words
from triode.ui.terminal.render.cells import Cell, Note, failure
from triode.ui.terminal.render.rows import ACCENT, BOLD, FAINT
from triode.ui.terminal.start import open_first_thread
from triode.ui.terminal.view import TerminalView
from triode.version import __version__

Action = Callable[[], Awaitable[object]]

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


class App:
    client: Client  # From the first action on.
    _nursery: trio.Nursery

    def __init__(
        self,
        caller: Caller,
        history: PromptHistory,
        typed_ahead: bytes,
        editor_env: Callable[[], dict[str, str]],
    ) -> None:
        self.caller = caller
        self.editor_env = editor_env
        self.screen = Screen(caller.env, typed_ahead)
        self.chat = Chat(self._turn_ended)
        self.outbox = UserOutbox(self)
        self.completions = Completions(self)
        self.composer = Composer(caller, history)
        self.composer.completers = self.completions.completers
        self.view = TerminalView(self.screen, self.chat, self.composer)
        self.dialogs = self.view.dialogs
        self.chosen: dict[str, Any] = {}  # Settings picked here, which a new thread keeps.
        self.ended_by: int | None = None  # A signal.
        self.left_running = False  # A turn or a job, in a server that outlives this process.
        self.offer = trio.CancelScope()  # To implement a plan. Any other input withdraws it.
        self.connected = trio.Event()
        self._asker = Asker(self)
        self._staying = trio.CancelScope()
        self._early: list[Event] | None = None
        # Only a person at the keyboard fills it.
        self._to_do, self._actions = trio.open_memory_channel[Action](math.inf)

    @property
    def settings(self) -> ThreadSettings:
        assert self.chat.settings
        return self.chat.settings

    @property
    def cwd(self) -> str:
        return self.chat.settings.cwd if self.chat.settings else str(self.caller.cwd)

    @property
    def busy(self) -> bool:
        return bool(self.chat.turn or self.chat.sent)

    async def run(self, opening: Opening) -> None:
        folder = words.short_path(self.cwd, self.caller.user_home, "~")
        self.show(Note([(BOLD, "triode"), (FAINT, f" {__version__}  {folder}")], (ACCENT, "▲ ")))
        with (
            trio.open_signal_receiver(signal.SIGWINCH, signal.SIGTSTP, *_ENDING_SIGNALS) as signals,
            self.screen,
            redirect_stderr(self.view.stderr),
        ):
            try:
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self.view.run)
                    self._nursery.start_soon(Keyboard(self).run)
                    self._nursery.start_soon(self._heed, signals)
                    await self.view.painted.wait()
                    await self._converse(opening)
                    self._nursery.cancel_scope.cancel()
            finally:
                self.composer.clear(self.chat.thread_id)
                self.view.finish()

    def quit(self) -> None:
        self._staying.cancel()

    def show(self, *cells: Cell) -> None:
        for cell in cells:
            self.chat.transcript.add(cell)
        self.view.redraw()

    def alert(self, kind: str, message: str) -> None:
        wanted = self.view.options.notifications
        if not self.screen.focused and (wanted if isinstance(wanted, bool) else kind in wanted):
            self.screen.alert(message)

    def do(self, action: Action) -> None:
        """After the thread has opened, and after all that was entered before."""
        self._to_do.send_nowait(action)

    def start(self, action: Action) -> None:
        """At once, beside whatever else goes on."""
        self._nursery.start_soon(self.reporting, action)

    async def reporting(self, action: Action) -> None:
        with self.showing_failure():
            await action()
        self.view.redraw()

    @contextmanager
    def showing_failure(self) -> Iterator[None]:
        """Whatever goes wrong costs only this action, key or event."""
        try:
            yield
        except Exception as error:
            self.show(failure(str(explained(error))))

    async def open(
        self,
        request: requests.ThreadOpening[requests.ThreadOpened],
        did: str = "",
        replay: bool = True,
    ) -> None:
        # Events can overtake the answer that says which thread they are about.
        left, self._early = self.chat.thread_id, []
        try:
            opened = await self.client.call(request)
            title = opened.thread.name or opened.thread.preview[:60]
            if did:
                self.show(Note([(BOLD, did), (FAINT, f"  {title}")], (FAINT, "─ ")))
            self.chat.open(opened, replay)
        finally:
            early, self._early = self._early, None
            self._take(early)
        if left:
            await self.client.call(requests.ThreadUnsubscribe(left))

    async def _converse(self, opening: Opening) -> None:
        async with open_client(
            self.caller, "triode-terminal", in_background=True, detaches=True
        ) as self.client:
            self.connected.set()
            with self._staying:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._listen)
                    if await open_first_thread(self, opening):
                        await self._act()
                    self.quit()
            if self.busy or self.chat.jobs:
                await self._ask_what_goes_on()

    async def _ask_what_goes_on(self) -> None:
        with trio.move_on_after(1), suppress(TriodeError):  # A stuck server must not hold the exit.
            server = await self.client.call(ServerStatusRead())
            is_another = self.caller.is_remote or server.pid != os.getpid()
            self.left_running = is_another and self.chat.thread_id in server.busy_threads

    async def _act(self) -> None:
        self.view.redraw()
        async for action in self._actions:
            await self.reporting(action)
            self.outbox.send_queued()

    async def _listen(self) -> None:
        while True:
            self._take(await self.client.receive())

    def _take(self, events: list[Event]) -> None:
        if self._early is not None:
            self._early += events
            return
        for event in events:
            with self.showing_failure():
                self._take_one(event)
        self.view.redraw()

    def _take_one(self, event: Event) -> None:
        if isinstance(event, Question):
            self._asker.add(event)
        elif isinstance(event, news.QuestionResolved):
            self._asker.withdraw(event.request_id)
        elif isinstance(event, news.ThreadEvent) and event.thread_id == self.chat.thread_id:
            self.chat.take(event)
            if isinstance(event, news.ThreadReverted):
                self.do(self._reload)

    async def _heed(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGTSTP:
                self.screen.suspend(whole_job=False)
            elif self.screen.lent and number in (signal.SIGINT, signal.SIGQUIT):
                pass  # It was typed at the editor.
            elif number in _ENDING_SIGNALS:
                self.ended_by = number
                self.quit()
            self.view.redraw_now()

    async def _reload(self) -> None:
        read = await self.client.call(requests.ThreadRead(self.chat.thread_id, include_turns=True))
        self.chat.transcript.load(read.thread.turns, replay=False)

    def _turn_ended(self, turn: Turn) -> None:
        self.outbox.turn_ended(turn)
        if not self.chat.queued and self.screen.focused is False:
            self.alert("agent-turn-complete", f"The turn is {turn.status}")
        if self.chat.proposed and not (self.chat.queued or self.busy):
            self.start(partial(offer_to_implement, self, self.chat.proposed))
        self.outbox.send_queued()
