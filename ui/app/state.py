"""All that the app knows, which its tabs share."""

import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import trio
from msgspec.structs import replace

from triode.actors.server.client import Event, Question
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol import notifications, requests
from triode.pipeline.protocol.best_of import Attempt, BestOf, BestOfStart, BestOfUpdated
from triode.pipeline.protocol.requests import ThreadOpened, ThreadOpening
from triode.pipeline.protocol.settings import (
    FrontEndSetup,
    SettingsUpdated,
    SetupRead,
    TrustRequest,
)
from triode.pipeline.protocol.threads import ThreadStatus
from triode.ui.app.choices import ChoiceStore
from triode.ui.app.deliveries import Deliveries
from triode.ui.app.link import Daemon, DaemonLink
from triode.ui.app.listing import Listing, Mark, is_busy
from triode.ui.app.thread import AppThread, address_of, attempts_address
from triode.ui.text import one_line

IDLE_SECONDS = 1800  # After this, an idle thread that no tab shows is closed.
_TICK_SECONDS = 30  # How often ages such as "5m ago" are drawn again.
_ALERTS = {"waiting": "Waiting for you", "done": "Done", "failed": "Failed"}
_LIST_EVENTS = (
    notifications.ThreadStarted,
    notifications.ThreadNameUpdated,
    notifications.ThreadArchived,
    notifications.ThreadUnarchived,
    notifications.ThreadDeleted,
)


class Viewer(Protocol):
    """What the app needs of a tab."""

    @property
    def thread(self) -> AppThread | None: ...

    def leave_new_address(self, thread: AppThread) -> None: ...

    def redraw(self) -> None: ...

    def reload_if_failed(self) -> None: ...

    def send(self, name: str, /, **detail: Any) -> None: ...


class AppState:
    """The connection to the daemon, the list of threads, and the threads that are open.

    A thread is opened when a tab shows it, or when it has a question for the inbox. The others
    cost only their changes of status, however much they stream.
    """

    nursery: trio.Nursery  # For work that should go on after its tab has closed.

    def __init__(
        self,
        caller: Caller,
        daemon: Daemon,
        browser_env: Callable[[], dict[str, str]],
        choices: ChoiceStore,
    ) -> None:
        self.caller = caller
        self.user_home = caller.user_home
        self.browser_env = browser_env
        self.client = DaemonLink(daemon)
        self.listing = Listing(self.client, caller.home, self.changed)
        self.threads: dict[str, AppThread] = {}
        self.tabs: set[Viewer] = set()
        self.deliveries = Deliveries()
        self.choices = choices
        self.files: dict[str, Path] = {}  # The images that may be fetched, by an unguessable name.
        self.reports: dict[str, Path] = {}  # The same for the folders of batches.
        self.untrusted: set[TrustRequest] = set()  # What the user has said no to in this run.
        self._names: defaultdict[str, str] = defaultdict(secrets.token_urlsafe)
        self._new: dict[str, AppThread] = {}  # For each folder, one that has had no turn yet.
        self._starting = trio.Lock()
        self._opening = 0
        self._held: list[Event] = []

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self.nursery:
            self.nursery.start_soon(self.client.run, self._use_connection, self._lose_connection)
            task_status.started()
            while True:
                await trio.sleep(_TICK_SECONDS)
                self.changed()
                await self._close_idle_threads()

    def changed(self, thread: AppThread | None = None) -> None:
        for tab in self.tabs:
            if thread in (None, tab.thread):
                tab.redraw()

    def tell(self, thread: AppThread, name: str, /, **detail: Any) -> None:
        for tab in self.tabs:
            if tab.thread is thread:
                tab.send(name, **detail)

    def image_url(self, path: str) -> str:
        """An image element cannot send the token, so the address itself is the permission."""
        self.files[name := self._names[f"image:{path}"]] = Path(path)
        return f"/images/{name}"

    def report_url(self, folder: str) -> str:
        self.reports[name := self._names[f"report:{folder}"]] = Path(folder)
        return f"/reports/{name}"

    async def read_setup(self, cwd: str) -> FrontEndSetup:
        setup = await self.client.call(SetupRead(cwd))
        return replace(setup, trust=None) if setup.trust in self.untrusted else setup

    async def start_attempts(self, request: BestOfStart) -> BestOf:
        started = await self.client.call(request)
        return self.listing.best_of.setdefault(started.id, started)

    async def release(self, attempt: Attempt) -> None:
        """Closes its thread, which would keep its worktree in use, unless a tab shows that."""
        thread = self.threads.get(attempt.thread_id or "")
        if thread and any(tab.thread is thread for tab in self.tabs):
            # The end of an attempt unsubscribes the client that started it.
            await self.client.call(requests.ThreadResume(thread_id=thread.id, exclude_turns=True))
        elif thread and thread.chat.cwd == attempt.worktree.cwd:
            await self._close(thread)

    @property
    def waiting(self) -> list[AppThread]:
        return [thread for thread in self.threads.values() if thread.cards]

    async def open(self, thread_id: str) -> AppThread:
        """A thread that cannot be resumed is opened for reading, with the reason as its problem."""
        if (thread := self.threads.get(thread_id)) is None:
            created = await self._create(str(self.caller.cwd))
            if (thread := self.threads.setdefault(thread_id, created)) is not created:
                created.running.cancel()
        try:
            await self._attach(thread, requests.ThreadResume(thread_id=thread_id))
        except TriodeError as error:
            try:
                read = await self.client.call(requests.ThreadRead(thread_id, include_turns=True))
            except TriodeError:
                if not thread.id:
                    self._forget(thread)
                    raise
            else:
                thread.show_stored(read.thread, str(error))
        return thread

    async def blank(self, cwd: str) -> AppThread:
        """The thread that the next first message in this folder goes to."""
        async with self._starting:
            if (thread := self._new.get(cwd)) and thread.is_attached:
                return thread
            if thread:
                await self.attach(thread)
                return thread
            thread = await self.open_new(requests.ThreadStart(cwd=cwd), is_blank=True)
            with trio.CancelScope(shield=True):  # The next tab gets this thread as it is left.
                await thread.choose_again()
            return thread

    async def open_new(self, request: ThreadOpening[ThreadOpened], is_blank: bool) -> AppThread:
        """Starts or forks a thread. A blank one becomes what "New thread" shows in its folder."""
        thread = await self._create(request.cwd or str(self.caller.cwd))
        try:
            await self._attach(thread, request)
        except BaseException:
            self._forget(thread)
            raise
        if is_blank:
            thread.is_new = True
            self._new[thread.folder] = thread
        return thread

    async def attach(self, thread: AppThread) -> None:
        """Makes sure that the thread takes requests, if need be by starting the daemon."""
        await self.client.revive()
        start = requests.ThreadStart(cwd=thread.chat.cwd)
        await self._attach(
            thread, start if thread.is_new else requests.ThreadResume(thread_id=thread.id)
        )

    async def _create(self, cwd: str) -> AppThread:
        thread = AppThread(self, cwd)
        await self.nursery.start(thread.run)
        return thread

    async def _attach(self, thread: AppThread, request: ThreadOpening[ThreadOpened]) -> None:
        async with thread.attaching:
            if thread.is_attached:
                return
            # The server subscribes us even if the tab that asked has moved on.
            with trio.CancelScope(shield=True), self._holding_events():
                thread.configure(await self.client.call(SetupRead()))
                opened = await self.client.call(request)
                settings = await thread.restored_settings(opened)
                self.threads.pop(thread.id, None)
                self.threads[opened.thread.id] = thread
                is_first = thread.chat.settings is None
                thread.attach(opened, settings)
                if is_first and isinstance(request, requests.ThreadResume):
                    await thread.choose_again()
        self.changed()

    @contextmanager
    def _holding_events(self) -> Iterator[None]:
        """Events can overtake the response that says which thread they are about."""
        self._opening += 1
        try:
            yield
        finally:
            self._opening -= 1
            held, self._held = self._held, []
            for event in held:
                self._pass_on(event)

    def _forget(self, thread: AppThread) -> None:
        thread.running.cancel()
        self.threads = {key: each for key, each in self.threads.items() if each is not thread}
        self._new = {key: each for key, each in self._new.items() if each is not thread}

    async def _use_connection(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.listing.run, self._set_status)
            for tab in self.tabs:
                self._start(partial(self._catch_up, tab))
            self.changed()
            while True:
                for event in await self.client.receive():
                    self._receive(event)

    async def _catch_up(self, tab: Viewer) -> None:
        if tab.thread:
            await self.attach(tab.thread)
        tab.reload_if_failed()

    def _lose_connection(self) -> None:
        for thread in self.threads.values():
            thread.detach("")
        self.listing.forget_statuses()
        self.changed()

    def _receive(self, event: Event) -> None:
        if isinstance(event, notifications.ThreadStatusChanged):
            self._set_status(event.thread_id, event.status)
            self.listing.refresh()
        elif isinstance(event, _LIST_EVENTS):
            self.listing.refresh()
        elif isinstance(event, SettingsUpdated):
            self.listing.note_folder(event.thread_settings.cwd)
        elif isinstance(event, BestOfUpdated):
            self._update_attempts(event.best_of)
        self._pass_on(event)

    def _update_attempts(self, now: BestOf) -> None:
        before = self.listing.best_of.get(now.id)
        self.listing.best_of[now.id] = now
        known = (
            {each.name for each in before.attempts if each.status != "inProgress"} if before else ()
        )
        for attempt in now.attempts:
            if attempt.status != "inProgress" and attempt.name not in known:
                self._start(partial(self.release, attempt))
        if now.ended and (mark := self.listing.best_of_mark(now)) in _ALERTS:
            self._alert(now.preview or "The attempts", mark, attempts_address(now))
        self.changed()

    def _pass_on(self, event: Event) -> None:
        about = event.request if isinstance(event, Question) else event
        thread = self.threads.get(getattr(about, "thread_id", ""))
        if thread and thread.is_attached:
            with thread.actions.showing_failure():
                thread.receive(event)
            if thread.is_new and isinstance(event, notifications.TurnStarted):
                thread.leave_new()
                self._new = {key: each for key, each in self._new.items() if each is not thread}
                for tab in self.tabs:
                    if tab.thread is thread:
                        tab.leave_new_address(thread)
        elif self._opening:
            self._held.append(event)

    def _set_status(self, thread_id: str, status: ThreadStatus) -> None:
        before, mark = self.listing.mark(thread_id), self.listing.set_status(thread_id, status)
        if mark == before:
            return
        self.changed()
        if mark == "waiting":
            self._start(partial(self.open, thread_id))
            self._notify(thread_id, mark)
        elif is_busy(before) and not is_busy(mark) and not self._is_attempt(thread_id):
            self._start(partial(self._announce_end, thread_id))

    def _is_attempt(self, thread_id: str) -> bool:
        running = (each for each in self.listing.best_of.values() if not each.ended)
        return any(each.thread_id == thread_id for best_of in running for each in best_of.attempts)

    async def _announce_end(self, thread_id: str) -> None:
        """Nothing is said if the user stopped the turn, or if another has begun."""
        if (mark := await self.listing.read_ending(thread_id)) in ("done", "failed"):
            self.listing.unread.add(thread_id)
            self._notify(thread_id, mark)
            self.changed()

    def _notify(self, thread_id: str, mark: Mark) -> None:
        known = self.listing.threads.get(thread_id) or self.threads.get(thread_id)
        self._alert(known.title if known else "A new thread", mark, address_of(thread_id))

    def _alert(self, title: str, mark: Mark, address: str) -> None:
        for tab in self.tabs:
            tab.send("notify", title=one_line(title, 80), text=_ALERTS[mark], address=address)

    def _start(self, work: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            try:
                await work()
            except Exception as error:
                for tab in self.tabs:
                    tab.send("toast", text=str(explained(error)))

        self.nursery.start_soon(run)

    async def _close_idle_threads(self) -> None:
        for thread in list(self.threads.values()):
            if any(tab.thread is thread for tab in self.tabs):
                thread.last_used = trio.current_time()
            elif thread.is_idle and thread.last_used + IDLE_SECONDS < trio.current_time():
                await self._close(thread)

    async def _close(self, thread: AppThread) -> None:
        self._forget(thread)
        with suppress(TriodeError):
            await self.client.call(requests.ThreadUnsubscribe(thread.id))
