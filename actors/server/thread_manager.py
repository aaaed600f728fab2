"""The thread manager: it loads threads as sessions, and unloads them."""

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.faults import contained
from triode.actors.server.loaded_thread import LoadedThread
from triode.actors.services import Services
from triode.actors.session import run_session
from triode.actors.storage.store import ThreadStore
from triode.actors.storage.transcript_file import TranscriptFile
from triode.actors.turn.setup import thread_settings
from triode.pipeline.config.settings import Launch
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.notifications import ThreadClosed, ThreadWarning
from triode.pipeline.transcript.state import ThreadState


class ThreadManager:
    def __init__(
        self, services: Services, nursery: trio.Nursery, broadcast: Callable[[Notification], None]
    ) -> None:
        self.services = services
        self.loaded: dict[str, LoadedThread] = {}
        self._nursery = nursery
        self._broadcast = broadcast
        self._stopping = False
        self._failures: dict[str, str] = {}  # Of threads that were not resumed since.
        self.last_fault: str | None = None  # An internal error while the server was stopping.

    def get(self, thread_id: str) -> LoadedThread:
        if thread_id not in self.loaded:
            not_loaded = f"thread {thread_id} is not loaded; resume it first"
            raise TriodeError(self._failures.get(thread_id, not_loaded))
        return self.loaded[thread_id]

    def create(self, state: ThreadState, launch: Launch, ephemeral: bool) -> LoadedThread:
        file = None if ephemeral else ThreadStore(launch.home).creating(state.header.id)
        if file:
            file.add([state.header])
        return self._start(state, file, launch, [])

    async def load(self, thread_id: str, launch: Launch, cwd: str | None = None) -> LoadedThread:
        """In the thread's own folder, unless `cwd` names another or that folder is gone."""
        while (loaded := self.loaded.get(thread_id)) and loaded.stop.cancel_called:
            await loaded.closed.wait()
        if loaded:
            return loaded
        store = ThreadStore(launch.home)
        with ExitStack() as on_failure:
            file = on_failure.enter_context(closing(store.writing(thread_id)))
            if file.path != store.path(thread_id):
                raise TriodeError(f"thread {thread_id} is archived; unarchive it first")
            state, warnings = _read(store, file.path)
            own = Path(state.configured.cwd if state.configured else state.header.cwd)
            if cwd is None and not own.is_dir():
                warnings.append(f"The thread's folder {own} is gone; it goes on in {launch.cwd}.")
            folder = own if cwd is None and own.is_dir() else launch.cwd / (cwd or "")
            launch = replace(launch, cwd=folder)
            thread_settings(launch, state)  # Bad settings are refused before the thread is touched.
            on_failure.pop_all()
        return self._start(state, file, launch, warnings)

    @asynccontextmanager
    async def borrow(self, thread_id: str, launch: Launch) -> AsyncIterator[LoadedThread]:
        """Loads the thread for this block alone, unless someone else wants it too."""
        was_loaded = thread_id in self.loaded
        loaded = await self.load(thread_id, launch)
        try:
            yield loaded
        finally:
            if not (was_loaded or loaded.in_use):
                await self.unload(thread_id)

    async def unload(self, thread_id: str) -> None:
        if loaded := self.loaded.get(thread_id):
            loaded.stop.cancel()
            await loaded.closed.wait()

    def stop_all(self) -> None:
        self._stopping = True
        for loaded in self.loaded.values():
            loaded.stop.cancel()

    def _start(
        self,
        state: ThreadState,
        file: TranscriptFile | None,
        launch: Launch,
        warnings: list[str],
    ) -> LoadedThread:
        loaded = LoadedThread(state, file.path if file else None, self._broadcast)
        self.loaded[loaded.id] = loaded
        self._failures.pop(loaded.id, None)
        for warning in warnings:
            self._broadcast(ThreadWarning(loaded.id, warning))
        self._nursery.start_soon(self._host, loaded, state, file, launch)
        return loaded

    async def _host(
        self,
        loaded: LoadedThread,
        state: ThreadState,
        file: TranscriptFile | None,
        launch: Launch,
    ) -> None:
        failure = None
        try:
            await run_session(
                self.services,
                launch,
                state,
                file,
                loaded.submissions,
                loaded.publish,
                loaded.stop,
            )
        except Exception as error:  # One session's fault is not the others'.
            failure = TriodeError(f"The thread was closed; resume it to go on. {explained(error)}")
            self._failures[loaded.id] = str(failure)
        finally:
            del self.loaded[loaded.id]
            async with contained("Closing the transcript"):
                if file:
                    file.close()
            async with contained("Closing the thread"):
                loaded.mark_closed(failure)
                self._broadcast(ThreadClosed(loaded.id))
            if self._stopping:
                self.last_fault = loaded.unheard_fault or self.last_fault


def _read(store: ThreadStore, path: Path) -> tuple[ThreadState, list[str]]:
    with store.reading(path) as transcript:
        state = transcript.state(transcript.header())
    if lost := len(transcript.damaged):
        return state, [f"{path}: skipped {lost} damaged or torn line(s); the rest was kept."]
    return state, []
