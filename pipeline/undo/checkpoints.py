"""What a checkpoint records, and how two of them differ.

Paths are bytes, as git prints them: relative to the workspace, a folder's ending in a slash.
"""

from collections import Counter
from collections.abc import Container, Iterable

from msgspec import Struct

LINK_MODE, FOLDER_MODE = 0o120000, 0o40000


class Manifest(Struct, frozen=True):
    """A git tree, and what a tree cannot say."""

    tree: str = ""
    # Git keeps only the owner's execute bit. Files that lack the usual mode are listed.
    usual_mode: int = 0o644
    odd_modes: dict[bytes, int] = {}
    # Without this, a file that stops being ignored would look new, and undo would delete it.
    uncovered: tuple[bytes, ...] = ()
    # Set only by the first release: what changed in a turn, but perhaps not by that turn alone.
    shared: tuple[bytes, ...] = ()

    def default_mode(self, mode: int) -> int:
        return self.usual_mode | ((self.usual_mode & 0o444) >> 2 if mode & 0o100 else 0)

    def mode_of(self, path: bytes, git_mode: int) -> int:
        if git_mode in (LINK_MODE, FOLDER_MODE):
            return git_mode
        return self.odd_modes.get(path, self.default_mode(git_mode))


class Version(Struct, frozen=True):
    """A file's content and mode in one checkpoint."""

    # None where only the mode changes.
    blob: bytes | None
    mode: int


class PathChange(Struct, frozen=True):
    path: bytes
    old: Version | None
    new: Version | None


def usual_mode(modes: Iterable[int]) -> int:
    counts: Counter[int] = Counter()
    for mode, count in Counter(modes).items():
        counts[mode & 0o666] += count
    return max(counts, key=counts.__getitem__, default=0o644)


def changes_between(old: Manifest, new: Manifest, raw_diff: bytes) -> list[PathChange]:
    """`raw_diff` is what `git diff-tree -r -t -z` says of the two trees.

    Removals come first, from the inside out, so the changes can be made in this order.
    """
    changes: list[PathChange] = []
    fields = raw_diff.split(b"\0")
    for record, path in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, old_blob, new_blob, _ = record[1:].split()
        sides = _version(old, path, old_mode, old_blob), _version(new, path, new_mode, new_blob)
        if not all(side and side.mode == FOLDER_MODE for side in sides):
            changes.append(PathChange(path, *sides))
    listed = {change.path for change in changes}
    for path, mode in (old.odd_modes | new.odd_modes).items():
        before, after = (Version(None, side.mode_of(path, mode)) for side in (old, new))
        if before != after and path not in listed:
            changes.append(PathChange(path, before, after))
    changes.sort(key=lambda change: change.path)
    return [*(c for c in reversed(changes) if not c.new), *(c for c in changes if c.new)]


def covering(path: bytes, entries: Container[bytes]) -> bytes | None:
    """The entry that is `path` or a folder above it."""
    if path in entries:
        return path
    path += b"/"
    end = 0
    while end := path.find(b"/", end) + 1:
        if path[:end] in entries:
            return path[:end]
    return None


def ctime_upper_bound(ctime: int) -> int:
    """The latest time that a ctime may stand for. Some file systems round to two seconds."""
    return ctime if ctime % 10**9 else ctime + 2 * 10**9


def _version(side: Manifest, path: bytes, mode: bytes, blob: bytes) -> Version | None:
    return Version(blob, side.mode_of(path, int(mode, 8))) if int(mode, 8) else None
