"""Takes steps through the files as they are now, and keeps what others have done to them."""

import os
import re
import stat
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from triode.actors.supervisor.journal import DEPENDENCIES
from triode.actors.undo.disk import Disk, Preview, look, same_bytes, saved_by_link
from triode.pipeline.undo.diff import net_changes
from triode.pipeline.undo.steps import (
    UNKNOWN,
    Edit,
    Move,
    State,
    Step,
    is_file,
    is_folder,
    paths_of,
    upwards,
    writes_through,
)

Cause = Literal["conflict", "unknown", "unsaved", "failed"]
# It gets the current, the expected and the wanted content, and gives the merged, if there is one.
Merge = Callable[[str, str, str], str | None]

_DEPENDENCY = re.compile(rf"/({DEPENDENCIES})/")
_UNJOURNALLED = "the sandbox did not log this change, so it may be yours"
_STILL_OPEN = "a command had it open when it was saved, or when the turn ended"
_NOT_SAVED = "its earlier content was not saved, or is no longer kept"


class Outcome(Struct, frozen=True):
    """What became of one path."""

    action: Literal["deleted", "restored", "moved"] | Cause
    path: str
    source: str | None = None
    reason: str | None = None
    kept: str | None = None  # For a conflict, the file with the content that was to come back.
    is_folder: bool = False


class _Left(Exception):
    def __init__(self, cause: Cause, reason: str) -> None:
        self.cause, self.reason = cause, reason


class Restore:
    """Each step's `before` is what it expects to find, and its `after` what it wants to leave.

    Once a step is left, so is every later one that concerns its paths. The whole rest can
    therefore be tried again.
    """

    def __init__(self, merge: Merge, takes_unknown: bool) -> None:
        self._taken: list[Step] = []
        self._reasons: list[Outcome] = []
        self._merge = merge
        self._takes_unknown = takes_unknown
        self._own_folders: set[int] = set()  # The inodes of those that the steps are about.
        self._left: dict[str, Cause] = {}
        self._above_left: dict[str, Cause] = {}
        # What each file with several names should hold again, while it does not, by inode.
        self._unrestored: dict[int, State] = {}

    @property
    def outcomes(self) -> list[Outcome]:
        """The net effect, without the names that were used only on the way, and what was left."""
        changes, moves = net_changes(self._taken)
        restored = {change.path: change.after for change in changes if change.after}
        deleted = {c.origin: c.before for c in changes if c.before and not c.after}
        # What was made or deleted on the way has not moved, but another file may take its name.
        one_ended = {(c.origin, c.path) for c in changes if not (c.before and c.after)}
        moves = [move for move in moves if move not in one_ended]
        return [
            *(
                Outcome("deleted", path, is_folder=is_folder(state))
                for path, state in deleted.items()
                if path not in restored
            ),
            *(Outcome("moved", path, source) for source, path in moves),
            *(Outcome("restored", path, is_folder=is_folder(s)) for path, s in restored.items()),
            *(
                replace(each, reason=f"in part, because {each.reason}")
                if each.path in restored
                else each
                for each in self._reasons
            ),
        ]

    def run(self, steps: list[Step], disk: Disk) -> bool:
        """Whether all were taken."""
        # Half of a repository is worth less than all or none, so each is tried out first.
        if any(repository_of(step.path) for step in steps):
            (trial := Restore(self._merge, self._takes_unknown))._take(steps, Preview())
            conflicts = (each.path for each in trial._reasons if each.action == "conflict")
            for repository in sorted({*filter(None, map(repository_of, conflicts))}):
                self._leave([repository], _Left("conflict", "the repository has been used since"))
        return self._take(steps, disk)

    def _take(self, steps: list[Step], disk: Disk) -> bool:
        sides = ((s.before, s.after) if isinstance(s, Edit) else (s.state,) for s in steps)
        states = chain.from_iterable(sides)
        self._own_folders |= {state.inode for state in states if state and is_folder(state)}
        is_whole = True
        for step in steps:
            shared = _shared_content(step)
            if shared:
                self._unrestored[shared.inode] = shared
            try:
                self._require_unblocked(step)
                try:
                    self._step(step, disk)
                except PermissionError:  # The turn may have closed a folder after working in it.
                    with disk.unlocked(_folders_around(step), self._own_folders):
                        self._step(step, disk)
                if shared and (now := disk.look(step.path)) and now.inode == shared.inode:
                    del self._unrestored[shared.inode]
            except _Left as left:
                self._leave(paths_of(step)[::-1], left, step)
                is_whole = False
            except OSError as error:
                self._leave(paths_of(step)[::-1], _Left("failed", error.strerror or str(error)))
                is_whole = False
        return is_whole

    def _step(self, step: Step, disk: Disk) -> None:
        if self._move(step, disk) if isinstance(step, Move) else self._edit(step, disk):
            disk.mark_done(step.key)

    def _require_unblocked(self, step: Step) -> None:
        for path in paths_of(step) if self._left else ():
            if cause := next(filter(None, map(self._left.get, upwards(path))), None):
                raise _Left(
                    cause, "" if isinstance(step, Edit) else "a later change to it was left"
                )
            if isinstance(step, Move) and (cause := self._above_left.get(path)):
                raise _Left(cause, "a later change in it was left")

    def _leave(self, paths: Iterable[str], left: _Left, step: Step | None = None) -> None:
        first, *others = paths
        if left.reason:
            wanted = step.after if isinstance(step, Edit) and left.cause == "conflict" else None
            kept = wanted.content if wanted and is_file(wanted) else None
            self._reasons.append(Outcome(left.cause, first, reason=left.reason, kept=kept))
        for path in (first, *others):
            self._left.setdefault(path, left.cause)
            for folder in upwards(path):
                if folder in self._above_left:
                    break
                self._above_left[folder] = left.cause

    def _move(self, move: Move, disk: Disk) -> bool:
        current, in_the_way = disk.look(move.source), disk.look(move.path)
        if current is None and in_the_way and not move.exchange:
            return True  # It is back already.
        if current is None or (move.exchange and not in_the_way):
            raise _Left("conflict", "it has been moved or deleted since")
        if in_the_way and not move.exchange:
            name = os.path.basename(move.path)
            raise _Left("conflict", f"something else now has its other name, {name}")
        _require_folder(move.path, disk)
        disk.move(move, current)
        self._taken.append(move)
        return True

    def _edit(self, edit: Edit, disk: Disk) -> bool:
        """False if a folder stays for now, which is no failure."""
        current = disk.look(edit.path)
        if (new := self._outcome_of(edit, current)) == current:
            return True
        is_about_folder = is_folder(current) or is_folder(new)
        if not self._takes_unknown:
            if edit.author_unknown and is_about_folder:
                return False
            if edit.author_unknown or (edit.before is UNKNOWN and not is_about_folder):
                raise _Left("unknown", _UNJOURNALLED if edit.author_unknown else _STILL_OPEN)
        if new is None and is_folder(current) and not disk.is_empty(edit.path):
            return False
        if new and current and new == replace(current, mode=new.mode, mtime=new.mtime):
            disk.set_attributes(edit.path, current, new)
        else:
            if new and (new is UNKNOWN or (is_file(new) and not _has_content(new))):
                raise _Left("unsaved", _NOT_SAVED)
            if current is None:
                _require_folder(edit.path, disk)
            new = new and self._without_later_writes(new)
            disk.put(edit.path, current, new, in_place=_goes_in_place(edit, current))
            if is_folder(new) and (made := disk.look(edit.path)):
                self._own_folders.add(made.inode)
        self._taken.append(Edit(edit.key, edit.path, current, new))
        return True

    def _without_later_writes(self, new: State) -> State:
        """A name does not join a file that still holds what the turn wrote under another name."""
        if (intact := self._unrestored.get(new.inode)) and saved_by_link(new):
            return replace(new, size=intact.size, links=1, content=intact.content)
        return new

    def _outcome_of(self, edit: Edit, current: State | None) -> State | None:
        expected, wanted = edit.before, edit.after
        if current is None:
            if expected and wanted and expected is not UNKNOWN:
                if _is_without_effect(edit):
                    return None
                raise _Left("conflict", "it has been moved or deleted since")
            return wanted
        if expected is None:
            if not _is_same(current, wanted):
                raise _Left("conflict", "something else is there now")
            return current
        if expected is not UNKNOWN and stat.S_IFMT(expected.mode) != stat.S_IFMT(current.mode):
            if wanted and not (_is_same(current, wanted) or _is_without_effect(edit)):
                raise _Left("conflict", "something else is there now")
            return current
        # Git rewrites its index even for `git status`.
        is_expected = expected is UNKNOWN or edit.path.endswith("/.git/index")
        if wanted is None:
            if is_expected or _is_same(current, expected):
                return None
            raise _Left("conflict", "it has been edited since")
        mode = wanted.mode if is_expected or current.mode == expected.mode else current.mode
        mode = stat.S_IFMT(wanted.mode) | stat.S_IMODE(mode)
        is_relinked = _changes_links(expected, wanted, current) and _is_same(current, expected)
        is_done = not is_relinked and _is_same(current, wanted)
        if edit.keeps_content or is_done:
            is_timed = current.mtime == expected.mtime and _is_known_by_time(edit, current)
            return replace(current, mode=mode, mtime=(is_timed and wanted.mtime) or current.mtime)
        if is_expected or _is_same(current, expected):
            # Otherwise it gets the present time, so that a build sees it as new.
            keeps_time = _is_known_by_time(edit, current)
            return replace(wanted, mode=mode, mtime=wanted.mtime * keeps_time)
        if _is_same(expected, wanted):
            return replace(current, mode=mode)
        return self._merged(edit.path, current, expected, wanted, mode)

    def _merged(
        self, path: str, current: State, expected: State, wanted: State, mode: int
    ) -> State:
        sides = current, expected, wanted
        if repository_of(path) or not all(is_file(side) and _has_content(side) for side in sides):
            raise _Left("conflict", "it has been edited since")
        if merged := self._merge(*(side.content or "" for side in sides)):
            return State(mode, os.stat(merged).st_size, content=merged)
        raise _Left("conflict", "it has been edited since, and the edits cannot be merged")


def repository_of(path: str) -> str | None:
    """The `.git` that holds the path."""
    checkout, git, _ = path.partition("/.git/")
    return f"{checkout}/.git" if git else None


def without_repositories(steps: list[Step]) -> list[Step]:
    """A repository's own files change only with all of it: when it is made, or removed."""
    edits = (step for step in steps if isinstance(step, Edit))
    whole = {edit.path for edit in edits if not (edit.before and edit.after)}
    allowed = {None, *whole}
    return [step for step in steps if allowed.issuperset(map(repository_of, paths_of(step)))]


def _folders_around(step: Step) -> list[str]:
    """Moving or removing a folder also takes rights to that folder itself."""
    is_changing_mode = isinstance(step, Edit) and step.before and step.after
    paths = map(os.path.dirname, paths_of(step)) if is_changing_mode else paths_of(step)
    return [folder for path in paths for folder in upwards(path)]


def _is_known_by_time(edit: Edit, current: State) -> bool:
    """Whether an earlier step may need its old time back, to tell that nobody has edited it."""
    if edit.keeps_content:
        return is_file(current)
    is_unsaved = not (edit.before and edit.before.content)
    return is_unsaved or bool(_DEPENDENCY.search(edit.path)) or _goes_in_place(edit, current)


def _is_without_effect(edit: Edit) -> bool:
    """Whether the turn only opened the file, set its time, or wrote what was there."""
    old, new = edit.before, edit.after
    return bool(old and new and old.mode == new.mode and (edit.keeps_content or _is_same(old, new)))


def _changes_links(expected: State, wanted: State, current: State) -> bool:
    """Whether a name has yet to join a file's other names or leave them, whatever it holds."""
    if not is_file(wanted) or wanted.inode in (expected.inode, current.inode):
        return False
    return wanted.links > 1 or (expected.links > 1 and current.inode == expected.inode)


def _shared_content(step: Step) -> State | None:
    """What it is to write in a file that has other names."""
    if isinstance(step, Edit) and writes_through(step) and not step.keeps_content:
        return step.after if step.after and step.after.content else None
    return None


def _goes_in_place(edit: Edit, current: State | None) -> bool:
    if not (current and current.links > 1 and edit.before and edit.after):
        return False
    return edit.before.inode == edit.after.inode != 0


def _require_folder(path: str, disk: Disk) -> None:
    if not is_folder(disk.look(os.path.dirname(path))):
        raise _Left("conflict", "its folder has been moved, deleted or replaced since")


def _has_content(state: State) -> bool:
    return bool(state.content and look(state.content))


def _is_same(one: State, other: State | None) -> bool:
    """Whether they have the same content, as far as that is known."""
    if other is None or stat.S_IFMT(one.mode) != stat.S_IFMT(other.mode):
        return False
    if not is_file(one):
        return one.content == other.content or not stat.S_ISLNK(one.mode)
    if (
        one.size == other.size
        and one.content
        and other.content
        and _has_content(one)
        and _has_content(other)
    ):
        return same_bytes(one.content, other.content)
    return (one.size, one.mtime) == (other.size, other.mtime)
