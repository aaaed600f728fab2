"""Sees to it that all of a turn's changes to files reach its journal."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.actors.config.secrets import Secrets
from triode.actors.sandbox import Process
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.transcript_writer import Journal
from triode.actors.undo.workspace import head_of, workspace_root
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.notifications import DiffUpdated, TurnWaiting
from triode.pipeline.transcript.records import ChangesRecord

if TYPE_CHECKING:
    from triode.actors.patching import PatchPlan
    from triode.actors.undo.checkpoints.comparison import Checkpoints
    from triode.actors.undo.conclusion import Conclusion

_UNNOTICED_SECONDS = 0.5
# After an interrupt, this is how long the turn's end may take. The next undo does what is left.
_PATIENCE_SECONDS = 1.5
_LISTED_FILES = 20_000
_NAMED_PATHS = 5
_SUMMARISED_FILES = 30


class TurnRecorder:
    """Records one of the user's turns for undo. Its sub-agents share it.

    Until something is written, it makes no file and starts no process.
    """

    def __init__(
        self, turn_id: str, settings: Settings, journal: Journal, secrets: Secrets
    ) -> None:
        """With an empty `turn_id` it is for work outside every turn, and records nothing."""
        self._turn_id = turn_id
        self._settings = settings
        self._journal = journal
        self._secrets = secrets
        self._first_spec: JournalSpec | None = None
        self._used = 0
        self._running: set[Process] = set()
        self._checkpoints: Checkpoints | None = None
        self._may_checkpoint = True
        self._checkpointing = trio.Lock()
        self._unrecorded: str | None = None

    async def before_command(self, permissions: Permissions) -> JournalSpec | None:
        """The journal for a command's writes. If none can see them, it takes a checkpoint."""
        if permissions.mode == "read-only" and not permissions.granted:
            return None
        if permissions.confined and sys.platform == "linux":
            return self._spec()
        await self.before_unjournalled()
        return None

    def for_own_writes(self) -> JournalSpec | None:
        """For files that triode writes as undo does, saving all that they replace."""
        return (spec := self._spec()) and spec._replace(room=sys.maxsize)

    def follow(self, process: Process) -> None:
        """Call this once a command has started with the journal."""

        def at_end() -> None:
            self._running.discard(process)
            used, failure = process.journalled
            self._used += used
            if failure:
                self._unrecorded = f"Its journal could not be written: {failure}."

        self._running.add(process)
        process.at_end.append(at_end)

    async def adopt(self, job: Process, permissions: Permissions) -> None:
        """From now on, what a running job writes is this turn's."""
        if job not in self._running and (spec := await self.before_command(permissions)):
            await job.switch_journal(spec)
            if job.returncode is None:
                self.follow(job)

    async def before_unjournalled(self) -> None:
        """Returns once there is a checkpoint from before the first write that no journal sees."""
        async with self._checkpointing:
            if self._may_checkpoint and (spec := self._spec()):
                async with trio.open_nursery() as waiting:
                    waiting.start_soon(self._explain_wait)
                    await self._take_checkpoint(spec)
                    waiting.cancel_scope.cancel()
                self._may_checkpoint = False

    @contextmanager
    def patching(self, plan: "PatchPlan", scratch: Path) -> Iterator[None]:
        """Logs a patch that the block applies, except for its files in `scratch`."""
        from triode.actors.undo.patches import PatchLog

        if not (spec := self._spec()):
            yield
            return
        with closing(PatchLog(spec, plan, scratch)) as log:
            # If a file is gone, the patch is about to fail.
            with self._failure_noted(), suppress(FileNotFoundError):
                log.begin()
            try:
                yield
            except BaseException:
                with self._failure_noted():
                    log.take_back()
                raise
            with self._failure_noted():
                self._used += log.settle()

    async def finish(self, is_interrupted: Callable[[], bool]) -> None:
        """Completes the journal and names it in the transcript, if the turn changed anything."""
        self._may_checkpoint = False
        spec, conclusion = self._first_spec, None
        has_changes = bool(spec and os.path.exists(spec.folder))
        try:
            if spec and has_changes:
                conclusion = await self._conclude(spec, is_interrupted)
                has_changes = not conclusion or bool(conclusion.steps or conclusion.uncovered)
        finally:
            if self._checkpoints:
                self._checkpoints.close()
            if has_changes or self._unrecorded or self._running:
                only_jobs = not (has_changes or self._unrecorded)
                files = (conclusion and conclusion.files) or ()
                record = ChangesRecord(
                    self._turn_id,
                    str(self._root),
                    self._unrecorded,
                    only_jobs,
                    self._listed(file.path for file in files),
                )
                await self._journal.record(record)
        if self._unrecorded and self._settings.config.undo.enabled:
            await self._journal.warn(f"This turn cannot be undone in full. {self._unrecorded}")
        if spec and conclusion:
            await self._store(Path(os.fsdecode(spec.folder)), conclusion, has_changes)
        if has_changes or self._unrecorded:
            await self._show_diff(conclusion)

    async def changed_so_far(self) -> tuple[str, ...]:
        """Some of the files that the turn has changed, for a summary."""
        if (spec := self._first_spec) and os.path.exists(spec.folder):
            from triode.actors.undo.conclusion import changed_so_far

            with suppress(TriodeError, OSError):
                return self._listed(await changed_so_far(spec, self._settings))
        return ()

    def _listed(self, paths: Iterable[str]) -> tuple[str, ...]:
        """Few enough that a formatter's run does not push all others out of a summary."""
        return tuple(valid_unicode(str(self._root / p)) for p in islice(paths, _SUMMARISED_FILES))

    @cached_property
    def _root(self) -> Path:
        return workspace_root(self._settings)

    def _spec(self) -> JournalSpec | None:
        limits = self._settings.config.undo
        if not (self._journal.path and self._turn_id):
            return None
        if not limits.enabled:
            self._unrecorded = "undo.enabled was false."
            return None
        if self._first_spec is None:
            from triode.actors.undo.store import UndoStore

            store = UndoStore(self._settings.caller.home)
            folder = store.new_journal(self._root, self._turn_id, limits.keep_days)
            self._first_spec = JournalSpec(
                bytes(folder), bytes(self._root), head_of(self._root), 0, self._journal.thread_id
            )
        return self._first_spec._replace(room=limits.max_store_bytes - self._used)

    @contextmanager
    def _failure_noted(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._unrecorded = f"Its journal could not be written: {error.strerror}."

    async def _take_checkpoint(self, spec: JournalSpec) -> None:
        from triode.actors.supervisor.journal import JournalWriter
        from triode.actors.undo.checkpoints.comparison import Checkpoints

        try:
            self._checkpoints = self._checkpoints or Checkpoints(self._settings)
            with closing(JournalWriter(spec)) as journal:
                await self._checkpoints.take_first(journal)
        except Exception as error:
            self._unrecorded = f"What it did outside the sandbox is not known. {explained(error)}"

    async def _explain_wait(self) -> None:
        await trio.sleep(_UNNOTICED_SECONDS)
        try:
            await self._journal.record(TurnWaiting(*self._journal.ids, "Saving files for undo"))
            await trio.sleep_forever()
        finally:
            await self._journal.record(TurnWaiting(*self._journal.ids, None))

    async def _conclude(
        self, spec: JournalSpec, is_interrupted: Callable[[], bool]
    ) -> "Conclusion | None":
        from triode.actors.undo.conclusion import conclude

        async def give_up_after_interrupt() -> None:
            await trio.sleep(_PATIENCE_SECONDS)
            while not is_interrupted():  # noqa: ASYNC110 (a cancel scope has no event)
                await trio.sleep(0.05)
            work.cancel_scope.cancel()

        conclusion = None
        async with trio.open_nursery() as work:
            work.start_soon(give_up_after_interrupt)
            try:
                conclusion = await conclude(self._spec() or spec, self._settings, self._checkpoints)
            except (TriodeError, OSError) as error:
                self._unrecorded = f"Its journal could not be completed. {explained(error)}"
            work.cancel_scope.cancel()
        return conclusion

    async def _store(self, folder: Path, conclusion: "Conclusion", has_changes: bool) -> None:
        from triode.actors.undo.store import UndoStore, remove_journal

        journal, limit = self._journal, self._settings.config.undo.max_store_bytes
        if not has_changes:
            if not self._running:
                await trio.to_thread.run_sync(remove_journal, folder)
            return
        with suppress(OSError):
            store = UndoStore(self._settings.caller.home)
            await trio.to_thread.run_sync(store.add, folder, limit)
        unsaved, uncovered = conclusion.unsaved(), conclusion.uncovered
        # They are in no diff and in no commit, so nothing else would tell the user.
        if deleted := sorted(set(conclusion.deleted_ignored).difference(unsaved)):
            await journal.warn(
                f"This turn deleted {self._some(deleted)}, which git ignores. "
                "Undo can bring back what was deleted."
            )
        if uncovered:
            await journal.warn(
                f"Undo cannot bring back {self._some(uncovered)}. For work outside the sandbox, "
                "it does not save ignored files, nested repositories or files over "
                "undo.max_file_bytes."
            )
        if lacking := sorted(set(unsaved).difference(uncovered)):
            await journal.warn(
                f"Undo cannot bring back {self._some(lacking)}. The earlier content could not be "
                f"read, or did not fit in undo.max_store_bytes ({limit:,} bytes)."
            )

    def _some(self, paths: list[str]) -> str:
        names = [path.removeprefix(f"{self._root}/") for path in paths[:_NAMED_PATHS]]
        more = f" and {len(paths) - len(names):,} more" * (len(paths) > len(names))
        return valid_unicode(", ".join(names)) + more

    async def _show_diff(self, conclusion: "Conclusion | None") -> None:
        from triode.pipeline.undo.diff import shortened

        journal, files = self._journal, conclusion.files if conclusion else None
        is_known = files is not None and not self._unrecorded
        if is_known and not files:
            return
        await self._secrets.refresh(diff := shortened(conclusion.diff) if conclusion else "")
        count, shown = len(files or ()), journal.redactor.redact(diff)
        listed = files if is_known and count <= _LISTED_FILES else None
        await journal.record(DiffUpdated(*journal.ids, shown, count, listed))
