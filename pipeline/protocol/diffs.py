"""The net change of a working tree or of a thread, file by file. All of this is ours."""

from typing import Literal

from triode.pipeline.protocol.base import Request, WireStruct
from triode.pipeline.protocol.requests import ThreadRequest


class ChangedFile(WireStruct):
    path: str  # From the workspace's root.
    kind: Literal["add", "delete", "update"] = "update"
    hunks: str = ""  # In the unified format.
    old_path: str | None = None  # Set if it was moved.
    note: str | None = None  # What the hunks cannot show, such as that the file is binary.


class Diff(WireStruct):
    files: tuple[ChangedFile, ...]
    left_out: int = 0  # How many more files changed than one diff may hold.


class WorkingTreeDiffRead(Request[Diff]):
    """All that differs from the last commit, with untracked files. Empty outside a repository."""

    method = "git/diff/read"
    cwd: str


class ThreadDiffRead(ThreadRequest[Diff]):
    """The turns' diffs as one. A file that someone else changed between them is listed again."""

    method = "thread/diff/read"
