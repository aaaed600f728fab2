"""Which files differ after a list of steps, and which of those fit in a diff."""

import json
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from triode.pipeline.undo.log import state_in
from triode.pipeline.undo.steps import (
    Edit,
    Node,
    State,
    Step,
    Tree,
    is_continued,
    is_file,
    paths_of,
)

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
    # Somebody else's edits between the steps: how one left the file, and how the next found it.
    by_others: tuple[tuple[State, State], ...] = ()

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
            others = node.value.by_others
            left, found = node.value.after, step.before
            if (
                left
                and found
                and is_file(left)
                and is_file(found)
                and not is_continued(left, found)
            ):
                others += ((left, found),)
            node.value = replace(
                node.value, after=step.after, keeps_content=keeps, by_others=others
            )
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
    return [change for change in seen if not _is_unseen(change)]


def within_budget(changes: Iterable[FileChange], max_file_bytes: int) -> list[FileChange]:
    """The smallest changes, so that a diff takes a bounded time and memory."""
    chosen, left = [], _MAX_COST
    for change in sorted(changes, key=_cost):
        if (left := left - _cost(change)) < 0:
            break
        if max(change.sizes) <= max_file_bytes:
            chosen.append(change)
    return chosen


def encoded_parts(changes: list[FileChange], root: str, journal: str) -> Iterator[str]:
    """A line for each part that is within the budget: its number of files, and then those.

    They are stored. No path is absolute, since the workspace and the journal may be moved.
    """

    def encoded(state: State | None) -> tuple[Any, ...] | None:
        if state and is_file(state):
            above, _, name = (state.content or "").partition(f"{journal}/")
            state = replace(state, content=None if above else name or None)
        return astuple(state) if state else None

    parts, left = list[list[FileChange]](), 0
    for change in changes:
        if (left := left - _cost(change)) < 0:
            parts.append([])
            left = _MAX_COST - _cost(change)
        parts[-1].append(change)
    start = len(root) + 1
    for part in parts:
        rows = [
            (c.origin[start:], c.path[start:], encoded(c.before), encoded(c.after), c.keeps_content)
            for c in part
        ]
        yield f"{len(rows)} {json.dumps(rows)}\n"


def files_in_parts(lines: Iterable[str]) -> int:
    return sum(int(line.partition(" ")[0]) for line in lines)


def decoded_part(lines: Iterable[str], number: int, root: str, journal: str) -> list[FileChange]:
    """The first has the number 0."""
    if number < 0 or (line := next(islice(lines, min(number, 2**30), None), None)) is None:
        return []
    return [
        FileChange(
            f"{root}/{origin}",
            f"{root}/{path}",
            state_in(journal, old),
            state_in(journal, new),
            keeps,
        )
        for origin, path, old, new, keeps in json.loads(line.partition(" ")[2])
    ]


def redacted_diff(diff: str, redact: Callable[[str], str]) -> str:
    """A binary patch is compressed, so a match in one would be false and would spoil it."""
    sections = groupby(file_diffs(diff), is_binary)
    return "".join("".join(run) if binary else redact("".join(run)) for binary, run in sections)


def is_binary(file_diff: str) -> bool:
    return "\nGIT binary patch\n" in file_diff


def file_diffs(diff: str) -> list[str]:
    return _FILE_DIFF.split(diff)[1:]


def shortened(diff: str) -> str:
    """At most `MAX_SHOWN_BYTES`. The longest files are left out whole, so it still applies."""
    parts = file_diffs(diff)
    room, kept = MAX_SHOWN_BYTES, set()
    for part in sorted(parts, key=len):
        weight = MAX_SHOWN_BYTES // _MAX_BINARY_BYTES if is_binary(part) else 1
        if (size := weight * len(part.encode())) <= room:
            room -= size
            kept.add(part)
    return "".join(part for part in parts if part in kept)


def _is_unseen(change: FileChange) -> bool:
    old, new = change.before, change.after
    if not (old and new):
        return not (old or new)
    is_same = change.keeps_content and change.origin == change.path
    return is_same and not (old.mode ^ new.mode) & stat.S_IXUSR


def _shown(state: State | None) -> State | None:
    return state if state and (is_file(state) or stat.S_ISLNK(state.mode)) else None


def _cost(change: FileChange) -> int:
    """What is added or removed also has to be compressed and written out."""
    old, new = change.sizes
    return 4096 + old + new + 3 * abs(old - new)
