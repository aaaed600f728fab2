"""A turn's two checkpoints of the workspace: before its first write, and after its last."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import trio

from triode.actors.config.secrets import Secrets
from triode.actors.transcript_writer import Journal
from triode.actors.undo import Checkpoint, TurnLog, UndoStore, UndoStores
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol.notifications import DiffUpdated, TurnWaiting
from triode.pipeline.transcript.records import CheckpointRecord
from triode.pipeline.undo import HEARTBEAT_SECONDS, WriteEvent, work_event

_MAX_DIFF_BYTES = 4 * 2**20
_UNNOTICED_SECONDS = 0.5


class TurnCheckpoints:
    """Takes the checkpoints of one of the user's turns, and logs when the turn could write.

    The log lets undo tell the turn's changes from those that the user made meanwhile. Sub-agents
    share their root turn's object, so their writes are undone with it.
    """

    def __init__(
        self,
        turn_id: str,
        settings: Settings,
        journal: Journal,
        stores: UndoStores,
        secrets: Secrets,
        start_task: Callable[[str, Callable[[], Awaitable[None]]], None],
    ) -> None:
        """`start_task` runs a named task for as long as the turn lasts."""
        self._turn_id = turn_id
        self._settings = settings
        self._journal = journal
        self._stores = stores
        self._secrets = secrets
        self._start_task = start_task
        self._enabled = settings.config.undo.enabled and journal.path
        self._taking = trio.Lock()
        self._began = 0
        self._before: Checkpoint | None = None
        self._failure: TriodeError | None = None
        self._wrote = False
        self._log: TurnLog | None = None
        # Hooks may run before the first write, which opens the log.
        self._unlogged: list[WriteEvent] = []
        self._at_work = 0
        self._job_checks: set[Callable[[], bool]] = set()

    def begin_early(self) -> None:
        """Takes the first checkpoint while the model writes, so that no call waits for it."""
        if self._settings.config.sandbox_mode != "read-only":
            self._start_task("Saving files for undo", self._take_first)

    async def before_write(self, has_jobs: Callable[[], bool]) -> None:
        """From now on, changes also count as the turn's while `has_jobs` is true."""
        self._job_checks.add(has_jobs)
        await self._begin()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Files that change during this block count as the turn's changes."""
        self._count_work(+1)
        try:
            yield
        finally:
            self._count_work(-1)

    def patching(self, paths: Iterable[Path]) -> AbstractContextManager[None]:
        return self._log.patching(paths) if self._log else nullcontext()

    async def finish(self) -> None:
        """Takes the last checkpoint if the turn wrote, and reports its diff."""
        if not (self._log and self._before):
            return
        store, before = self._store, self._before
        try:
            last = await store.checkpoint()
            self._mark()  # The heartbeat has stopped, but a job may not have.
            after = await store.with_authorship(before.name, last.name, self._turn_id)
            uncovered = tuple(sorted({*last.uncovered_since(before), *after.uncovered}))
            await self._journal.record(self._saved(after, after=True, uncovered=uncovered))
            if after.name != before.name and (diff := await store.diff(before.name, after.name)):
                await self._secrets.refresh(diff)
                shown = self._journal.redactor.shorten(diff, _MAX_DIFF_BYTES)
                await self._journal.record(DiffUpdated(*self._journal.ids, shown))
        except TriodeError as error:
            await self._journal.warn(f"This turn cannot be undone. {error}")
        finally:
            self._log.mark(working=False)
            self._log.close()

    @cached_property
    def _store(self) -> UndoStore:
        return self._stores.for_workspace(self._settings)

    async def _take_first(self) -> None:
        async with self._taking:
            if self._enabled and not (self._before or self._failure):
                self._began = time.time_ns()
                try:
                    self._before = await self._store.checkpoint()
                except Exception as error:
                    self._failure = explained(error)

    async def _begin(self) -> None:
        if self._enabled and not (self._before or self._failure):
            async with trio.open_nursery() as waiting:
                waiting.start_soon(self._explain_wait)
                await self._take_first()
                waiting.cancel_scope.cancel()
        if self._wrote:  # A call beside this one may have come first.
            return
        self._wrote = True
        if self._before:
            self._log = self._store.start_log(self._turn_id, self._began, self._unlogged)
            self._start_task("Tracking changes for undo", self._heartbeat)
            self._mark()
            await self._journal.record(self._saved(self._before))
        elif self._failure:
            await self._journal.warn_once(f"Undo is off for this turn. {self._failure}")

    async def _explain_wait(self) -> None:
        await trio.sleep(_UNNOTICED_SECONDS)
        try:
            await self._journal.record(TurnWaiting(*self._journal.ids, "Saving files for undo"))
            await trio.sleep_forever()
        finally:
            await self._journal.record(TurnWaiting(*self._journal.ids, None))

    def _count_work(self, more: int) -> None:
        self._at_work += more
        self._mark()

    async def _heartbeat(self) -> None:
        while True:
            await trio.sleep(HEARTBEAT_SECONDS)
            self._mark()

    def _mark(self) -> None:
        if self._log:
            self._log.mark(self._at_work > 0 or any(has_jobs() for has_jobs in self._job_checks))
        elif not self._wrote:
            self._unlogged.append(work_event(self._at_work > 0, time.time_ns()))

    def _saved(
        self, checkpoint: Checkpoint, after: bool = False, uncovered: tuple[str, ...] = ()
    ) -> CheckpointRecord:
        cwd = str(self._settings.caller.cwd)
        return CheckpointRecord(self._turn_id, cwd, checkpoint.name, after, uncovered)
