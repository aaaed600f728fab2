"""Takes, compares and restores the checkpoints of one workspace.

A turn that writes has two checkpoints: one before its first write and one after its last. Undo
applies the difference between them backwards, and redo applies it forwards. It does not reset the
folder, so what the user has changed since then stays (`restore.py`).

A checkpoint is a git tree and a `Manifest` of what git does not record: exact file modes, and the
paths that are *uncovered* (ignored, hidden or too large). Undo never touches a path that either
checkpoint leaves uncovered. The manifest's hash is the checkpoint's name.

The trees are in private repositories under triode's home (`volumes.py`), whose index lets git read
only the files that changed (`capture.py`). The user's repository is never written. Its packs are
borrowed so that tracked files need no copy, and what an undo would read is copied out of them.

Two checkpoints also differ by what the user or another thread wrote in between. So each turn logs
when it was able to write (`TurnLog`), and at its end the ctime of each changed file is compared
with the logs. A file that somebody else may have written is *shared*: the diff shows it, but undo
leaves it alone.

Within a process, requests queue at the `UndoStore`. Between processes, a file lock orders them.
"""

import os
import re
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.system.files import resolved
from triode.actors.system.git import Git, plain_git
from triode.actors.undo.capture import capture
from triode.actors.undo.restore import Restore
from triode.actors.undo.scan import ctimes
from triode.actors.undo.volumes import ALL_BINARY, CheckpointDirectory
from triode.actors.undo.workspace import Workspace, personal_files
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.undo import (
    HEARTBEAT_TIMEOUT,
    Authorship,
    Checkpoint,
    Idle,
    Patched,
    PathChange,
    Reverted,
    UndoError,
    WriteEvent,
    changes_between,
    covering,
    readable_paths,
    work_event,
    working_spans,
)

_encode = msgspec.json.Encoder().encode_lines

CHECKPOINT_SECONDS = 60
# A checkpoint that fails slowly would hold up every turn, so the next try is delayed.
_SLOW_SECONDS = 2
_BACKOFF_SECONDS = 600

_FILE_DIFF = re.compile(rb"^(?=diff --git )", re.MULTILINE)


class TurnLog:
    """Records when a turn is able to write, in a file that other processes can read.

    If the log cannot be written, the turn goes on, and every change counts as its own.
    """

    def __init__(self, workspace: Workspace, path: Path, opening: list[WriteEvent]) -> None:
        self._working = False
        self._workspace = workspace
        self._path = path
        self._descriptor: int | None = None
        with suppress(OSError):
            path.parent.mkdir(0o700, exist_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._append(opening)

    def mark(self, working: bool) -> None:
        """Log that the turn is working, which also serves as a heartbeat, or that it stopped."""
        if working or self._working:
            self._append([work_event(working, time.time_ns())])
        self._working = working

    @contextmanager
    def patching(self, paths: Iterable[Path]) -> Iterator[None]:
        root = os.fsencode(self._workspace.root) + b"/"
        names = [path[len(root) :] for path in map(os.fsencode, paths) if path.startswith(root)]
        before = ctimes(self._workspace, names)
        yield
        now, after = time.time_ns(), ctimes(self._workspace, names)
        self._append([Patched(now, *each) for each in zip(names, before, after, strict=True)])

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def _append(self, events: list[WriteEvent]) -> None:
        if self._descriptor is not None:
            try:
                os.write(self._descriptor, _encode(events))
            except OSError:
                self.close()
                with suppress(OSError):
                    self._path.unlink()


class _Comparison(Struct, frozen=True):
    trees: tuple[str, str]
    changes: list[PathChange]
    # Files and folders that differ, but that one side does not cover.
    left_out: set[bytes]
    shared: set[bytes]


class UndoStore:
    """One workspace's checkpoints. Sessions share it through `UndoStores`.

    Cancelling a checkpoint leaves the store usable, and the next one takes up the work.
    """

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self._workspace = workspace
        self._settings = settings
        self._directory = CheckpointDirectory.of(workspace)
        self._git: Git | None = None
        self._attributes = Path(os.devnull)
        self._queue = trio.StrictFIFOLock()
        self._begun = 0
        self._latest = (0, Checkpoint(""))
        self._failure = (-float("inf"), "")
        self._last_compared: tuple[tuple[str, ...], bytes] = ((), b"")

    async def checkpoint(self) -> Checkpoint:
        """A checkpoint that began after this call. Callers that wait together share one."""
        asked = self._begun
        async with self._queue:
            if self._latest[0] <= asked:
                self._begun += 1
                with self._backoff_after_slow_failure():
                    self._latest = (self._begun, await self._capture())
            return self._latest[1]

    def start_log(self, turn_id: str, began: int, so_far: Sequence[WriteEvent] = ()) -> TurnLog:
        """`began` is a time just before the turn's first checkpoint."""
        return TurnLog(self._workspace, self._directory.new_log(turn_id), [Idle(began), *so_far])

    async def with_authorship(
        self, before: str, after: str, turn_id: str, last_seen: int | None = None
    ) -> Checkpoint:
        """A turn's last checkpoint, marked with what undoing the turn must leave alone.

        `last_seen` is the time of the last record of a turn that was killed. What was written
        after it died is not covered. The result names those files, and any that the turn patched
        though they were not covered.
        """
        own = [event for log in self._directory.logs(turn_id) for event in _read_log(log)]
        patched = {event.path for event in own if isinstance(event, Patched)}
        if before == after and not patched:
            return Checkpoint(after)
        paths = await self.changed(before, after)
        shared, later = await trio.to_thread.run_sync(
            self._written_by_others, paths, turn_id, own, last_seen
        )
        manifest = self._directory.manifest(after)
        uncovered = {*manifest.uncovered, *later}
        if shared or later:
            manifest = replace(manifest, uncovered=tuple(sorted(uncovered)), shared=tuple(shared))
            async with self._locked():
                after, _ = self._directory.volumes()[-1].add_manifest(manifest)
        unsaved = {path for path in patched if covering(path, uncovered)}
        return Checkpoint(after, readable_paths(sorted({*later, *unsaved})))

    async def changed(self, before: str, after: str) -> list[bytes]:
        return [change.path for change in (await self._compare(before, after)).changes]

    async def diff(self, before: str, after: str) -> str:
        """In the form that `git apply` takes, with paths relative to the workspace."""
        comparison = await self._compare(before, after)
        if not comparison.changes:
            return ""
        excluded = [b":(exclude,literal)" + path.rstrip(b"/") for path in comparison.left_out]
        arguments: list[str | bytes] = ["diff-tree", "-r", "--binary", *comparison.trees, "--"]
        arguments += excluded
        git = self._directory.reader(await self._find_git())
        diff = await git.configured("core.quotePath=false")(*arguments)
        if (text := _as_text(diff)) is not None:
            return text
        # Text that is not UTF-8 survives in a `str` only as a binary patch.
        binary = await git.configured(f"core.attributesFile={ALL_BINARY}")(*arguments)
        pairs = zip(_FILE_DIFF.split(diff), _FILE_DIFF.split(binary), strict=True)
        return "".join(_as_text(plain) or coded.decode(errors="replace") for plain, coded in pairs)

    async def revert(self, steps: Sequence[tuple[str, str]], umask: int | None = None) -> Reverted:
        """Apply each step's changes, from its first checkpoint to its second.

        A file with a conflict in any step is left alone. Once the writing has begun,
        cancellation waits for its end. Files get their recorded modes, and folders follow `umask`.
        """
        async with self._queue, self._locked() as git:
            comparisons = [await self._compare(*step) for step in steps]
            uncovered = readable_paths(
                sorted({path for each in comparisons for path in each.left_out})
            )
            shared = readable_paths(sorted({path for each in comparisons for path in each.shared}))
            changes = [c for each in comparisons for c in each.changes if c.path not in each.shared]
            if not changes:
                return Reverted(uncovered=uncovered, shared=shared)
            reader, cwd = self._directory.reader(git), resolved(self._settings.caller.cwd)
            restore = Restore(self._workspace, reader, self._directory.path, cwd, umask)
            await restore.run(changes)
        restored, conflicts = (
            readable_paths(sorted(restore.restored)),
            readable_paths(sorted(restore.conflicts)),
        )
        return Reverted(restored, conflicts, uncovered, shared, tuple(restore.failures))

    def _written_by_others(
        self, paths: list[bytes], turn_id: str, own: list[WriteEvent], last_seen: int | None
    ) -> tuple[list[bytes], list[bytes]]:
        """The paths that others may have written during the turn, and those written after it."""
        written = dict(zip(paths, ctimes(self._workspace, paths), strict=True))
        ended, later = time.time_ns(), []
        if last_seen is not None:
            ended = max([last_seen, *(end for _, end in working_spans(own))])
            later = [path for path in paths if written[path] > ended]
        if not own:
            return [], later
        others = [
            _read_log(log, own[0].at) for log in self._directory.logs() if log.name != turn_id
        ]
        authorship = Authorship(own, others, ended)
        return [path for path in paths if authorship.is_shared(path, written[path])], later

    async def _capture(self) -> Checkpoint:
        with trio.move_on_after(CHECKPOINT_SECONDS):
            if self._begun == 1:
                await trio.to_thread.run_sync(
                    self._directory.remove_expired, abandon_on_cancel=True
                )
            async with self._locked() as git:
                return await capture(self._workspace, self._directory, git, self._attributes)
        raise UndoError(
            f"A checkpoint of {self._workspace.root} took over {CHECKPOINT_SECONDS} seconds. "
            "Add bulky folders to .gitignore."
        )

    async def _compare(self, before: str, after: str) -> _Comparison:
        old, new = self._directory.manifest(before), self._directory.manifest(after)
        raw_diff = await self._raw_diff(old.tree, new.tree) if old.tree != new.tree else b""
        uncovered = {*old.uncovered, *new.uncovered}
        comparison = _Comparison((old.tree, new.tree), [], set(), {*old.shared, *new.shared})
        for change in changes_between(old, new, raw_diff):
            if entry := self._workspace.hiding(change.path) or covering(change.path, uncovered):
                comparison.left_out.add(entry)
            else:
                comparison.changes.append(change)
        return comparison

    async def _raw_diff(self, *trees: str) -> bytes:
        """The last result is cached, since a turn's end needs it for authorship and the diff."""
        if self._last_compared[0] != trees:
            git = self._directory.reader(await self._find_git())
            self._last_compared = (trees, await git("diff-tree", "-r", "-z", *trees))
        return self._last_compared[1]

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[Git]:
        git = await self._find_git()
        try:
            async with self._directory.locked() as lock:
                yield replace(git, locks=(lock,))
        except OSError as error:
            raise UndoError(f"Cannot use {self._directory.path}: {error.strerror}.") from error

    async def _find_git(self) -> Git:
        if self._git is None:
            self._workspace.check()
            git = plain_git(self._settings, self._workspace.root)
            personal = await personal_files(self._settings, self._workspace)
            self._attributes = personal.attributes
            self._git = git.configured(f"core.excludesFile={personal.excludes}")
        return self._git

    @contextmanager
    def _backoff_after_slow_failure(self) -> Iterator[None]:
        began = trio.current_time()
        if began < self._failure[0] + _BACKOFF_SECONDS:
            raise UndoError(self._failure[1])
        try:
            yield
        except TriodeError as error:
            if trio.current_time() - began > _SLOW_SECONDS:
                self._failure = (trio.current_time(), str(error))
            raise


def _read_log(path: Path, since: int = 0) -> list[WriteEvent]:
    """Empty if it is gone or damaged, or if its turn was over by `since`."""
    with suppress(OSError, msgspec.DecodeError):
        if path.stat().st_mtime_ns + HEARTBEAT_TIMEOUT >= since:
            whole_lines = path.read_bytes().rpartition(b"\n")[0]
            return msgspec.json.Decoder(WriteEvent).decode_lines(whole_lines)
    return []


def _as_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
