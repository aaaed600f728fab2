"""Carries recorded changes into the workspace as it is now, keeping later edits."""

import os
from collections import defaultdict
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path

import trio

from triode.actors.patching.files import (
    MAX_FILE_BYTES,
    Entry,
    File,
    FileError,
    Link,
    Replacement,
    read_entry,
    remove_empty_folder,
    replace_all,
)
from triode.actors.system.git import Git, GitError, joined
from triode.actors.system.trees import scratch_folder
from triode.actors.undo.workspace import Workspace
from triode.pipeline.undo import LINK_MODE, PathChange, UndoError, Version

# Bounds the content that is in memory at once.
_FILES_AT_ONCE = 32


class _Conflict(Exception):
    pass


class Restore:
    """Applies changes file by file, with a three-way merge where a file has changed since.

    Once `run` has begun to write, it finishes even if it is cancelled.
    """

    def __init__(
        self, workspace: Workspace, git: Git, scratch: Path, cwd: Path, umask: int | None
    ) -> None:
        self.restored: list[bytes] = []
        self.conflicts: list[bytes] = []
        self.failures: list[str] = []
        self._workspace = workspace
        self._git = git
        self._scratch = scratch
        self._cwd = cwd
        self._umask = umask

    async def run(self, changes: list[PathChange]) -> None:
        await self._require_blobs(changes)
        by_path: defaultdict[bytes, list[PathChange]] = defaultdict(list)
        for change in changes:
            by_path[change.path].append(change)
        # Removals go first, since a file may have taken the place of a folder, or the reverse.
        histories = sorted(by_path.values(), key=lambda history: history[-1].new is not None)
        # Stopping half way would leave the workspace in a state that it never had.
        with trio.CancelScope(shield=True):
            for start in range(0, len(histories), _FILES_AT_ONCE):
                batch = histories[start : start + _FILES_AT_ONCE]
                blobs = await self._read_blobs(change for history in batch for change in history)
                for history in batch:
                    await self._restore(history, blobs)

    async def _require_blobs(self, changes: list[PathChange]) -> None:
        if b" missing\n" in await self._git("cat-file", "--batch-check", stdin=_names(changes)):
            raise UndoError(
                "Nothing was restored: the checkpoint needs content that git has since pruned "
                "from this repository."
            )

    async def _read_blobs(self, changes: Iterable[PathChange]) -> dict[bytes, bytes]:
        stream = BytesIO(await self._git("cat-file", "--batch", stdin=_names(changes)))
        blobs = {}
        for header in stream:
            name, _, size = header.split()
            blobs[name] = stream.read(int(size))
            stream.read(1)
        return blobs

    async def _restore(self, history: list[PathChange], blobs: dict[bytes, bytes]) -> None:
        name = history[0].path
        path = self._workspace.root / os.fsdecode(name)
        try:
            entry = current = self._read(path, history)
            for change in history:
                old, new = _entry(change.old, blobs), _entry(change.new, blobs)
                entry = await self._merge(old, entry, new)
        except (_Conflict, FileError):
            self.conflicts.append(name)
        else:
            if entry != current:
                await self._write(name, Replacement(path, current, entry))

    async def _write(self, name: bytes, replacement: Replacement) -> None:
        try:
            await trio.to_thread.run_sync(replace_all, [replacement], self._umask)
        except FileError as error:
            self.failures.append(str(error))
        else:
            self.restored.append(name)
            if replacement.after is None:
                self._remove_emptied(replacement.path.parent)

    def _read(self, path: Path, history: list[PathChange]) -> Entry:
        # A file to delete counts as deleted if a folder has its name, or its parent is now a file.
        if history[-1].new is None and not (os.path.isfile(path) or os.path.islink(path)):
            return None
        return read_entry(path, max(MAX_FILE_BYTES, self._workspace.limits.max_file_bytes))

    async def _merge(self, old: Entry, current: Entry, new: Entry) -> Entry:
        if current in (old, new):
            return new
        if not (isinstance(old, File) and isinstance(current, File) and isinstance(new, File)):
            raise _Conflict
        mode = new.mode if current.mode == old.mode else current.mode
        if new.data in (old.data, current.data):
            return File(current.data, mode)
        if current.data == old.data:
            return File(new.data, mode)
        return File(await self._merge_text(current=current, old=old, new=new), mode)

    async def _merge_text(self, **sides: File) -> bytes:
        with scratch_folder("merge", self._scratch) as folder:
            for name, side in sides.items():
                Path(folder, name).write_bytes(side.data)
            try:
                return await self._git("merge-file", "-p", *(Path(folder, name) for name in sides))
            except GitError:
                raise _Conflict from None

    def _remove_emptied(self, folder: Path) -> None:
        """The user's shell may be in the working folder, so that one stays."""
        while folder not in (self._workspace.root, self._cwd) and remove_empty_folder(folder):
            folder = folder.parent


def _names(changes: Iterable[PathChange]) -> bytes:
    versions = (version for change in changes for version in (change.old, change.new))
    return joined({version.blob for version in versions if version and version.blob}, b"\n")


def _entry(version: Version | None, blobs: dict[bytes, bytes]) -> Entry:
    if version is None:
        return None
    data = blobs[version.blob] if version.blob else b""
    return Link(os.fsdecode(data)) if version.mode == LINK_MODE else File(data, version.mode)
