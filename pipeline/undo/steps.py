"""Changes to files as a list of steps, and the shortest such list with the same effect.

Paths are absolute, with no link in them.
"""

import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.errors import TriodeError

Value = TypeVar("Value")


class UndoError(TriodeError):
    """Something cannot be recorded for undo, or cannot be undone."""


class State(Struct, frozen=True, gc=False):
    """What is at a path. Where there is nothing, None stands in its place."""

    mode: int  # With the type of file.
    size: int = 0
    mtime: int = 0
    inode: int = 0
    links: int = 1
    # A symbolic link's target, or the path of a file that has the content, if any was saved.
    # It is empty for content that was not saved because the same command had written it.
    content: str | None = None

    @property
    def version(self) -> tuple[int, int, int]:
        """Identifies a file's content without reading it."""
        return self.inode, self.size, self.mtime


# How a command left a file that it still has open, or had open when its supervisor was killed.
UNKNOWN = State(0)


class Edit(Struct, frozen=True, gc=False):
    """One path goes from one state to another."""

    key: str  # It names the step within its journal.
    path: str
    before: State | None
    after: State | None
    keeps_content: bool = False  # Only the mode or the time changes.
    author_unknown: bool = False  # Checkpoints found it, so it may be the user's.


class Move(Struct, frozen=True, gc=False):
    """A rename, of a folder with all that it holds too. It replaces nothing."""

    key: str
    path: str
    source: str
    state: State
    exchange: bool = False


Step = Edit | Move


def is_folder(state: State | None) -> bool:
    return state is not None and stat.S_ISDIR(state.mode)


def is_file(state: State | None) -> bool:
    return state is not None and stat.S_ISREG(state.mode)


def is_continued(left: State | None, found: State | None) -> bool:
    """Whether a file was found just as the step before had left it."""
    if left is None or found is None:
        return left is found
    if is_file(left):
        # Files that were made together may differ in nothing else. Checkpoints have no inodes.
        if left.inode and found.inode and left.inode != found.inode:
            return False
        return (left.mode, left.size, left.mtime) == (found.mode, found.size, found.mtime)
    return left is not UNKNOWN and (left.mode, left.content) == (found.mode, found.content)


def is_same_version(one: State, other: State | None) -> bool:
    return other is not None and one.version == other.version


def writes_through(edit: Edit) -> bool:
    """Whether it changes a file in place that has other names, and so changes those too."""
    old, new = edit.before, edit.after
    if not (old and new and is_file(old) and is_file(new)):
        return False
    return old.inode == new.inode and max(old.links, new.links) > 1


def paths_of(step: Step) -> tuple[str, ...]:
    return (step.path, step.source) if isinstance(step, Move) else (step.path,)


def upwards(path: str) -> Iterator[str]:
    """The path and each folder above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def inverse(steps: list[Step]) -> list[Step]:
    return [
        replace(step, before=step.after, after=step.before)
        if isinstance(step, Edit)
        else replace(step, path=step.source, source=step.path)
        for step in reversed(steps)
    ]


def shortest(steps: list[Step]) -> list[Step]:
    """The same effect, with one edit for each run of changes that nobody else came between.

    Programs save by way of other names. A file that is written and then renamed was simply made
    there. Seen backwards, the same holds for one that is renamed and then removed. A last pass
    joins what the first two kept apart for each other's sake.
    """
    steps = _Folding(steps).steps()
    if any(isinstance(step, Move) for step in steps):
        steps = inverse(_Folding(inverse(steps)).steps())
        steps = _Folding(steps, is_last=True).steps()
    return [part for step in steps for part in _split(step)]


def lacks_result(step: Step) -> bool:
    """Whether what it wrote was not saved, and so is known only by its size and time."""
    if isinstance(step, Move) or step.keeps_content:
        return False
    return step.after is not None and is_file(step.after) and not step.after.content


def saved_versions(steps: list[Step]) -> dict[tuple[int, int, int], str]:
    """The content that they saved, by `State.version`."""
    saved: dict[tuple[int, int, int], str] = {}
    for step in reversed(steps):
        if isinstance(step, Edit) and (old := step.before):
            if step.keeps_content and step.after and (same := saved.get(step.after.version)):
                saved[old.version] = same
            # What was saved by a link may have changed along with the file's other names.
            elif old.content and (old.links == 1 or writes_through(step)):
                saved[old.version] = old.content
    return saved


def with_results(steps: list[Step], later: list[Step]) -> list[Step]:
    """Adds the content that later steps saved when they changed the same files again.

    Undoing those gives the files a new time, so that only their content still identifies them.
    """
    saved = saved_versions(later)

    def completed(step: Step) -> Step:
        if isinstance(step, Edit) and (new := step.after) and lacks_result(step):
            content = saved.get(new.version, new.content)
            return replace(step, after=replace(new, content=content))
        return step

    return [*map(completed, steps)]


class Node(Generic[Value]):
    """A name in a `Tree`."""

    __slots__ = ("children", "is_marked", "origin", "value")

    def __init__(self, origin: str | None) -> None:
        self.children: dict[str, Node[Value]] = {}
        # Its path before any move. None if what was at this name has been moved away.
        self.origin = origin
        self.value: Value | None = None
        self.is_marked = False


class Tree(Generic[Value]):
    """A value for each path, which goes along when a folder above it is moved."""

    def __init__(self) -> None:
        self._root = Node[Value]("")
        self._folders = {"": self._root}

    def node(self, path: str) -> Node[Value]:
        folder, _, name = path.rpartition("/")
        return _child(self._folder(folder), name)

    def put(self, path: str, node: Node[Value]) -> None:
        folder, _, name = path.rpartition("/")
        self._folder(folder).children[name] = node
        if path in self._folders:
            self._folders = {"": self._root}

    def move(self, move: Move) -> None:
        moved = self.node(move.source)
        self.put(move.source, self.node(move.path) if move.exchange else Node(None))
        self.put(move.path, moved)

    def walk(self, path: str = "") -> Iterator[tuple[str, Node[Value]]]:
        """Each folder comes before what it holds."""
        waiting = [(path, self.node(path) if path else self._root)]
        while waiting:
            path, node = waiting.pop()
            yield path, node
            waiting += ((_joined_path(path, name), child) for name, child in node.children.items())

    def _folder(self, path: str) -> Node[Value]:
        unknown = []
        while path not in self._folders:
            unknown.append(path)
            path = path.rpartition("/")[0]
        node = self._folders[path]
        for path in reversed(unknown):
            node = self._folders[path] = _child(node, path.rpartition("/")[2])
        return node


def _joined_path(folder: str, name: str) -> str:
    """On Windows the names at the top are drives, as in `C:/work`."""
    return name if sys.platform == "win32" and not folder else f"{folder}/{name}"


def _child(parent: Node[Value], name: str) -> Node[Value]:
    if (child := parent.children.get(name)) is None:
        origin = None if parent.origin is None else _joined_path(parent.origin, name)
        child = parent.children[name] = Node(origin)
    return child


class _Folding:
    """Joins each edit to the one before it at the same name, where that is safe.

    A node's value is the position of that edit. A marked node has steps below it that those edits
    do not tell of.
    """

    def __init__(self, steps: Iterable[Step], is_last: bool = False) -> None:
        self._is_last = is_last
        # The names at both ends of each move, which the next pass may turn into edits.
        self._moved: set[Node[int]] = set()
        self._vacated: set[Node[int]] = set()
        self._steps: list[Step | None] = []
        self._tree = Tree[int]()
        self._in_place: dict[int, int] = {}  # The position of each inode's last edit in place.
        for step in steps:
            if isinstance(step, Edit):
                self._edit(step)
            else:
                self._move(step)

    def steps(self) -> list[Step]:
        return [step for step in self._steps if step and not _is_idle(step)]

    def _last_at(self, node: Node[int]) -> Edit | None:
        step = None if node.value is None else self._steps[node.value]
        return step if isinstance(step, Edit) else None

    def _has_changed_elsewhere(self, node: Node[int], state: State | None) -> bool:
        """Whether it changed under another name after the node's edit. Order then matters."""
        return bool(state and self._in_place.get(state.inode, -1) > (node.value or 0))

    def _edit(self, edit: Edit) -> None:
        node = self._tree.node(edit.path)
        if (last := self._last_at(node)) and (at := node.value) is not None:
            if _is_needed_between(last, edit, node):
                # Whatever takes the folder's name next has nothing to do with it.
                self._mark(edit.path.rpartition("/")[0])
                self._tree.put(edit.path, Node(None))
                self._steps.append(edit)
                return
            # A file that was moved here and then removed is not the one that takes its name.
            is_other_file = node in self._moved and not last.after
            is_shared = edit.after is not None and edit.after.links > 1
            is_ordered = is_shared and self._has_changed_elsewhere(node, edit.after)
            if is_other_file or is_ordered or not _can_join(last, edit):
                self._mark(edit.path.rpartition("/")[0])
                if not (is_folder(last.after) and is_folder(edit.before)):
                    self._tree.put(edit.path, node := Node(None))
            elif (joined := _joined(last, edit)).before is None and joined.after is None:
                self._steps[at] = node.value = None
                return
            elif is_folder(edit.before) and not is_folder(edit.after):
                # A folder can go only after what it holds.
                self._steps[at], edit = None, replace(joined, path=edit.path)
            else:
                self._steps[at] = joined
                return
        node.value = len(self._steps)
        if edit.before and edit.after and edit.before.inode == edit.after.inode != 0:
            self._in_place[edit.after.inode] = node.value
        self._steps.append(edit)

    def _move(self, move: Move) -> None:
        if made := self._made_at_source(move):
            for path, edit in reversed(made):
                self._edit(Edit(edit.key, path, edit.after, None))
            for path, edit in made:
                path = move.path + path[len(move.source) :]
                self._edit(Edit(f"{move.key}:{edit.key}", path, None, edit.after))
            return
        self._tree.move(move)
        if not self._is_last:
            self._moved.add(self._tree.node(move.path))
            self._vacated.add(self._tree.node(move.source))
        for path in paths_of(move):
            self._tree.node(path).value = None
            self._mark(path.rpartition("/")[0])
        self._steps.append(move)

    def _made_at_source(self, move: Move) -> list[tuple[str, Edit]]:
        """The edits that made all that is moved, by present path. Empty if others had a part."""
        node = self._tree.node(move.source)
        top = self._last_at(node)
        if move.exchange or node.is_marked or not (top and top.after):
            return []
        if node in self._vacated:  # It may be a new version of the file that had this name.
            return []
        if not (move.state is UNKNOWN or is_continued(top.after, move.state)):
            return []
        below = self._tree.walk(move.source) if top.before is None else ()
        made = []
        for path, each in below:
            if edit := self._last_at(each):
                is_ordered = self._has_changed_elsewhere(each, edit.after)
                if edit.before or edit.author_unknown or is_ordered:
                    return []
                made.append((path, edit))
        return made

    def _mark(self, path: str) -> None:
        for each in upwards(path):
            self._tree.node(each).is_marked = True


def _can_join(last: Edit, edit: Edit) -> bool:
    if any(each.author_unknown or _locks(each) for each in (last, edit)):
        return False
    if last.after and edit.before and edit.before.content == "":
        return True  # It replaces what the same command had written.
    # A repository that takes another's place is not a change to that one.
    is_second_repository = is_folder(last.before) and not last.after and edit.path.endswith("/.git")
    if is_second_repository or _may_write_through(last, edit):
        return False
    return is_continued(last.after, edit.before)


def _may_write_through(last: Edit, edit: Edit) -> bool:
    """Whether either, or both as one, keep a file in place that has other names at some point."""
    states = last.before, last.after, edit.before, edit.after
    shared = {state.inode for state in states if state and state.links > 1 and is_file(state)}
    ends = (last.before, last.after), (edit.before, edit.after), (last.before, edit.after)
    return any(old and new and old.inode == new.inode and old.inode in shared for old, new in ends)


def _is_needed_between(last: Edit, edit: Edit, node: Node[int]) -> bool:
    """Whether they make and remove a folder in which other steps take place."""
    if is_folder(last.before) or not is_folder(last.after) or is_folder(edit.after):
        return False
    return node.is_marked or any(child.value is not None for child in node.children.values())


def _locks(edit: Edit) -> bool:
    """Whether it gives or takes the right to work in a folder, so that its place matters."""
    if not (edit.before and edit.after and is_folder(edit.before) and is_folder(edit.after)):
        return False
    return edit.before.mode & edit.after.mode & stat.S_IRWXU != stat.S_IRWXU


def _joined(last: Edit, edit: Edit) -> Edit:
    before, after = last.before, edit.after
    if last.keeps_content and before and edit.before:
        before = replace(before, content=edit.before.content)
    if edit.keeps_content and after and after is not UNKNOWN and last.after:
        after = replace(after, content=last.after.content)
    return Edit(last.key, last.path, before, after, last.keeps_content and edit.keeps_content)


def _is_idle(step: Step) -> bool:
    if isinstance(step, Move) or not (step.before and step.after):
        return False
    if step.keeps_content:
        # An earlier step may know a file only by its time.
        same_time = step.before.mtime == step.after.mtime or not is_file(step.before)
        return step.before.mode == step.after.mode and same_time
    return not is_file(step.before) and is_continued(step.before, step.after)


def _split(step: Step) -> tuple[Step, ...]:
    """No single call puts a folder in the place of a file, or the reverse."""
    if isinstance(step, Edit) and step.before and step.after:  # noqa: SIM102
        if is_folder(step.before) != is_folder(step.after) and not step.keeps_content:
            return replace(step, after=None), replace(step, key=f"{step.key}+", before=None)
    return (step,)
