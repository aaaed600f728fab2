"""What a checkpoint records, how two of them differ, and who made each difference.

Paths are bytes, as git prints them: relative to the workspace, a folder's ending in a slash. Times
are nanoseconds since 1970. `actors/undo/store.py` explains how the parts fit together.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from triode.pipeline.errors import TriodeError

LINK_MODE = 0o120000

# A working turn logs a heartbeat this often, so that its log shows when it was killed.
HEARTBEAT_SECONDS = 0.5
HEARTBEAT_TIMEOUT = int(2 * HEARTBEAT_SECONDS * 1e9)
# A file system's clock may differ from ours by this much.
_SLACK = 10**8


class UndoError(TriodeError):
    """A checkpoint cannot be taken or read."""


class Checkpoint(Struct, frozen=True):
    """A checkpoint's name, and the paths that it does not cover."""

    # The name of a stored `Manifest`.
    name: str
    uncovered: tuple[str, ...] = ()
    # The ctime of each uncovered path. A folder's shows changes to its own entries only.
    ctimes: tuple[int, ...] = ()

    def uncovered_since(self, before: "Checkpoint") -> list[str]:
        """What was seen to change after `before` that undo cannot bring back."""
        old, new = (set(zip(s.uncovered, s.ctimes, strict=False)) for s in (before, self))
        return sorted({path for path, _ in old ^ new})


class Reverted(Struct, frozen=True):
    """The outcome of an undo or a redo, by file."""

    restored: tuple[str, ...] = ()
    # Left as they are, since they were changed again.
    conflicts: tuple[str, ...] = ()
    # Left as they are, since one of the checkpoints did not cover them.
    uncovered: tuple[str, ...] = ()
    # Left as they are, since somebody else may have changed them during the turn.
    shared: tuple[str, ...] = ()
    # Why each file that was to be restored could not be written.
    failures: tuple[str, ...] = ()


class Manifest(Struct, frozen=True):
    """A git tree, and what a tree cannot say."""

    tree: str = ""
    # Git keeps only the owner's execute bit. Files that lack the usual mode are listed.
    usual_mode: int = 0o644
    odd_modes: dict[bytes, int] = {}
    # Without this, a file that stops being ignored would look new, and undo would delete it.
    uncovered: tuple[bytes, ...] = ()
    # At a turn's end, what changed but perhaps not by that turn alone. Diffs still show it.
    shared: tuple[bytes, ...] = ()

    def default_mode(self, mode: int) -> int:
        return self.usual_mode | ((self.usual_mode & 0o444) >> 2 if mode & 0o100 else 0)

    def mode_of(self, path: bytes, git_mode: int) -> int:
        if git_mode == LINK_MODE:
            return LINK_MODE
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


class Working(Struct, frozen=True, tag="working"):
    """From `at` on, a command, tool or hook of the turn may write any file."""

    at: int


class Idle(Struct, frozen=True, tag="idle"):
    """From `at` on, nothing of the turn writes."""

    at: int


class Patched(Struct, frozen=True, tag="patched"):
    """The turn's patch tool wrote this file."""

    at: int
    path: bytes
    # The file's ctimes, or 0 where there was no file.
    before: int
    after: int


WriteEvent = Working | Idle | Patched


def usual_mode(modes: Iterable[int]) -> int:
    counts: Counter[int] = Counter()
    for mode, count in Counter(modes).items():
        counts[mode & 0o666] += count
    return max(counts, key=counts.__getitem__, default=0o644)


def changes_between(old: Manifest, new: Manifest, raw_diff: bytes) -> list[PathChange]:
    """`raw_diff` is what `git diff-tree -r -z` says of the two trees."""
    changes: dict[bytes, PathChange] = {}
    for path, (old_mode, new_mode, old_blob, new_blob, _) in raw_records(raw_diff):
        changes[path] = PathChange(
            path, _version(old, path, old_mode, old_blob), _version(new, path, new_mode, new_blob)
        )
    for path, mode in (old.odd_modes | new.odd_modes).items():
        before, after = (Version(None, side.mode_of(path, mode)) for side in (old, new))
        if before != after:
            changes.setdefault(path, PathChange(path, before, after))
    return [changes[path] for path in sorted(changes)]


def raw_records(raw_diff: bytes) -> Iterator[tuple[bytes, list[bytes]]]:
    """Each path, with its two modes, two object names and status letter."""
    fields = raw_diff.split(b"\0")
    for record, path in zip(fields[::2], fields[1::2], strict=False):
        yield path, record[1:].split()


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


def readable_paths(paths: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(path.decode(errors="backslashreplace") for path in paths)


def work_event(working: bool, at: int) -> WriteEvent:
    return Working(at) if working else Idle(at)


def ctime_upper_bound(ctime: int) -> int:
    """The latest time that a ctime may stand for. Some file systems round to two seconds."""
    return ctime if ctime % 10**9 else ctime + 2 * 10**9


def working_spans(log: Iterable[WriteEvent]) -> Iterator[tuple[int, int]]:
    start = heartbeat = 0
    for event in log:
        if isinstance(event, Working):
            start, heartbeat = start or event.at, event.at
        elif isinstance(event, Idle) and start:
            yield start, event.at
            start = 0
    if start:  # The turn is still at work, or it was killed.
        yield start, heartbeat + HEARTBEAT_TIMEOUT


class Authorship:
    """Tells a turn's own changes from those that the user or another thread made while it ran.

    A checkpoint does not know who wrote a file. But a file says when it was last written (its
    ctime), and each turn logs when it was able to write.
    """

    def __init__(
        self, own: Sequence[WriteEvent], others: list[list[WriteEvent]], ended: int
    ) -> None:
        """`own` begins with the time of the turn's first checkpoint."""
        self._turn = (own[0].at, ended)
        self._own_spans = _Spans([own], own[0].at)
        self._their_spans = _Spans(others, own[0].at)
        self._patched_by_them = {patch.path for log in others for patch in self._patches_in(log)}
        self._patches: defaultdict[bytes, list[Patched]] = defaultdict(list)
        for patch in self._patches_in(own):
            self._patches[patch.path].append(patch)

    def is_shared(self, path: bytes, ctime: int) -> bool:
        """Whether somebody else may have written the file during the turn."""
        patches = self._patches.get(path, [])
        writes = {ctime, *(each.before for each in patches)} - {each.after for each in patches}
        return path in self._patched_by_them or any(map(self._is_doubtful, writes))

    def _is_doubtful(self, ctime: int) -> bool:
        # Outside the turn lie earlier writes, deletions (0), and the times of a clock that is off.
        if not self._turn[0] < ctime <= self._turn[1]:
            return False
        return ctime in self._their_spans or ctime not in self._own_spans

    def _patches_in(self, log: Iterable[WriteEvent]) -> list[Patched]:
        began, ended = self._turn
        return [event for event in log if isinstance(event, Patched) and began <= event.at <= ended]


def _version(side: Manifest, path: bytes, mode: bytes, blob: bytes) -> Version | None:
    return Version(blob, side.mode_of(path, int(mode, 8))) if int(mode, 8) else None


class _Spans:
    def __init__(self, logs: Iterable[Sequence[WriteEvent]], since: int) -> None:
        spans = sorted(span for log in logs for span in working_spans(log) if span[1] > since)
        self._starts = [start for start, _ in spans]
        self._furthest_ends = list(accumulate((end for _, end in spans), max))

    def __contains__(self, ctime: int) -> bool:
        begun = bisect_right(self._starts, ctime_upper_bound(ctime) + _SLACK)
        return begun > 0 and ctime - _SLACK <= self._furthest_ends[begun - 1]
