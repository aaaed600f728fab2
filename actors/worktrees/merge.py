"""Brings a worktree's changes into the files that it was copied from, as those are now.

Each file is merged from three versions: the worktree's first, its present one, and the user's. It
is written as undo writes, so what it replaces is in a journal first, and a file that the user saves
just then is left alone.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import trio
from msgspec.structs import replace

from triode.actors.system.git import Git, GitError, joined
from triode.actors.undo.disk import Disk, Preview, look, opened, same_bytes
from triode.actors.worktrees.worktree import Worktree
from triode.pipeline.undo.steps import State, is_file, is_folder

_MARKED = re.compile(rb"^<{7} yours\r?\n.*?^>{7} worktree\r?\n", re.MULTILINE | re.DOTALL)
_LABELS = ("-L", "yours", "-L", "start", "-L", "worktree")
_MAX_MERGED_BYTES = 32 * 2**20
_EXECUTABLE = 0o111


class _Change(NamedTuple):
    """One file's entries in the two trees, each as a mode and an id."""

    path: str
    old: bytes
    new: bytes


class _Write(NamedTuple):
    path: str
    current: State | None
    new: State | None
    moved_to: str | None = None  # Where the user's edits to this deleted file are written first.


class _Conflict(Exception):
    """The user's file stays as it is, for this reason."""


class Merge:
    """`plan` changes nothing. `apply` then writes what it has worked out, from `scratch`."""

    def __init__(self, worktree: Worktree, base: str, scratch: Path) -> None:
        self.marked: dict[str, str] = {}  # By path, the lines that conflict.
        self.left: dict[str, str] = {}  # By path, why it cannot be merged.
        self._snapshots = worktree.snapshots
        self._source, self._root = Path(worktree.origin.source), worktree.root
        self._base = base
        self._scratch = scratch
        self._changes: list[_Change] = []
        self._moves: dict[str, str] = {}  # The new path of each file that the worktree has moved.
        self._writes: list[_Write] = []

    @property
    def paths(self) -> list[str]:
        """The files that it changes."""
        return sorted(write.path for write in self._writes if write.path not in self.left)

    async def plan(self) -> None:
        self.left = dict.fromkeys((await self._snapshots.stage()).left_out, "it cannot be read")
        fields = (await self._snapshots.diff(self._base, "--raw", "-z")).split(b"\0")
        for header, path in zip(fields[::2], fields[1::2], strict=False):
            old_mode, new_mode, old_id, new_id, _ = header[1:].split()
            entries = old_mode + b" " + old_id, new_mode + b" " + new_id
            self._changes.append(_Change(os.fsdecode(path), *entries))
        if self._changes:
            options = ("--find-renames", "--diff-filter=R", "--name-status", "-z")
            names = os.fsdecode(await self._snapshots.diff(self._base, *options)).split("\0")
            self._moves = dict(zip(names[1::3], names[2::3], strict=True))
            await self._check_out_versions()
            await trio.to_thread.run_sync(self._plan_writes)

    def apply(self, disk: Disk) -> None:
        """Deletions go first, since a file may take the place of a folder, or a folder its.

        A moved file that the user has edited goes last, so that the edits are always on disk.
        """
        for write in sorted(self._writes, key=lambda w: (bool(w.moved_to), w.new is not None)):
            if write.moved_to in self.left:
                self.left[write.path] = f"it could not be moved to {write.moved_to}"
            if write.path not in self.left:
                try:
                    self._write(write, disk)
                except OSError as error:
                    self.left[write.path] = error.strerror or str(error)
                    self.marked.pop(write.path, None)

    async def diff(self) -> str:
        if not (self._writes or self.left):
            return ""
        git = self._snapshots.git.configured("core.bigFileThreshold=2m")
        diff = await git("diff-index", "--cached", "--patch", "--find-renames", self._base)
        return diff.decode(errors="replace")

    async def next_base(self) -> str:
        """The tree with all that was taken, from which a later merge starts."""
        git = self._with_index("next")
        await git("read-tree", self._base)
        taken = (change for change in self._changes if change.path not in self.left)
        await _enter(git, ((change.new, change.path) for change in taken))
        return await git.write_tree()

    async def _check_out_versions(self) -> None:
        git, numbered = self._with_index("versions"), list(enumerate(self._changes))
        await _enter(git, ((change.old, f"old/{number}") for number, change in numbered))
        await _enter(git, ((change.new, f"new/{number}") for number, change in numbered))
        await git("checkout-index", "--all")

    def _with_index(self, name: str) -> Git:
        git = replace(self._snapshots.git, folder=self._scratch)
        return git.with_env(GIT_INDEX_FILE=self._scratch / name, GIT_WORK_TREE=self._scratch)

    def _plan_writes(self) -> None:
        numbers = {change.path: number for number, change in enumerate(self._changes)}

        def version(side: str, path: str) -> State | None:
            trio.from_thread.check_cancelled()
            return look(f"{self._scratch}/{side}/{numbers[path]}")

        for origin, path in self._moves.items():
            with suppress(_Conflict, OSError):  # It is then taken as a deletion and a new file.
                self._plan_move(origin, path, version("old", origin), version("new", path))
                del numbers[origin], numbers[path]
        for path in numbers:
            old, new = version("old", path), version("new", path)
            try:
                found = look(f"{self._source}/{path}")
                current = None if is_folder(found) else found
                wanted = self._outcome(path, current, old, new)
                if not _is_same(current, wanted) or _is_executable(current) != _is_executable(
                    wanted
                ):
                    self._writes.append(_Write(path, current, wanted))
            except _Conflict as conflict:
                self.left[path] = str(conflict)
            except OSError as error:
                self.left[path] = error.strerror or str(error)
        self.apply(Preview())

    def _plan_move(self, origin: str, path: str, old: State | None, new: State | None) -> None:
        """Takes the user's edits along to the new name. Raises unless there are some to take."""
        current, there = (look(f"{self._source}/{each}") for each in (origin, path))
        if not is_file(current) or _is_same(current, old):
            raise _Conflict
        wanted = self._outcome(path, current, old, new)
        if there is None:
            self._writes.append(_Write(path, None, wanted))
        elif not _is_same(there, wanted):  # It is the same after a merge that was killed.
            self.marked.pop(path, None)
            raise _Conflict
        self._writes.append(_Write(origin, current, None, moved_to=path))

    def _outcome(
        self, path: str, current: State | None, old: State | None, new: State | None
    ) -> State | None:
        if current is None:
            if old and new:
                raise _Conflict("you have deleted or moved it, and the worktree has changed it")
            return new and self._as_private(path, new)
        if new is None:
            if not _is_same(current, old):
                raise _Conflict("you have changed it, and the worktree has deleted it")
            return None
        if _is_same(current, old) or _is_same(current, new):
            content = new
        else:
            content = current if _is_same(old, new) else self._merged(path, current, old, new)
        if not (is_file(current) and is_file(content)):
            return content
        # The user's permissions stay, except where the worktree has changed who may run it.
        mode = current.mode
        if _is_executable(old) != _is_executable(new):
            mode = mode & ~_EXECUTABLE | (mode >> 2 & _EXECUTABLE) * _is_executable(new)
        return replace(content, mode=mode)

    def _as_private(self, path: str, new: State) -> State:
        """Git stores no permissions, so a private key would otherwise become readable by all."""
        there = look(f"{self._root}/{path}")
        if there and is_file(there) and is_file(new):
            return replace(new, mode=new.mode & (there.mode | stat.S_IRWXU))
        return new

    def _merged(self, path: str, current: State, old: State | None, new: State) -> State:
        sides = [side for side in (current, old, new) if side]
        if not all(is_file(side) and side.size <= _MAX_MERGED_BYTES for side in sides):
            raise _Conflict("both have changed it, and it is a link or too large to merge")
        result = Path(f"{new.content}.merged")
        with opened(current.content or "") as file:
            result.write_bytes(file.read())
        start = old.content if old else None
        arguments = (*_LABELS, result, start or os.devnull, new.content or "")
        try:
            trio.from_thread.run(self._snapshots.git, "merge-file", *arguments)
        except GitError:
            if not (lines := b"".join(_MARKED.findall(result.read_bytes()))):
                raise _Conflict("both have changed it, and it is not text") from None
            self.marked[path] = lines.decode(errors="replace")
        return State(current.mode, result.stat().st_size, content=str(result))

    def _write(self, write: _Write, disk: Disk) -> None:
        path, above = f"{self._source}/{write.path}", Path(write.path).parents[:-1]
        if write.new is None:
            disk.put(path, write.current, None, in_place=False)
            # The folders that the worktree has removed go too, once they are empty.
            for folder in takewhile(lambda each: not (self._root / each).is_dir(), above):
                with suppress(OSError):
                    if disk.is_empty(there := str(self._source / folder)):
                        disk.put(there, disk.look(there), None, in_place=False)
            return
        for folder in reversed(above):
            if not (found := disk.look(there := str(self._source / folder))):
                mode = stat.S_IMODE((self._root / folder).lstat().st_mode) | stat.S_IRWXU
                disk.put(there, None, State(stat.S_IFDIR | mode), in_place=False)
            elif not is_folder(found):
                raise OSError(errno.ENOTDIR, f"your {folder} is not a folder")
        if is_folder(disk.look(path)):
            raise OSError(errno.EISDIR, "you have a folder of that name")
        if write.current and write.new.content == path:
            disk.set_attributes(path, write.current, write.new)
        else:
            disk.put(path, write.current, replace(write.new, mtime=0), in_place=False)


async def _enter(git: Git, entries: Iterable[tuple[bytes, str]]) -> None:
    """An entry whose mode is zero removes its path from the index."""
    lines = sorted(b"%s\t%s" % (entry, os.fsencode(path)) for entry, path in entries)
    await git("update-index", "-z", "--index-info", stdin=joined(lines))


def _is_same(one: State | None, other: State | None) -> bool:
    if not (one and other):
        return one is other
    if is_file(one) and is_file(other):
        return one.size == other.size and same_bytes(one.content or "", other.content or "")
    return stat.S_IFMT(one.mode) == stat.S_IFMT(other.mode) and one.content == other.content


def _is_executable(state: State | None) -> bool:
    return bool(state and is_file(state) and state.mode & stat.S_IXUSR)
