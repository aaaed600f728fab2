"""Takes a turn's two checkpoints, and logs their difference in its journal."""

import os
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from io import BytesIO
from itertools import chain, count
from pathlib import Path

import trio
from msgspec.structs import astuple, replace

from triode.actors.supervisor.journal import Fields, JournalWriter
from triode.actors.supervisor.linux import birth_time
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system import change_marks
from triode.actors.system.files import resolved
from triode.actors.system.git import Git, joined, plain_git
from triode.actors.system.trees import walk
from triode.actors.undo.checkpoints.capture import capture
from triode.actors.undo.checkpoints.scan import status_of
from triode.actors.undo.checkpoints.volumes import CheckpointDirectory
from triode.actors.undo.diff import store_diff
from triode.actors.undo.disk import look, same_bytes
from triode.actors.undo.store import UndoStore, read_log, remove_journal
from triode.actors.undo.workspace import Workspace, personal_files
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import slashed
from triode.pipeline.undo.checkpoints import (
    FOLDER_MODE,
    LINK_MODE,
    PathChange,
    Version,
    changes_between,
    covering,
)
from triode.pipeline.undo.diff import net_changes, of_files
from triode.pipeline.undo.log import Log
from triode.pipeline.undo.stack import TurnChanges
from triode.pipeline.undo.steps import Edit, State, UndoError, is_file, paths_of, upwards

CHECKPOINT_SECONDS = 60
# A checkpoint that fails slowly would hold up every turn, so the next try is delayed.
_SLOW_SECONDS = 2
_ROUNDING_SECONDS = 0.001  # A time in a float has lost its last digits.
_BACKOFF_SECONDS = 600
_BATCH_BYTES = 16 * 2**20

# By a blob and whether it stands for a link: its size, and its saved name or the link's target.
_Blobs = dict[tuple[bytes, bool], tuple[int, str]]

_slow_failures: dict[Workspace, tuple[float, str]] = {}


class Checkpoints:
    """One turn's use of a checkpoint directory, which no other turn uses until `close`."""

    def __init__(self, settings: Settings, preferred: str | None = None) -> None:
        self._settings = settings
        self._workspace = workspace = Workspace.of(settings)
        _require_coverable(workspace)
        self._git = plain_git(settings, workspace.root)
        for number in count(-1 if preferred else 0):
            self._directory = CheckpointDirectory.at(workspace.home, workspace.root, number)
            if number < 0 and preferred:
                self._directory = CheckpointDirectory(self._directory.path.with_name(preferred))
            if lock := self._directory.try_lock():
                self._lock = lock
                break

    def close(self) -> None:
        self._lock.close()

    async def take_first(self, journal: JournalWriter) -> None:
        keep_days = self._workspace.limits.keep_days
        await trio.to_thread.run_sync(self._directory.remove_expired, keep_days)
        name = await self._take()
        uncovered = self._uncovered(name, journal)
        journal.append(("checkpoint", self._directory.path.name, name, uncovered))

    async def compare(self, log: Log, journal: JournalWriter) -> None:
        """Takes the second checkpoint. If this is cut short, it can be run again."""
        assert log.checkpoint
        root, first = self._workspace.root, log.checkpoint
        taken_in = CheckpointDirectory(self._directory.path.with_name(first.folder))
        last = await self._take()
        pair = _Pair((taken_in, self._directory), first.name, last, self._git)
        changes = await pair.changes()
        blobs = await pair.export((change.old for change in changes), journal)
        new = self._uncovered(last, journal)
        old = new if first.uncovered is None else first.uncovered
        known = log.since_checkpoint()
        first_seen = {e.path: e.before for e in reversed(known) if isinstance(e, Edit)}
        explained = {up for step in known for path in paths_of(step) for up in upwards(path)}
        uncovered = {name for name in {*old, *new} if old.get(name) != new.get(name)}
        left_out = set(map(_name, pair.left_out))
        uncovered |= left_out
        appeared = {name for name in new.keys() - left_out if old.keys().isdisjoint(upwards(name))}
        # An uncovered file that was only renamed may be the only copy, and so is not seen as new.
        vanished = {inode: ctime for name, (ctime, inode, *_) in old.items() if name not in new}
        renamed = set[str]()

        def log_differences() -> None:
            for number, change in enumerate(changes):
                path = f"{slashed(root)}/{os.fsdecode(change.path)}"
                now = look(path) if change.new else None
                ctime = vanished.get(now.inode) if now and not change.old else None
                # A file made after the other's last change has only reused its inode.
                if ctime is not None and _birth(path) <= ctime / 10**9 + _ROUNDING_SECONDS:
                    renamed.add(path)
                    uncovered.add(_name(change.path))
                if renamed.isdisjoint(upwards(path)):
                    before = self._state_before(
                        change.old, blobs, now, first_seen.get(path), journal
                    )
                    journal.defer(("found", f"found-{number}", path, before, _unsaved(now)))
            began = _birth(os.fsdecode(journal.spec.folder))
            for name in sorted(uncovered):
                if (top := f"{slashed(root)}/{name}") in explained:
                    continue
                # What is wholly new has no earlier state to miss, so undo can delete it.
                if name in appeared and began and (made := _made_since(began, top)):
                    for path in made:
                        journal.defer(("found", f"new-{path}", path, None, _unsaved(look(path))))
                else:
                    journal.defer(("uncovered", top))

        await trio.to_thread.run_sync(log_differences)
        journal.append(("compared",))

    def _state_before(
        self,
        version: Version | None,
        blobs: _Blobs,
        now: State | None,
        seen: State | None,
        journal: JournalWriter,
    ) -> Fields | None:
        """With the time that the journal first `seen` it with, if it had not changed by then."""
        if version is None:
            return None
        state = _state_of(version, blobs, self._settings.caller.umask)
        if version.blob is None and now:
            state = replace(now, mode=state.mode, content=None)
        elif seen and version.mode == FOLDER_MODE and stat.S_ISDIR(seen.mode):
            state = seen
        elif seen and is_file(seen) and is_file(state) and seen.content and state.content:
            with suppress(OSError):
                if same_bytes(seen.content, f"{os.fsdecode(journal.spec.folder)}/{state.content}"):
                    state = replace(state, mtime=seen.mtime)
        return astuple(state)

    def _uncovered(self, checkpoint: str, journal: JournalWriter) -> dict[str, list[int]]:
        root = os.fsencode(self._workspace.root) + b"/"
        return {
            _name(path): change_marks(status)
            for path in self._directory.manifest(checkpoint).uncovered
            if not (journal.is_generated(root + path) or self._workspace.hiding(path))
            and (status := status_of(root + path))
        }

    async def _take(self) -> str:
        workspace = self._workspace
        with _backoff_after_slow_failure(workspace):
            with trio.move_on_after(CHECKPOINT_SECONDS):
                personal = await personal_files(self._settings, workspace)
                git = replace(self._git, locks=(self._lock.fileno(),))
                git = git.configured(f"core.excludesFile={personal.excludes}")
                return await capture(workspace, self._directory, git, personal.attributes)
            raise UndoError(
                f"A checkpoint of {workspace.root} took over {CHECKPOINT_SECONDS} seconds. "
                "Add bulky folders to .gitignore."
            )


async def migrate(turn: TurnChanges, store: UndoStore, git: Git, keep_days: int) -> None:
    """Makes a journal of a turn from the first release, if its checkpoints are still kept.

    That release took every change for the turn's own, except those that it marked as shared.
    """
    old, name = turn.checkpointed, turn.first_journal
    assert old
    ends = (old.before, old.after) if name == turn.turn_id else (old.after, old.before)
    cwd = resolved(turn.workspace)
    for root in (cwd, *cwd.parents):
        directory = CheckpointDirectory.at(store.home, root)
        with suppress(UndoError):
            pair = _Pair((directory, directory), *ends, git)
            break
    else:
        return
    changes, folder = await pair.changes(), store.new_journal(root, name, keep_days)
    remove_journal(draft := folder.with_name(f"{folder.name}.draft"))
    with closing(
        JournalWriter(JournalSpec(bytes(draft), bytes(root), None, sys.maxsize))
    ) as journal:
        blobs = await pair.export((side for c in changes for side in (c.old, c.new)), journal)
        for change in changes:
            key, path = journal.new_id(), f"{slashed(root)}/{os.fsdecode(change.path)}"
            before, after = (v and astuple(_state_of(v, blobs)) for v in (change.old, change.new))
            if change.path in pair.shared:
                journal.defer(("found", key, path, before, after))
            else:
                is_mode = change.old and change.old.blob is None
                journal.defer(
                    ("mode" if is_mode else "write" if after else "remove", key, path, before)
                )
                journal.defer(("settled", key, after))
        for uncovered in sorted(
            {*map(_name, pair.left_out), *map(_name, map(os.fsencode, old.uncovered))}
        ):
            journal.defer(("uncovered", f"{slashed(root)}/{uncovered}"))
        journal.open()
        journal.append()
    shown = [c for c in of_files(net_changes(read_log(draft).steps())[0]) if not c.keeps_content]
    await store_diff(shown, slashed(root), git, draft, sys.maxsize)
    draft.rename(folder)


class _Pair:
    """Two checkpoints, each in its directory."""

    def __init__(
        self, directories: tuple[CheckpointDirectory, ...], before: str, after: str, git: Git
    ) -> None:
        self._old, self._new = directories[0].manifest(before), directories[1].manifest(after)
        self._git = directories[1].reader(git, also=directories[0])
        self.shared = {*self._old.shared, *self._new.shared}
        # Files and folders that differ, but that one side does not cover.
        self.left_out: set[bytes] = set()

    async def changes(self) -> list[PathChange]:
        trees = self._old.tree, self._new.tree
        raw = await self._git("diff-tree", "-r", "-t", "-z", *trees) if len({*trees}) > 1 else b""
        uncovered, changes = {*self._old.uncovered, *self._new.uncovered}, []
        for change in changes_between(self._old, self._new, raw):
            if entry := covering(change.path, uncovered):
                self.left_out.add(entry)
            else:
                changes.append(change)
        return changes

    async def export(self, versions: Iterable[Version | None], journal: JournalWriter) -> _Blobs:
        """Saves content while there is room."""
        wanted = {
            (v.blob, v.mode == LINK_MODE)
            for v in versions
            if v and v.blob and v.mode != FOLDER_MODE
        }
        if not (ids := {blob for blob, _ in wanted}):
            return {}
        listing = await self._git("cat-file", "--batch-check", stdin=joined(ids, b"\n"))
        present = (line.split() for line in listing.splitlines() if not line.endswith(b"missing"))
        batches, total = dict[int, list[bytes]](), 0
        for size, blob in sorted((int(size), blob) for blob, _, size in present):
            if (total := total + size) <= journal.spec.room:
                batches.setdefault(total // _BATCH_BYTES, []).append(blob)
        blobs = {}
        for batch in batches.values():
            stream = BytesIO(await self._git("cat-file", "--batch", stdin=joined(batch, b"\n")))
            for header in stream:
                blob, _, length = header.split()
                data = stream.read(int(length) + 1)[:-1]
                if (blob, True) in wanted:
                    blobs[blob, True] = len(data), os.fsdecode(data)
                if (blob, False) in wanted:
                    blobs[blob, False] = len(data), journal.save_bytes(journal.new_id(), data)
        return blobs


def _state_of(version: Version, blobs: _Blobs, umask: int | None = None) -> State:
    if version.mode == FOLDER_MODE:
        return State(stat.S_IFDIR | 0o777 & ~(0o022 if umask is None else umask))
    size, content = blobs.get((version.blob or b"", version.mode == LINK_MODE), (0, None))
    mode = LINK_MODE | 0o777 if version.mode == LINK_MODE else stat.S_IFREG | version.mode
    return State(mode, size, content=content)


def _unsaved(state: State | None) -> Fields | None:
    return astuple(replace(state, content=None) if is_file(state) else state) if state else None


def _birth(path: str) -> float:
    """When it was made, or 0 if the file system does not record that."""
    if sys.platform == "linux":
        seconds, nanoseconds = struct.unpack("qI", birth_time(os.fsencode(path)) or bytes(12))
        return float(seconds + nanoseconds / 10**9)
    return getattr(status_of(os.fsencode(path)), "st_birthtime", 0)


def _made_since(began: float, top: str) -> list[str]:
    """The path and all below it, from the outside in. Empty if any was only moved there."""
    levels = () if os.path.islink(top) else walk(top)
    below = (f"{up}/{name}" for up, folders, files in levels for name in (*folders, *files))
    made = []
    for path in chain([top], below):
        if _birth(path) < began:
            return []
        made.append(path)
    return made


def _name(path: bytes) -> str:
    return os.fsdecode(path).rstrip("/")


def _require_coverable(workspace: Workspace) -> None:
    root = workspace.root
    if workspace.user_home.is_relative_to(root):
        raise UndoError(f"Checkpoints do not cover all of {root}. Start in a project's folder.")
    if b"./" in workspace.hidden:
        raise UndoError(f"Checkpoints do not cover {root}, which commands may not read.")
    if Path(root, ".gitignore").is_fifo():
        raise UndoError(f"Git would wait for ever to read {root}/.gitignore, which is a FIFO.")


@contextmanager
def _backoff_after_slow_failure(workspace: Workspace) -> Iterator[None]:
    began = trio.current_time()
    if (failure := _slow_failures.get(workspace)) and began < failure[0] + _BACKOFF_SECONDS:
        raise UndoError(failure[1])
    try:
        yield
    except TriodeError as error:
        if trio.current_time() - began > _SLOW_SECONDS:
            _slow_failures[workspace] = trio.current_time(), str(error)
        raise
