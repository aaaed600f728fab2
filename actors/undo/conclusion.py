"""Completes a turn's journal at the turn's end, while the files are still as the turn left them."""

import os
import re
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.supervisor.journal import DEPENDENCIES, JournalWriter, fields_of
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system import fs
from triode.actors.system.files import MAX_PATH, resolved
from triode.actors.system.git import plain_git
from triode.actors.undo.checkpoints.comparison import Checkpoints
from triode.actors.undo.diff import ignored, store_diff
from triode.actors.undo.disk import look, names_in, place_of
from triode.actors.undo.restore import without_repositories
from triode.actors.undo.store import read_log
from triode.actors.undo.workspace import Workspace, coverage, other_heads
from triode.pipeline.config.settings import Settings
from triode.pipeline.diffs import changed_files
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.undo.diff import FileChange, net_changes, of_files, within_budget
from triode.pipeline.undo.log import Log
from triode.pipeline.undo.steps import (
    UNKNOWN,
    Edit,
    State,
    Step,
    is_file,
    is_folder,
    is_same_version,
)

_NEVER_SHOWN = re.compile(rf"/(\.git|{DEPENDENCIES})(/|\Z)")
_in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)


class Conclusion(Struct, frozen=True):
    """What there is to tell of a turn's changes."""

    steps: list[Step]
    uncovered: list[str]
    diff: str = ""
    # Without hunks, and including those that are too large for the diff. None if git failed.
    files: tuple[ChangedFile, ...] | None = None
    # The ignored files that it deleted, apart from dependencies and build output.
    deleted_ignored: tuple[str, ...] = ()

    def unsaved(self) -> list[str]:
        """The paths that undo cannot bring back. Ask after the store has made room."""
        is_there = cache(os.path.isdir)
        return self.uncovered + [
            step.path
            for step in self.steps
            if isinstance(step, Edit) and step.before and is_file(step.before)
            if not (step.keeps_content or is_same_version(step.before, step.after))
            if not (step.before.content and is_there(os.path.dirname(step.before.content)))
        ]


async def conclude(
    spec: JournalSpec, settings: Settings, checkpoints: Checkpoints | None = None
) -> Conclusion:
    """`checkpoints` are those of the running turn. If this is cut short, it can be run again."""
    folder, workspace = Path(os.fsdecode(spec.folder)), Workspace.of(settings)
    root = str(workspace.root)
    read = partial(read_log, folder, lambda _: root)
    log = await _in_thread(read)
    await _in_thread(_remove_staged, log)
    if log.checkpoint:
        with closing(JournalWriter(spec)) as journal, ExitStack() as own:
            checkpoints = checkpoints or own.enter_context(
                closing(Checkpoints(settings, log.checkpoint.folder))
            )
            await checkpoints.compare(log, journal)
        log = await _in_thread(read)
    steps = without_repositories(await _in_thread(log.steps, coverage(workspace.home, root)))
    with closing(JournalWriter(spec)) as journal:
        journal.append(*await _in_thread(other_heads, steps, root))
    changes = await _in_thread(_file_changes, steps, root)
    await _in_thread(_keep_results, changes, spec, workspace.limits.max_file_bytes)
    with suppress(TriodeError):  # Without git there is no diff, but undo works.
        shown, unshown = await _split_by_ignoring(changes, workspace, settings, folder)
        git = plain_git(settings, folder)
        diff, rest = await store_diff(shown, root, git, folder, workspace.limits.max_file_bytes)
        files = [replace(file, hunks="") for file in changed_files(diff)]
        files += (_named(change, root) for change in rest)
        is_generated = JournalWriter(spec).is_generated
        gone = (change.origin for change in unshown if not change.after)
        deleted = sorted(path for path in gone if not is_generated(os.fsencode(path)))
        return Conclusion(steps, log.uncovered, diff, tuple(files), tuple(deleted))
    return Conclusion(steps, log.uncovered)


async def changed_so_far(spec: JournalSpec, settings: Settings) -> list[str]:
    """The project's files that a running turn has changed, as far as its journal knows."""
    folder, workspace = Path(os.fsdecode(spec.folder)), Workspace.of(settings)
    root = str(workspace.root)
    log = await _in_thread(read_log, folder, lambda _: root)
    steps = without_repositories(await _in_thread(log.steps, coverage(workspace.home, root)))
    changes = await _in_thread(_file_changes, steps, root)
    shown, _ = await _split_by_ignoring(changes, workspace, settings, folder)
    return [_named(change, root).path for change in shown]


def _remove_staged(log: Log) -> None:
    for path in log.staged.values():
        with suppress(OSError), place_of(path) as place:
            fs.unlink(place.name, dir_fd=place.folder)


def _named(change: FileChange, root: str) -> ChangedFile:
    origin, path = (valid_unicode(each[len(root) + 1 :]) for each in (change.origin, change.path))
    if not change.after:
        return ChangedFile(origin, "delete")
    if not change.before:
        return ChangedFile(path, "add")
    return ChangedFile(path, old_path=origin if origin != path else None)


def _file_changes(steps: list[Step], root: str) -> list[FileChange]:
    """With each file in a folder that was moved, and without dependencies."""
    changes, moves = net_changes(steps)
    changes = of_files(map(_with_result, changes))
    edited = {change.path for change in changes if change.after}
    listed = edited | {path for _, path in moves}
    while moves:
        origin, path = moves.pop()
        with suppress(OSError):
            if is_folder(state := look(path)) and not _NEVER_SHOWN.search(path.removeprefix(root)):
                inside = (name for name in names_in(path) if f"{path}/{name}" not in listed)
                moves += ((f"{origin}/{name}", f"{path}/{name}") for name in inside)
            elif state and state.content and path not in edited:
                changes.append(FileChange(origin, path, state, state, keeps_content=True))
    return [change for change in changes if not _NEVER_SHOWN.search(change.path.removeprefix(root))]


def _with_result(change: FileChange) -> FileChange:
    """A file that is still open is taken as it is now."""
    if change.after is UNKNOWN:
        with suppress(OSError):
            return replace(change, after=look(change.path))
    return change


def _keep_results(changes: list[FileChange], spec: JournalSpec, max_file_bytes: int) -> None:
    """Saves files as the turn left them, so that the user's later edits can be told apart."""
    with closing(JournalWriter(spec)) as journal:
        wanted = (c for c in changes if c.after and is_file(c.after) and not c.after.content)
        own = [c for c in wanted if not c.keeps_content]
        for change in within_budget(own, max_file_bytes):
            if change.before or not journal.is_generated(os.fsencode(change.path)):
                with suppress(OSError), place_of(change.path) as place:
                    status = place.existing()
                    if is_same_version(State(*fields_of(place, status)), change.after):
                        saved = journal.save(journal.new_id(), place, status, by_link=False)
                        journal.defer(("kept", fields_of(place, status, saved)))
        journal.append()


async def _split_by_ignoring(
    changes: list[FileChange], workspace: Workspace, settings: Settings, scratch: Path
) -> tuple[list[FileChange], list[FileChange]]:
    """Of those in the workspace that commands may read: what git sees, and what it ignores."""
    start = f"{workspace.root}/"

    def is_inside(path: str) -> bool:
        return path.startswith(start) and not workspace.hiding(os.fsencode(path[len(start) :]))

    @cache
    def has_no_link(folder: str) -> bool:
        return str(resolved(folder)) == folder

    changes = [change for change in changes if is_inside(change.origin) and is_inside(change.path)]
    paths = {path for c in changes for path in (c.origin, c.path) if len(path) < MAX_PATH}
    # Git refuses to say anything if one path leads through a link.
    names = {path[len(start) :] for path in paths if has_no_link(os.path.dirname(path))}
    found = await ignored(names, workspace.root, settings, scratch) if names else set()
    left_out = {start + name for name in found}
    shown = [change for change in changes if left_out.isdisjoint((change.origin, change.path))]
    return shown, [change for change in changes if change.origin in left_out]
