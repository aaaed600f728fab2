"""The terminal's connection to the app server: requests out, and events in."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import trio

from triode.actors.server.client import Client, Event, Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import notifications, requests
from triode.pipeline.protocol.base import Request, Result
from triode.pipeline.protocol.handshake import ServerStatusRead
from triode.pipeline.protocol.settings import BranchRead
from triode.ui.chat.actions import Actions
from triode.ui.chat.notes import BOLD, FAINT, Note, warning
from triode.ui.chat.state import AnyChat
from triode.ui.terminal.asker import Asker
from triode.ui.terminal.view import TerminalView
from triode.ui.text import one_line

_BRANCH_SECONDS = 2


class DeferredClient:
    """A `Client` that waits for the connection, because the user can type before there is one."""

    _client: Client

    def __init__(self) -> None:
        self._connected = trio.Event()

    def connect(self, client: Client) -> None:
        self._client = client
        self._connected.set()

    async def call(self, request: Request[Result]) -> Result:
        return await (await self._wait()).call(request)

    async def receive(self) -> list[Event]:
        return await (await self._wait()).receive()

    async def _wait(self) -> Client:
        if not self._connected.is_set():
            await self._connected.wait()
        return self._client


class BranchReader:
    """Keeps the footer's branch current. It asks when something happens, so idling is free."""

    def __init__(self, client: Client, chat: AnyChat, actions: Actions) -> None:
        self._client = client
        self._chat = chat
        self._actions = actions
        self._asked_at = -math.inf

    def refresh(self) -> None:
        if self._chat.settings:
            self._asked_at = trio.current_time()
            self._actions.start(self._read)

    def refresh_if_old(self) -> None:
        """The user may have switched branches in another window."""
        if trio.current_time() > self._asked_at + _BRANCH_SECONDS:
            self.refresh()

    async def _read(self) -> None:
        with suppress(TriodeError):  # The footer can do without it.
            request = BranchRead(self._chat.cwd, self._chat.folder_thread_id)
            self._chat.branch = (await self._client.call(request)).name


class Listener:
    """Passes the server's questions to the asker, and the open thread's events to the chat.

    It also switches threads, because events must be held back while it does.
    """

    def __init__(
        self,
        client: Client,
        chat: AnyChat,
        view: TerminalView,
        asker: Asker,
        actions: Actions,
        on_open: Callable[[], None],
    ) -> None:
        self._on_open = on_open
        self._client = client
        self._chat = chat
        self._view = view
        self._asker = asker
        self._actions = actions
        self._held: list[Event] | None = None

    async def run(self) -> None:
        while True:
            self._receive(await self._client.receive())

    async def open_thread(
        self,
        request: requests.ThreadOpening[requests.ThreadOpened],
        heading: str = "",
        replay: bool = True,
    ) -> None:
        """Starts, resumes or forks a thread in place of the open one. `replay` prints its end."""
        previous, jobs = self._chat.thread_id, self._chat.jobs
        with self.holding_events():
            opened = await self._client.call(request)
            title = opened.thread.name or one_line(opened.thread.preview, 60)
            if heading:
                self._view.show(Note([(BOLD, heading), (FAINT, f"  {title}")], (FAINT, "─ ")))
            self._chat.open(opened, replay)
            self._on_open()
        if previous and previous != opened.thread.id:
            await self._client.call(requests.ThreadUnsubscribe(previous))
            # They go on if another client still has that thread open.
            if jobs and previous not in (await self._client.call(ServerStatusRead())).busy_threads:
                for command in (one_line(job.command, 60) for job in jobs):
                    self._view.show(warning(f"Leaving the last thread ended its job: {command}"))

    @contextmanager
    def holding_events(self) -> Iterator[None]:
        """Events can overtake the response that says what they are about."""
        self._held = []
        try:
            yield
        finally:
            held, self._held = self._held, None
            self._receive(held or [])

    def _receive(self, events: list[Event]) -> None:
        if self._held is not None:
            self._held += events
            return
        for event in events:
            with self._actions.showing_failure():
                self._dispatch(event)
        self._view.redraw()

    def _dispatch(self, event: Event) -> None:
        match event:
            case Question():
                self._asker.add(event)
            case notifications.QuestionResolved():
                self._asker.withdraw(event.request_id)
            case notifications.ThreadEvent() if event.thread_id == self._chat.thread_id:
                self._chat.apply(event)
                if isinstance(event, notifications.ThreadReverted):
                    self._actions.enqueue(self._reload)
            case _ if self._chat.attempts:
                self._chat.attempts.apply(event)

    async def _reload(self) -> None:
        request = requests.ThreadRead(self._chat.thread_id, include_turns=True)
        read = await self._client.call(request)
        transcript, kept = self._chat.transcript, {turn.id for turn in read.thread.turns}
        gone = [each for each in transcript.prompts.items() if each[0] not in kept]
        transcript.load(read.thread.turns, replay=False)
        if gone and gone[0][0] != self._chat.rewound_here:
            place = f"before “{one_line(gone[0][1].text, 60)}”"
            self._view.show(warning(f"Another client has rewound this thread to {place}."))
