"""Which files differ after a list of steps, and which of those fit in a diff."""

import re
import stat
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.undo.steps import Edit, Node, State, Step, Tree, is_file, paths_of

MAX_SHOWN_BYTES = 4 * 2**20
_MAX_BINARY_BYTES = 2**19  # Nobody reads a binary patch, and looking for secrets in one is slow.
_MAX_COST = 32 * 2**20
_FILE_DIFF = re.compile(r"^(?=diff --git )", re.MULTILINE)


class FileChange(Struct, frozen=True, gc=False):
    """A file's path and state before all the steps, and after them."""

    origin: str
    path: str
    before: State | None
    after: State | None
    keeps_content: bool = False

    @property
    def sizes(self) -> tuple[int, int]:
        return self.before.size if self.before else 0, self.after.size if self.after else 0


def net_changes(steps: Iterable[Step]) -> tuple[list[FileChange], list[tuple[str, str]]]:
    """What was edited, and each first and last path of what was moved."""
    tree, edited = Tree[FileChange](), list[Node[FileChange]]()
    for step in steps:
        if not isinstance(step, Edit):
            tree.move(step)
            for path in paths_of(step):
                tree.node(path).is_marked = True
        elif (node := tree.node(step.path)).value:
            keeps = node.value.keeps_content and step.keeps_content
            node.value = replace(node.value, after=step.after, keeps_content=keeps)
        else:
            origin = node.origin or step.path
            node.value = FileChange(origin, origin, step.before, step.after, step.keeps_content)
            edited.append(node)
    moves = []
    for path, node in tree.walk():
        if node.value:
            node.value = replace(node.value, path=path)
        if node.is_marked and node.origin and node.origin != path:
            moves.append((node.origin, path))
    return [node.value for node in edited if node.value], moves


def of_files(changes: Iterable[FileChange]) -> list[FileChange]:
    """As git sees them: it knows only files and symbolic links."""
    seen = (replace(each, before=_shown(each.before), after=_shown(each.after)) for each in changes)
    return [change for change in seen if change.before or change.after]


def within_budget(changes: Iterable[FileChange], max_file_bytes: int) -> list[FileChange]:
    """The smallest changes, so that a diff takes a bounded time and memory."""
    chosen, left = [], _MAX_COST
    for change in sorted(changes, key=_cost):
        if (left := left - _cost(change)) < 0:
            break
        if max(change.sizes) <= max_file_bytes:
            chosen.append(change)
    return chosen


def file_diffs(diff: str) -> list[str]:
    return _FILE_DIFF.split(diff)[1:]


def shortened(diff: str) -> str:
    """At most `MAX_SHOWN_BYTES`. The longest files are left out whole, so it still applies."""
    parts = file_diffs(diff)
    room, kept = MAX_SHOWN_BYTES, set()
    for part in sorted(parts, key=len):
        weight = MAX_SHOWN_BYTES // _MAX_BINARY_BYTES if "\nGIT binary patch\n" in part else 1
        if (size := weight * len(part.encode())) <= room:
            room -= size
            kept.add(part)
    return "".join(part for part in parts if part in kept)


def _shown(state: State | None) -> State | None:
    return state if state and (is_file(state) or stat.S_ISLNK(state.mode)) else None


def _cost(change: FileChange) -> int:
    """What is added or removed also has to be compressed and written out."""
    old, new = change.sizes
    return 4096 + old + new + 3 * abs(old - new)
