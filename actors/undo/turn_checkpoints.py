"""A turn's two checkpoints of the workspace: before its first write, and after its last."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.actors.system.faults import start_contained
from triode.actors.tools.jobs import Jobs
from triode.actors.undo import Snapshot, TurnLog, UndoStore
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol.notifications import DiffUpdated, TurnWaiting
from triode.pipeline.transcript.records import SnapshotRecord
from triode.pipeline.undo import PULSE_SECONDS, WriteEvent, work_mark

if TYPE_CHECKING:
    from triode.actors.turn.turn import Turn

_MAX_DIFF_BYTES = 4 * 2**20
_UNNOTICED_SECONDS = 0.5


class TurnSnapshots:
    """The user's turn covers what its sub-agents write, so theirs pass everything on to it."""

    def __init__(self, turn: "Turn") -> None:
        around, settings = turn.around, turn.setup.settings
        self._turn = turn
        self._journal = turn.journal
        self._root: TurnSnapshots = turn.root.snapshots if around.parent else self
        self._enabled = settings.config.undo.enabled and around.transcript and not around.parent
        self._taking = trio.Lock()
        self._began = 0
        self._before: Snapshot | None = None
        self._failure: TriodeError | None = None
        self._wrote = False
        self._log: TurnLog | None = None
        # Hooks may run before the first write, which opens the log.
        self._unlogged: list[WriteEvent] = []
        self._at_work = 0
        self._job_owners: set[Jobs] = set()

    def begin_early(self, nursery: trio.Nursery) -> None:
        """While the model streams, so that the first write need not wait."""
        if self._turn.config.sandbox_mode != "read-only":
            nursery.start_soon(self._take_first)

    async def before_write(self) -> None:
        self._root._job_owners.add(self._turn.around.processes)
        await self._root._begin()

    @contextmanager
    def working(self) -> Iterator[None]:
        """What changes meanwhile, or while a background job runs, is the turn's doing."""
        self._root._count_work(+1)
        try:
            yield
        finally:
            self._root._count_work(-1)

    def patching(self, paths: Iterable[Path]) -> AbstractContextManager[None]:
        return log.patching(paths) if (log := self._root._log) else nullcontext()

    async def finish(self) -> None:
        if not (self._log and self._before):
            return
        store, before = self._store, self._before
        try:
            last = await store.snapshot()
            self._mark()  # The pulse has stopped, but a job may not have.
            after = await store.attributed(before.name, last.name, self._turn.id)
            uncovered = tuple(sorted({*last.uncovered_since(before), *after.uncovered}))
            await self._journal.record(self._saved(after, after=True, uncovered=uncovered))
            if after.name != before.name and (diff := await store.diff(before.name, after.name)):
                await self._turn.around.secrets.refresh(diff)
                shown = self._journal.redactor.shorten(diff, _MAX_DIFF_BYTES)
                await self._journal.record(DiffUpdated(*self._journal.ids, shown))
        except TriodeError as error:
            await self._journal.warn(f"This turn cannot be undone. {error}")
        finally:
            self._log.mark(working=False)
            self._log.close()

    @cached_property
    def _store(self) -> UndoStore:
        return self._turn.around.services.undo.for_workspace(self._turn.setup.settings)

    async def _take_first(self) -> None:
        async with self._taking:
            if self._enabled and not (self._before or self._failure):
                self._began = time.time_ns()
                try:
                    self._before = await self._store.snapshot()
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
            self._log = self._store.start_log(self._turn.id, self._began, self._unlogged)
            start_contained(self._turn.nursery, "Tracking changes for undo", self._pulse)
            self._mark()
            await self._journal.record(self._saved(self._before))
        elif self._failure:
            await self._turn.around.warn_once(f"Undo is off for this turn. {self._failure}")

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

    async def _pulse(self) -> None:
        while True:
            await trio.sleep(PULSE_SECONDS)
            self._mark()

    def _mark(self) -> None:
        if self._log:
            self._log.mark(self._at_work > 0 or any(jobs.has_jobs for jobs in self._job_owners))
        elif not self._wrote:
            self._unlogged.append(work_mark(self._at_work > 0, time.time_ns()))

    def _saved(
        self, snapshot: Snapshot, after: bool = False, uncovered: tuple[str, ...] = ()
    ) -> SnapshotRecord:
        cwd = str(self._turn.setup.settings.caller.cwd)
        return SnapshotRecord(self._turn.id, cwd, snapshot.name, after, uncovered)
