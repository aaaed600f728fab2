"""Reads the log of a journal, which `actors/supervisor/journal.py` writes.

Each line is one of these arrays. They are stored, so their meaning can never change. A state is a
list of the fields of `State`, in which content has its name in the journal.

    begin ROOT HEAD THREAD             the workspace, its HEAD when the turn began, and the thread
    ACTION ID PATH BEFORE              a change is about to be made
    ACTION ID PATH BEFORE SOURCE STATE the same for a link, a rename or an exchange
    staged ID PATH                     a patch has that change's content there until it ends
    settled ID AFTER                   how that change left the file
    untouched ID, lost ID, failed ID   it changed nothing, its outcome is not known, or it failed
    checkpoint FOLDER NAME UNCOVERED   from here on, something may write without a journal
    found ID PATH BEFORE AFTER         a difference from that checkpoint
    uncovered PATH                     a change to something that the checkpoint left out
    compared                           all differences are logged
    kept STATE                         content of a settled state, saved at the turn's end
    head PATH HEAD                     the HEAD of another repository with a change, at the end
    done KEY                           an undo or a redo has dealt with another journal's step
    exchanging ID KEY INODE            that exchange is for this step, and INODE is at its PATH
"""

import json
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from triode.pipeline.undo.steps import (
    UNKNOWN,
    Edit,
    Move,
    State,
    Step,
    is_continued,
    is_file,
    is_folder,
    paths_of,
    shortest,
    upwards,
)


class OpenCheckpoint(NamedTuple):
    """A turn's first checkpoint."""

    folder: str
    name: str
    uncovered: dict[str, list[int]] | None  # The `change_marks` of each path that it left out.


class OpenExchange(NamedTuple):
    """An exchange that an undo was killed just before or just after."""

    move: Move
    for_key: str
    other_inode: int


def records_in(lines: Iterable[bytes]) -> Iterator[list[Any]]:
    for line in lines:
        with suppress(ValueError):  # A crash or a full disk cut it short.
            yield json.loads(line.decode())


def state_in(journal: str, fields: list[Any] | None) -> State | None:
    if fields is None:
        return None
    mode, size, mtime, inode, links, content = fields
    if content and stat.S_ISREG(mode):
        content = f"{journal}/{content}"
    return State(mode, size, mtime, inode, links, content)


class Log:
    """What one journal says."""

    def __init__(self, lines: Iterable[bytes], folder: str, locate: Callable[[str], str]) -> None:
        """`locate` tells where the workspace is now. Paths in it follow it there."""
        self.root = self._first_root = ""
        self.head: str | None = None
        self.other_heads: dict[str, str] = {}  # By the checkout's folder.
        self.staged: dict[str, str] = {}  # The temporary files that a killed patch may have left.
        self.done: set[str] = set()
        self.uncovered: list[str] = []
        self.checkpoint: OpenCheckpoint | None = None  # If it has yet to be compared.
        self.exchange: OpenExchange | None = None
        self._folder = folder
        self._locate = locate
        self._steps: dict[str, Step] = {}
        self._unsettled: dict[str, str] = {}  # The change that is open at each path.
        self._taken_over: dict[str, str] = {}
        self._has_taken_over: set[str] = set()
        self._before_checkpoint: set[str] = set()
        self._found: dict[str, Edit] = {}
        self._kept: dict[tuple[int, int, int], str | None] = {}
        for record in records_in(lines):
            self._apply(record)

    def steps(self, is_covered: Callable[[str], bool] = bool) -> list[Step]:
        """The shortest steps with the effect of all that it logged at the covered paths."""
        steps = [step for step in self._steps.values() if all(map(is_covered, paths_of(step)))]
        if self._found:
            earlier = [step for step in steps if step.key in self._before_checkpoint]
            steps = earlier + _with_found(shortest(steps[len(earlier) :]), [*self._found.values()])
        return [self._with_kept(step) for step in shortest(steps)]

    def since_checkpoint(self) -> list[Step]:
        return shortest([s for key, s in self._steps.items() if key not in self._before_checkpoint])

    def _apply(self, record: list[Any]) -> None:
        match record:
            case ["staged", key, path]:
                self.staged[key] = self._path(path)
            case ["settled", key, after]:
                self.staged.pop(key, None)
                self._settle(key, self._state(after))
            case ["untouched", key]:
                if isinstance(edit := self._close(key), Edit) and edit.before:
                    same = replace(edit.before, content=None)
                    self._steps[key] = Edit(key, edit.path, same, same, keeps_content=True)
            case ["lost", key]:
                self._close(key)
            case ["failed", key]:
                self._close(key)
                self._steps.pop(key, None)
                self._steps.pop(f"{key}-", None)
                self.exchange = None
            case ["begin", root, head, _]:
                self._first_root, self.root, self.head = root, self._locate(root), head
            case ["head", path, head]:
                self.other_heads.setdefault(self._path(path), head)
            case ["checkpoint", *fields]:
                self.checkpoint, self._before_checkpoint = OpenCheckpoint(*fields), set(self._steps)
            case ["found", key, path, before, after]:
                states = self._state(before), self._state(after)
                self._found[key] = Edit(key, self._path(path), *states, author_unknown=True)
            case ["uncovered", path]:
                self.uncovered.append(self._path(path))
            case ["compared"]:
                self.checkpoint = None
            case ["kept", fields] if state := self._state(fields):
                self._kept[state.version] = state.content
            case ["done", key]:
                self.done.add(key)
                self.exchange = None
            case ["exchanging", key, *fields]:
                if isinstance(move := self._steps.get(key), Move):
                    self.exchange = OpenExchange(move, *fields)
            case ["rename" | "exchange" as action, key, path, before, source, state]:
                path, source, moved = self._path(path), self._path(source), self._state(state)
                if action == "rename" and before:
                    self._edit(Edit(f"{key}-", path, self._state(before), None))
                assert moved
                self._move(Move(key, path, source, moved, action == "exchange"))
            case [action, key, path, before, *_]:
                after, keeps = None if action == "remove" else UNKNOWN, action in ("mode", "times")
                self._edit(Edit(key, self._path(path), self._state(before), after, keeps))

    def _edit(self, edit: Edit) -> None:
        if edit.before and (earlier := self._unsettled.pop(edit.path, None)):
            # Another of the turn's commands has the file open, or has only just closed it.
            self._steps[earlier] = replace(self._steps[earlier], after=edit.before)
            self._taken_over[earlier] = edit.key
            self._has_taken_over.add(edit.key)
        self._steps[edit.key] = edit
        if edit.after:
            self._unsettled[edit.path] = edit.key

    def _move(self, move: Move) -> None:
        self._unsettled.pop(move.path, None)
        if earlier := self._unsettled.pop(move.source, None):
            self._settle(earlier, move.state)  # It stands only if no better record follows.
            move = replace(move, state=UNKNOWN)
        self._steps[move.key] = move

    def _settle(self, key: str, after: State | None) -> None:
        first = key
        while key in self._taken_over:
            key = self._taken_over[key]
        edit = self._close(key) if key == first else self._steps.get(key)
        if isinstance(edit, Edit) and edit.after and after:
            # Two commands that share a file may report on it in either order.
            is_shared = key != first or key in self._has_taken_over
            if not (is_shared and after.mtime < edit.after.mtime):
                self._steps[key] = replace(edit, after=after)

    def _close(self, key: str) -> Step | None:
        if (step := self._steps.get(key)) and self._unsettled.get(step.path) == key:
            del self._unsettled[step.path]
        return step

    def _with_kept(self, step: Step) -> Step:
        if isinstance(step, Edit) and (after := step.after) and is_file(after):
            kept = self._kept.get(after.version)
            return replace(step, after=replace(after, content=kept)) if kept else step
        return step

    def _state(self, fields: list[Any] | None) -> State | None:
        return state_in(self._folder, fields)

    def _path(self, path: str) -> str:
        if self._first_root != self.root and f"{path}/".startswith(f"{self._first_root}/"):
            return self.root + path[len(self._first_root) :]
        return path


def _with_found(known: list[Step], found: list[Edit]) -> list[Step]:
    """Adds the part of each difference between two checkpoints that no known step explains."""
    moved = {path for step in known if isinstance(step, Move) for path in paths_of(step)}
    at: defaultdict[str, list[Edit]] = defaultdict(list)
    for step in known:
        if isinstance(step, Edit):
            at[step.path].append(step)
    removed = {edit.path for edit in (*found, *known) if isinstance(edit, Edit) and not edit.after}
    ahead: dict[str, Edit] = {}
    first: list[Step] = []
    last: list[Step] = []
    for edit in found:
        if not moved.isdisjoint(upwards(edit.path)):
            continue
        state = edit.before
        for own in at.get(edit.path, ()):
            if not is_continued(state, own.before):
                ahead[own.key] = replace(edit, key=f"{own.key}?", before=state, after=own.before)
            state = own.after
        if state is not UNKNOWN and not is_continued(state, edit.after):
            is_new_folder = is_folder(edit.after) and removed.isdisjoint(upwards(edit.path))
            (first if is_new_folder else last).append(replace(edit, before=state))
    middle = (each for step in known for each in (ahead.get(step.key), step) if each)
    return [*first, *middle, *last]
