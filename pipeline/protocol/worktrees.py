"""Worktrees, in which threads work apart from the user's files. All of this is ours."""

from triode.pipeline.protocol.base import Request, WireStruct
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.requests import Page, SessionRequest


class Worktree(WireStruct):
    name: str
    branch: str
    root: str
    cwd: str  # A thread works in the worktree by taking this as its own.
    source_cwd: str  # The folder that `cwd` is a copy of.
    left_out: tuple[str, ...] = ()  # Ignored files that were too large to copy, or unreadable.


class WorktreeCreate(Request[Worktree]):
    """Copies the project around `cwd`. Without a name, it makes a free one from `hint`."""

    method = "worktree/create"
    cwd: str | None = None
    name: str | None = None
    hint: str = ""


class WorktreeList(Request[Page[Worktree]]):
    """Those of the repository around `cwd`, oldest first."""

    method = "worktree/list"
    cwd: str | None = None


class WorktreeChanges(WireStruct):
    """The work that has yet to be merged."""

    files: tuple[ChangedFile, ...]
    # Each has its reason as the note, and as the hunks any lines between conflict markers.
    conflicts: tuple[ChangedFile, ...]
    added: int
    removed: int


class WorktreeRead(Request[WorktreeChanges]):
    method = "worktree/read"
    name: str
    cwd: str | None = None


class Merged(WireStruct):
    paths: tuple[str, ...]
    marked: tuple[str, ...]  # Those of them that now hold conflict markers.
    left: dict[str, str]  # By path, why it was not merged.
    ignored: tuple[str, ...] = ()  # Files that changed in the worktree, but that git ignores.


class WorktreeMerge(SessionRequest[Merged]):
    """Merges as a turn that asks no model, so `thread/undo` takes it back.

    The thread must be in the checkout that the worktree was copied from. Unless `with_conflicts`,
    a conflict is an error and nothing changes.
    """

    method = "worktree/merge"
    name: str
    with_conflicts: bool = False


class Removed(WireStruct):
    kept_branch: str | None  # It has commits that no other branch has.
    losses: tuple[str, ...] = ()  # In a dry run, each kind of work that would be lost, in words.


class WorktreeRemove(Request[Removed]):
    """Refuses while a thread is open in it and, unless forced, if work would be lost."""

    method = "worktree/remove"
    name: str
    cwd: str | None = None
    force: bool = False
    dry_run: bool = False
