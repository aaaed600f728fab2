"""One undo, redo or rewind of files: reads the turns' journals, reverses them and reports."""

import os
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from functools import cache, cached_property, partial
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.supervisor.journal import DEPENDENCIES, JournalWriter
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system.clock import new_id
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.git import plain_git
from triode.actors.system.project_root import worktree_folder
from triode.actors.system.trees import remove_tree
from triode.actors.undo import bases
from triode.actors.undo.checkpoints.comparison import migrate
from triode.actors.undo.checkpoints.volumes import CheckpointDirectory
from triode.actors.undo.conclusion import conclude
from triode.actors.undo.diff import merged
from triode.actors.undo.disk import Preview, RealDisk, look, settle_exchange
from triode.actors.undo.restore import Outcome, Restore, without_repositories
from triode.actors.undo.store import BY_UNDO, UndoStore, journals_after, read_log, workspace_key
from triode.actors.undo.workspace import coverage, head_of, other_heads, workspace_root
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import slashed
from triode.pipeline.protocol.requests import FileOutcome, FilesReverted, UndoOptions
from triode.pipeline.transcript.records import ChangesRecord, CheckpointRecord, UndoRecord
from triode.pipeline.undo.log import Log
from triode.pipeline.undo.stack import TurnChanges
from triode.pipeline.undo.steps import Step, UndoError, inverse, lacks_result, upwards, with_results

_UNCOVERED = "the sandbox did not log this change, and checkpoints omit ignored and large files"
SEE_LIMITS = "See undo.keep_days and undo.max_store_bytes."
_EXPIRED = f"What was saved of this turn has expired, or made room for later turns. {SEE_LIMITS}"
_HEAD = re.compile(r"(.*?)(/logs)?/HEAD", re.DOTALL)
_REPORTED_WHOLE = re.compile(rf"(.*?(?:\A|/)(?:\.git|{DEPENDENCIES}))(?:/|\Z)", re.DOTALL)


class _Plan(Struct, frozen=True):
    """What is left to reverse of one turn."""

    turn: TurnChanges
    root: Path
    steps: list[Step] = []
    uncovered: list[str] = []
    problem: str | None = None
    head_moved: str | None = None


class Reversal:
    """Reverses turns' changes. `record` returns once its record is in the transcript."""

    def __init__(
        self,
        caller: Caller,
        is_own_folder: bool,
        record: Callable[[UndoRecord], Awaitable[None]],
    ) -> None:
        """`is_own_folder` says whether the thread's last turn ran in the caller's folder."""
        self._caller = caller
        self._is_own_folder = is_own_folder
        self._record = record
        self._store = UndoStore(caller.home)
        self._steps_in = cache(lambda journal: read_log(journal).steps())

    async def run(
        self, turns: list[TurnChanges], undoing: bool, options: UndoOptions
    ) -> FilesReverted:
        journals = await journals_for(turns, self._store, self._settings)
        plans = [await self._plan(turn, journals, undoing, options) for turn in turns]
        head_moved = next(filter(None, (plan.head_moved for plan in reversed(plans))), None)
        applies = not options.dry_run and (options.force or not head_moved)
        root = plans[0].root if plans else Path("/")
        # It is named like a journal, so that it expires if this process is killed.
        scratch = self._store.new_journal(root, f"{BY_UNDO}merges-{new_id()}", keep_days=1)
        with ExitStack() as cleanup, trio.CancelScope(shield=True):
            cleanup.callback(remove_tree, scratch)
            restore, preview = Restore(partial(self._merge, scratch), options.all), Preview()
            whole = []
            for plan in plans:
                if applies:
                    whole.append(await self._apply(plan, restore, undoing, options.skip))
                else:
                    is_whole = await trio.to_thread.run_sync(restore.run, plan.steps, preview)
                    whole.append(is_whole and not (plan.uncovered or plan.problem))
        uncovered = (path for plan in plans for path in plan.uncovered)
        outcomes = [
            *restore.outcomes,
            *(Outcome("unsaved", p, reason=_UNCOVERED) for p in uncovered),
        ]
        report, worktree = _report(outcomes, root), worktree_folder(root, self._store.home)
        return replace(
            report,
            restored=report.restored * applies,
            turn_ids=tuple(turn.turn_id for turn in turns),
            applied=applies,
            whole=all(whole),
            skipped=options.skip,
            head_moved=head_moved,
            worktree=worktree.name if worktree else None,
            problems=tuple(dict.fromkeys(plan.problem for plan in plans if plan.problem)),
        )

    async def recover(self, turn_id: str, old: CheckpointRecord | None) -> ChangesRecord | None:
        """Completes the journal of a turn that was killed. Returns its record, if it has one.

        `old` is its first checkpoint, if the first release took that.
        """
        if old:
            root = workspace_root(load_settings(replace(self._caller, cwd=Path(old.workspace))))
            folder = self._store.new_journal(root, turn_id, self._settings.config.undo.keep_days)
            directory = CheckpointDirectory.at(self._store.home, root).path.name
            with closing(JournalWriter(JournalSpec(bytes(folder), bytes(root), None, 0))) as writer:
                writer.append(("checkpoint", directory, old.tree, None))
        if (journal := self._store.journals().get(turn_id)) is None:
            return None
        locate = partial(self._locate, {journal.parent.name}, UndoOptions())
        now = (await trio.to_thread.run_sync(read_log, journal, locate)).root
        with suppress(TriodeError, OSError):  # An undo then tries again, and gives the reason.
            await self._conclude(journal, Path(now))
        return ChangesRecord(turn_id, now)

    @cached_property
    def _settings(self) -> Settings:
        return load_settings(self._caller)

    async def _plan(
        self, turn: TurnChanges, journals: dict[str, Path], undoing: bool, options: UndoOptions
    ) -> _Plan:
        own, theirs = (turn.done, turn.undone) if undoing else (turn.undone, turn.done)
        problem = turn.unrecorded if undoing else None
        if any(name not in journals for name in own):
            problem = problem or _EXPIRED
        present = [journals[name] for name in (*own, *theirs) if name in journals]
        if not present:
            return _Plan(turn, Path(turn.workspace), problem=problem)
        locate = cache(partial(self._locate, {path.parent.name for path in present}, options))

        async def read(name: str) -> Log:
            return await trio.to_thread.run_sync(_read_settled, journals[name], locate)

        logs = {n: await read(n) for n in (*own, *theirs) if n in journals}
        if (first := logs.get(turn.turn_id)) and first.checkpoint and not problem:
            await self._conclude(journals[turn.turn_id], Path(first.root))
            logs[turn.turn_id] = await read(turn.turn_id)
        root = next(iter(logs.values())).root
        done = {key for log in logs.values() for key in log.done}
        steps, nested = list[Step](), None
        for name in filter(logs.__contains__, own):
            logged = await trio.to_thread.run_sync(
                logs[name].steps, coverage(self._store.home, root)
            )
            if name == turn.turn_id:
                nested = _moved_nested_head(logged, root)
                logged = without_repositories(logged)
            if any(map(lacks_result, logged)):
                later = await trio.to_thread.run_sync(self._steps_after, name, journals)
                logged = with_results(logged, logged + later)
            steps += (replace(step, key=f"{name}/{step.key}") for step in logged)
        heads: dict[str, str | None] = {}
        for name in filter(logs.__contains__, own):
            heads |= {root: logs[name].head, **logs[name].other_heads}
        uncovered = [path for name in own if name in logs for path in logs[name].uncovered]
        left = [step for step in steps if step.key not in done]
        moved = _moved_head(heads, root) or nested if left else None
        return _Plan(turn, Path(root), inverse(left), uncovered, problem, moved)

    def _steps_after(self, name: str, journals: dict[str, Path]) -> list[Step]:
        steps: list[Step] = []
        for journal in journals_after(name, journals):
            with suppress(UndoError):  # It has just expired.
                steps += self._steps_in(journal)
        return steps

    async def _conclude(self, journal: Path, root: Path) -> None:
        """Completes the journal of a turn that was killed, or interrupted at its very end."""
        room = self._settings.config.undo.max_store_bytes
        await conclude(
            JournalSpec(bytes(journal), bytes(root), None, room),
            load_settings(replace(self._caller, cwd=root)),
        )
        with suppress(OSError):
            await trio.to_thread.run_sync(self._store.add, journal, room)

    def _locate(self, keys: set[str], options: UndoOptions, first_root: str) -> str:
        """Where the workspace is now."""
        here, asked_in = resolved(self._caller.cwd), resolved(Path(options.cwd or self._caller.cwd))
        for root in (Path(first_root), here, *here.parents, asked_in, *asked_in.parents):
            if workspace_key(root) in keys and root.is_dir():
                return slashed(root)
        if os.path.isdir(first_root):
            return first_root
        if self._is_own_folder or options.force:
            return slashed(workspace_root(self._settings))
        raise UndoError(
            f"The folder {first_root} is gone. If it has been moved, run this in its new place, "
            "with --force if it is now on another disk."
        )

    async def _apply(self, plan: _Plan, restore: Restore, undoing: bool, skip: bool) -> bool:
        limits, name = self._settings.config.undo, BY_UNDO + new_id()
        folder = self._store.new_journal(plan.root, name, limits.keep_days)
        spec = JournalSpec(bytes(folder), bytes(plan.root), head_of(plan.root), sys.maxsize)
        record = UndoRecord(plan.turn.turn_id, undoing, name, whole=False)

        async def store(record: UndoRecord) -> None:
            if undoing:
                bases.note_undo(self._store.home, record.turn_id)
            await self._record(record)

        with closing(JournalWriter(spec)) as journal:
            # A change that is not recorded could not be reversed, so a failure here stops all.
            disk = RealDisk(journal, partial(trio.from_thread.run, store, record))
            is_whole = await trio.to_thread.run_sync(restore.run, plan.steps, disk)
            if disk.has_begun:
                with suppress(OSError):
                    journal.append(*other_heads(plan.steps, slashed(plan.root)))
        is_whole = is_whole and not (plan.uncovered or plan.problem)
        if is_whole or skip:
            await store(replace(record, journal=name if disk.has_begun else "", whole=True))
        if is_whole and not undoing:
            bases.note_redo(self._store.home, record.turn_id)
        if disk.has_begun:
            with suppress(OSError):
                await trio.to_thread.run_sync(self._store.add, folder, limits.max_store_bytes)
        return is_whole

    def _merge(self, scratch: Path, *sides: str) -> str | None:
        limit = self._settings.config.undo.max_file_bytes
        with suppress(TriodeError):  # There is no git.
            if all(state and state.size <= limit for state in map(look, sides)):
                git = plain_git(self._settings, private_folder(scratch))
                return trio.from_thread.run(merged, sides, git, scratch)
        return None


async def journals_for(
    turns: list[TurnChanges], store: UndoStore, settings: Settings
) -> dict[str, Path]:
    """All journals, once those of the turns that the first release stored have been made."""
    journals = store.journals()
    old = [turn for turn in turns if turn.checkpointed and turn.first_journal not in journals]
    for turn in old:
        await migrate(turn, store, plain_git(settings, store.home), settings.config.undo.keep_days)
    return store.journals() if old else journals


def _read_settled(journal: Path, locate: Callable[[str], str]) -> Log:
    if not (log := read_log(journal, locate)).exchange:
        return log
    with closing(JournalWriter(JournalSpec(bytes(journal), b"", None, 0))) as writer:
        settle_exchange(log.exchange, writer)
    return read_log(journal, locate)


def _moved_head(heads: dict[str, str | None], root: str) -> str | None:
    for folder, head in heads.items():
        if head and (now := head_of(Path(folder))) and now != head:
            where = "" if folder == root else f" in {_shown(folder, Path(root))}"
            return f"HEAD has moved{where}, from {head} to {now}."
    return None


def _moved_nested_head(steps: list[Step], root: str) -> str | None:
    """In a submodule or another repository that was there before the turn, and still is."""
    paths = {step.path for step in steps} - {step.path for step in without_repositories(steps)}
    folders = {found[1] for found in map(_HEAD.fullmatch, paths) if found} - {f"{root}/.git"}
    names = sorted(_shown(folder, Path(root)) for folder in folders if "/refs/" not in folder)
    return f"The turn moved HEAD in {', '.join(names)}." if names else None


def _report(outcomes: list[Outcome], root: Path) -> FilesReverted:
    """One entry for each path, and one for all that is in a folder of dependencies."""
    holders = {up for each in outcomes for up in upwards(os.path.dirname(each.path))}
    gone = {_shown(e.path, root) for e in outcomes if e.is_folder and e.action == "deleted"}
    files: dict[tuple[str, bool], FileOutcome] = {}
    for each in outcomes:
        if each.is_folder and each.path in holders:
            continue
        path, is_left = _shown(each.path, root), each.reason is not None
        source = each.source and _shown(each.source, root)
        entry = FileOutcome(
            each.action, path + "/" * each.is_folder, source, each.reason, each.kept
        )
        if not is_left and (whole := _REPORTED_WHOLE.match(path)) and whole[1] != path:
            earlier = files.get((f"{whole[1]}/", is_left))
            # A folder that only lost files, or that gave way to an earlier one, is restored.
            is_deleted = whole[1] in gone and each.action == "deleted"
            is_deleted &= not earlier or earlier.action == "deleted"
            count = earlier.count + 1 if earlier else 1
            entry = FileOutcome(
                "deleted" if is_deleted else "restored", f"{whole[1]}/", count=count
            )
        key = f"{entry.source}\0{entry.path}" if entry.source else entry.path, is_left
        # The first reason for leaving a path is the true one.
        files[key] = files.get(key, entry) if is_left else entry

    def paths(*actions: str) -> tuple[str, ...]:
        return tuple(sorted({each.path for each in files.values() if each.action in actions}))

    return FilesReverted(
        turn_ids=(),
        restored=paths("deleted", "restored", "moved"),
        conflicts=paths("conflict", "failed"),
        uncovered=paths("unsaved"),
        shared=paths("unknown"),
        files=tuple(sorted(files.values(), key=lambda each: (each.reason is not None, each.path))),
    )


def _shown(path: str, root: Path) -> str:
    return os.fsencode(path.removeprefix(f"{slashed(root)}/")).decode(errors="backslashreplace")
