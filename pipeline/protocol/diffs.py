"""The net change of a working tree or of a thread, file by file, and what a review does with it.

All of this is ours.
"""

from typing import Literal

from triode.pipeline.protocol.base import Empty, Request, WireStruct
from triode.pipeline.protocol.requests import SessionRequest, ThreadRequest


class ChangedFile(WireStruct):
    path: str  # From the workspace's root.
    kind: Literal["add", "delete", "update"] = "update"
    hunks: str = ""  # In the unified format.
    old_path: str | None = None  # Set if it was moved.
    note: str | None = None  # What the hunks cannot show, such as that the file is binary.
    version: str = ""  # In a working tree's diff: it differs once either side has changed.


class Diff(WireStruct):
    files: tuple[ChangedFile, ...]
    left_out: int = 0  # How many more files changed than one diff may hold.
    root: str = ""  # The workspace's, if there are files.


class WorkingTreeDiffRead(Request[Diff]):
    """All that differs from the last commit, with untracked files. Empty outside a repository."""

    method = "git/diff/read"
    cwd: str
    thread_id: str | None = None  # If it is on another machine, its folder there is meant.


class ThreadDiffRead(ThreadRequest[Diff]):
    """The turns' diffs as one. A file that someone else changed between them is listed again."""

    method = "thread/diff/read"


class DiffPart(WireStruct):
    diff: str
    missing: dict[str, str] = {}  # Why each of these paths is not in it.
    has_more: bool = False


class ThreadDiffsPart(ThreadRequest[DiffPart]):
    """What `thread/diffs/list` leaves out of a turn's diff, in parts that are numbered from 0."""

    method = "thread/diffs/part"
    turn_id: str
    part: int


class ShownFile(WireStruct):
    """A file of `git/diff/read`. A request that names it is refused if it has changed since."""

    path: str
    version: str


class FileRevert(SessionRequest[Empty]):
    """Takes a file, or one hunk of it, back to the last commit. Git's index stays as it is.

    It is a turn of the thread, so undo brings the change back.
    """

    method = "thread/file/revert"
    file: ShownFile
    hunk: str | None = None  # Its header, such as "@@ -1,3 +1,4 @@".


class Committed(WireStruct):
    commit: str


class CommitCreate(Request[Committed]):
    """Commits these files and no others, with the user's own git, hooks and signature."""

    method = "git/commit/create"
    cwd: str
    message: str
    files: tuple[ShownFile, ...]
    thread_id: str | None = None  # If it is on another machine, its folder there is meant.
