"""`triode worktree`: lists, compares, merges and removes this repository's worktrees."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import worktrees
from triode.pipeline.protocol.requests import ThreadResume, ThreadSettingsUpdate, ThreadStart
from triode.ui.cli.client import with_client
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo, echo_table
from triode.ui.threads import find_thread
from triode.ui.worktrees import (
    conflict_lines,
    diff_text,
    merged_lines,
    nothing_to_merge,
    receiving,
    removed_text,
    size_text,
)


@click.group(invoke_without_command=True)
@config_options
def command() -> None:
    """List, merge and remove worktrees.

    `--worktree`, `/worktree` and `exec --best-of` make them.
    """
    if click.get_current_context().invoked_subcommand is None:
        click.get_current_context().invoke(list_all)


@command.command("list")
@config_options
def list_all() -> None:
    """List them, with the work that is not merged."""

    async def row(client: Client, worktree: worktrees.Worktree) -> list[str]:
        try:
            work = size_text(await client.call(worktrees.WorktreeRead(worktree.name)))
        except TriodeError as error:
            work = str(error)
        return [worktree.name, work, worktree.cwd]

    async def ask(client: Client, _: Path) -> list[list[str]]:
        return [await row(client, each) for each in await _listed(client)]

    if rows := with_client(ask):
        echo_table(["NAME", "WORK", "FOLDER"], rows)
    else:
        echo("This repository has no worktrees.")


@command.command()
@click.argument("name")
@config_options
def diff(name: str) -> None:
    """Show the work that is not merged."""
    changes = with_client(lambda client, _: client.call(worktrees.WorktreeRead(name)))
    echo(diff_text(changes) or f"{name} has nothing to merge.")


@command.command()
@click.argument("name")
@click.option("--with-conflicts", is_flag=True, help="Merge all that can be, and mark the rest.")
@config_options
def merge(name: str, with_conflicts: bool) -> None:
    """Bring its work into your files.

    `triode undo` takes that back. A conflict is shown and changes nothing. If there is one, the
    exit code is 1.
    """

    async def ask(client: Client, _: Path) -> int:
        changes = await client.call(worktrees.WorktreeRead(name))
        if not (changes.files or changes.conflicts):
            echo(await nothing_to_merge(client, name))
            return 0
        if changes.conflicts and not with_conflicts:
            echo("\n".join(conflict_lines(changes)))
            echo("Nothing was merged. --with-conflicts merges the rest, and marks these.", err=True)
            return 1
        [worktree] = (each for each in await _listed(client) if each.name == name.lower())
        async with receiving(client, lambda _: None):
            thread_id = await _thread_for_merge(client, worktree)
            merged = await client.call(worktrees.WorktreeMerge(thread_id, name, with_conflicts))
        echo("\n".join(merged_lines(merged)))
        if merged.paths:  # Otherwise that would undo an earlier turn.
            echo(f"To take it back: triode undo {thread_id}", err=True)
        return 1 if merged.marked or merged.left else 0

    sys.exit(with_client(ask))


@command.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--force", is_flag=True, help="Also discard work that is not merged.")
@config_options
def remove(names: tuple[str, ...], force: bool) -> None:
    """Remove these, or all that have no work left."""
    if force and not names:
        raise click.UsageError("--force needs the names of the worktrees to discard.")

    async def ask(client: Client, _: Path) -> int:
        refused = False
        for name in names or [each.name for each in await _listed(client)]:
            try:
                echo(
                    removed_text(
                        name, await client.call(worktrees.WorktreeRemove(name, force=force))
                    )
                )
            except TriodeError as error:
                echo(str(error), err=True)
                refused = True
        return 1 if refused and names else 0

    sys.exit(with_client(ask))


async def _thread_for_merge(client: Client, worktree: worktrees.Worktree) -> str:
    """The thread that did the work comes along, so that `resume --last` goes on with it."""
    with suppress(TriodeError):  # It has no thread, or that is open in another process.
        latest = await find_thread(client, None, Path(worktree.cwd))
        opened = await client.call(ThreadResume(thread_id=latest, exclude_turns=True))
        if opened.thread.status.type != "active":
            await client.call(ThreadSettingsUpdate(latest, cwd=worktree.source_cwd))
            return latest
    return (await client.call(ThreadStart(cwd=worktree.source_cwd))).thread.id


async def _listed(client: Client) -> tuple[worktrees.Worktree, ...]:
    return (await client.call(worktrees.WorktreeList())).data
