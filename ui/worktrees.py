"""What the front ends do and say about worktrees."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import PurePath

import trio

from triode.actors.server.client import Client, Event
from triode.pipeline.output import clip
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.worktrees import (
    Merged,
    Removed,
    Worktree,
    WorktreeChanges,
    WorktreeRemove,
)
from triode.pipeline.text import spelled_line, spelled_out
from triode.pipeline.worktrees import some_of

_CONFLICT_BYTES = 2000


@asynccontextmanager
async def receiving(client: Client, take: Callable[[Event], object]) -> AsyncIterator[None]:
    """Reads events during the block, since a client that does not holds up its threads."""

    async def receive() -> None:
        while True:
            for event in await client.receive():
                take(event)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(receive)
        yield
        nursery.cancel_scope.cancel()


def worktree_at(cwd: str, home: PurePath) -> str | None:
    """The name of the worktree that holds this folder. `home` is triode's."""
    with suppress(ValueError, IndexError):
        return PurePath(cwd).relative_to(home / "worktrees").parts[1]
    return None


def left_out_warning(worktree: Worktree) -> str | None:
    if not (paths := worktree.left_out):
        return None
    names = spelled_line(some_of(paths))
    return f"Not copied to {worktree.name}, as unreadable or as large and ignored by git: {names}."


def lines_text(files: int, added: int, removed: int) -> str:
    if not files:
        return "nothing to merge"
    return f"{files:,} file{'s' * (files != 1)} (+{added} -{removed})"


def size_text(changes: WorktreeChanges) -> str:
    conflicts = f", {len(changes.conflicts):,} in conflict" * bool(changes.conflicts)
    return lines_text(len(changes.files), changes.added, changes.removed) + conflicts


def conflict_lines(changes: WorktreeChanges) -> list[str]:
    lines = []
    for file in changes.conflicts:
        lines.append(f"conflict  {spelled_line(file.path)} ({spelled_line(file.note or '')})")
        lines += (f"  {x}" for x in spelled_out(clip(file.hunks, _CONFLICT_BYTES)).splitlines())
    return lines


def merged_lines(merged: Merged) -> list[str]:
    done = (f"{'conflict' if p in merged.marked else 'merged':9} {p}" for p in merged.paths)
    left = (f"left      {path} ({reason})" for path, reason in merged.left.items())
    ignored = f"left      {some_of(merged.ignored)} (changed there, but ignored by git)"
    return [*map(spelled_line, (*done, *left, *[ignored] * bool(merged.ignored)))]


async def nothing_to_merge(client: Client, name: str, cwd: str | None = None) -> str:
    """It may still hold work that no merge takes."""
    losses = (await client.call(WorktreeRemove(name, cwd, dry_run=True))).losses
    return spelled_line(
        " ".join([f"{name} has nothing to merge.", *map("It has {}.".format, losses)])
    )


def removed_text(name: str, removed: Removed) -> str:
    kept = removed.kept_branch
    return f"Removed {name}." + f" The branch {kept} keeps its commits." * bool(kept)


def diff_text(changes: WorktreeChanges) -> str:
    """For a person to read. It is redacted, so it may not apply."""
    return "\n".join(map(_file_text, changes.files))


def _file_text(file: ChangedFile) -> str:
    old = "/dev/null" if file.kind == "add" else f"a/{file.old_path or file.path}"
    new = "/dev/null" if file.kind == "delete" else f"b/{file.path}"
    body = spelled_out(file.hunks.removesuffix("\n")) or f"({file.note or 'no lines changed'})"
    return f"--- {spelled_line(old)}\n+++ {spelled_line(new)}\n{body}"
