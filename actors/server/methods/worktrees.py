"""Requests that make, list, read and remove worktrees. A thread's session does the merging."""

from pathlib import Path

from triode.actors.server.connection import Connection, Handlers
from triode.actors.server.methods.diffs import fit_to_show
from triode.actors.worktrees.named import NamedWorktrees, described
from triode.actors.worktrees.use import unused
from triode.pipeline.diffs import changed_files
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.patch import diff_stats
from triode.pipeline.protocol import worktrees
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.requests import Page

_SAME_LINES = "both have changed the same lines"


async def create(connection: Connection, request: worktrees.WorktreeCreate) -> worktrees.Worktree:
    connection.require_local("A worktree", request.cwd)
    named = NamedWorktrees(connection.settings(request.cwd))
    return described(await named.create(request.name, request.hint))


async def list_all(
    connection: Connection, request: worktrees.WorktreeList
) -> Page[worktrees.Worktree]:
    return Page(tuple(map(described, NamedWorktrees(connection.settings(request.cwd)).all())))


async def read(
    connection: Connection, request: worktrees.WorktreeRead
) -> worktrees.WorktreeChanges:
    named = NamedWorktrees(settings := connection.settings(request.cwd))
    async with named.planning(named.named(request.name)) as merge:
        diff = await merge.diff()
    reasons = dict.fromkeys(merge.marked, _SAME_LINES) | merge.left
    conflicts = [
        ChangedFile(valid_unicode(path), hunks=merge.marked.get(path, ""), note=reason)
        for path, reason in sorted(reasons.items())
    ]
    shown = [await fit_to_show(files, settings) for files in (changed_files(diff), conflicts)]
    return worktrees.WorktreeChanges(shown[0], shown[1], *diff_stats(diff))


async def remove(connection: Connection, request: worktrees.WorktreeRemove) -> worktrees.Removed:
    named = NamedWorktrees(connection.settings(request.cwd))
    worktree = named.named(request.name)
    if request.dry_run:
        return worktrees.Removed(None, await named.losses(worktree))
    for loaded in list(connection.threads.loaded.values()):
        if not loaded.in_use and Path(loaded.describe().cwd).is_relative_to(worktree.root):
            await loaded.unload()
    with unused(worktree.folder):
        return worktrees.Removed(await named.remove(worktree, request.force))


HANDLERS: Handlers = {
    worktrees.WorktreeCreate: create,
    worktrees.WorktreeList: list_all,
    worktrees.WorktreeRead: read,
    worktrees.WorktreeRemove: remove,
}
