"""`triode threads`: stored conversations."""

from collections.abc import Callable
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

import click
import msgspec
from msgspec.structs import replace

from triode.actors.server.client import Client
from triode.actors.storage.prompt_history import History
from triode.actors.system.interpreter import typed_text
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.base import Request, Result
from triode.pipeline.protocol.diffs import ThreadDiffsPart
from triode.pipeline.protocol.extensions import ThreadExport
from triode.pipeline.protocol.items import CommandExecution, ContextCompaction, UserMessage
from triode.pipeline.protocol.threads import Thread, Turn
from triode.pipeline.text import spelled_out
from triode.pipeline.worktrees import kept_work_text
from triode.ui.cli.caller import current_caller
from triode.ui.cli.client import with_client
from triode.ui.cli.options import config_options, together
from triode.ui.cli.printing import echo, echo_table
from triode.ui.cli.reverting import exit_after_reverting, reverting_options
from triode.ui.text import one_line
from triode.ui.threads import find_thread, other_folders

_thread = together(click.argument("thread", type=typed_text), config_options)
_listing = together(
    click.option("--archived", is_flag=True, help="Archived threads instead."),
    click.option(
        "-n", "--limit", type=click.IntRange(1, 1000), default=25, metavar="N", help="At most (25)."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON Lines."),
    config_options,
)


@click.group(invoke_without_command=True)
@config_options
@click.pass_context
def command(ctx: click.Context) -> None:
    """List, search, name, fork, rewind, export and remove threads.

    THREAD is an id, a name, or `last` for this folder's latest.
    """
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_)


@command.command("list")
@click.option("--all", "anywhere", is_flag=True, help="Of every folder, not only this one.")
@_listing
def list_(anywhere: bool, archived: bool, limit: int, as_json: bool) -> None:
    """List this folder's threads, latest first."""
    _list("", anywhere, archived, limit, as_json)


@command.command()
@click.argument("words", nargs=-1, required=True, type=typed_text)
@_listing
def search(words: tuple[str, ...], archived: bool, limit: int, as_json: bool) -> None:
    """Find threads of any folder by their words.

    A thread is listed if its name, prompts or answers hold all of them.
    """
    _list(" ".join(words), True, archived, limit, as_json)


@command.command()
@_thread
def turns(thread: str) -> None:
    """List a thread's turns by number."""
    rows = []
    for number, turn in enumerate(_read(thread).turns, 1):
        rows.append((str(number), turn.status, one_line(_prompt_of(turn), 80)))
    echo_table(("turn", "status", "prompt"), rows, numeric=range(1))


@command.command()
@_thread
@click.argument("new_name", type=typed_text)
def name(thread: str, new_name: str) -> None:
    """Give a thread a name."""
    _call_for_thread(thread, lambda found: requests.ThreadNameSet(found, new_name))


@command.command()
@_thread
def fork(thread: str) -> None:
    """Copy a thread, and print the copy's id."""
    opened = _call_for_thread(
        thread, lambda found: requests.ThreadFork(thread_id=found, exclude_turns=True)
    )
    echo(opened.thread.id)


@command.command()
@_thread
@click.argument("turn", type=click.IntRange(min=1))
@click.option(
    "--only", type=click.Choice(["conversation", "files"]), help="Leave the other as it is."
)
@reverting_options
def rewind(
    thread: str, turn: int, only: Literal["conversation", "files"] | None, **flags: Any
) -> None:
    """Take the conversation and the files back to before a turn.

    TURN is a number from `triode threads turns`.
    """
    found = _read(thread)
    if turn > len(found.turns):
        raise TriodeError(f"the thread has no turn {turn}; `triode threads turns` lists them")
    request = requests.ThreadRevert(found.id, found.turns[turn - 1].id, only or "both")

    async def revert(
        client: Client, options: requests.UndoOptions
    ) -> requests.FilesReverted | None:
        return (await client.call(replace(request, options=options))).files

    exit_after_reverting(revert, requests.UndoOptions(**flags), "undo")


@command.command()
@_thread
@click.option("--patches", is_flag=True, help="A series for `git am --keep-cr`, not Markdown.")
@click.option("-o", "--output", type=click.File("wb", lazy=True), default="-", help="Write here.")
def export(thread: str, patches: bool, output: Any) -> None:
    """Print a thread as Markdown, or its edits as patches."""
    from triode.ui.export import as_markdown, as_patches

    def write(text: str) -> None:
        output.write((spelled_out(text) if output.isatty() else text).encode())

    async def write_patches(client: Client, cwd: Path) -> list[str]:
        found, missing = await find_thread(client, thread, cwd, False), list[str]()
        turns = (await client.call(requests.ThreadDiffsList(found))).data
        for turn, email in zip(turns, as_patches(turns), strict=True):
            write(email if turn is turns[0] else f"\n{email}")
            for number in count():
                part = await client.call(ThreadDiffsPart(found, turn.turn_id, number))
                write(part.diff)
                missing += (f"{path}: {reason}" for path, reason in part.missing.items())
                if not part.has_more:
                    break
        write("")  # The file is made even if there are no patches.
        return missing

    if not patches:
        write(as_markdown(_call_for_thread(thread, ThreadExport)))
    elif missing := with_client(write_patches):
        raise TriodeError("\n".join(["The patches lack these files:", *missing]))


@command.command()
@_thread
def archive(thread: str) -> None:
    """Put a thread out of the way."""
    _call_for_thread(thread, requests.ThreadArchive)


@command.command()
@_thread
def unarchive(thread: str) -> None:
    """Bring an archived thread back."""
    _call_for_thread(thread, requests.ThreadUnarchive, archived=True)


@command.command()
@_thread
def delete(thread: str) -> None:
    """Remove a thread for good.

    Its traces, prompts and checkpoints go with it. Its forks stay whole, and so do its
    sub-agents' patches that are not in your files.
    """

    async def ask(client: Client, cwd: Path) -> str:
        found = await find_thread(client, thread, cwd)
        if kept := (await client.call(requests.ThreadDelete(found))).kept:
            echo(kept_work_text(kept))
        return found

    deleted = with_client(ask)
    if (caller := current_caller()).is_remote:  # The server cannot reach this machine's history.
        History(caller.home).erase(lambda entry: entry.thread == deleted)


def _call_for_thread(
    thread: str, request: Callable[[str], Request[Result]], archived: bool = False
) -> Result:
    async def ask(client: Client, cwd: Path) -> Result:
        return await client.call(request(await find_thread(client, thread, cwd, archived)))

    return with_client(ask)


def _prompt_of(turn: Turn) -> str:
    for item in turn.items:
        match item:
            case UserMessage():
                return item.text
            case CommandExecution(source="userShell"):
                return f"!{item.script}"
    only_compacts = turn.items and all(isinstance(item, ContextCompaction) for item in turn.items)
    return "/compact" if only_compacts else "(no prompt)"


def _read(thread: str) -> Thread:
    return _call_for_thread(
        thread, lambda found: requests.ThreadRead(found, include_turns=True)
    ).thread


def _list(words: str, anywhere: bool, archived: bool, limit: int, as_json: bool) -> None:
    async def ask(client: Client, cwd: Path) -> tuple[tuple[Thread, ...], str]:
        query = requests.ThreadList(
            cwd=() if anywhere else str(cwd),
            or_in_worktrees=True,
            or_renamed=True,
            search_term=words,
            archived=archived,
            source_kinds=requests.ALL_SOURCES,
            sort_key="updated_at",
            limit=limit,
        )
        found = (await client.call(query)).data
        return found, "" if found or anywhere or as_json else await other_folders(client, archived)

    found, elsewhere = with_client(ask)
    if as_json:
        click.echo(msgspec.json.Encoder().encode_lines(found), nl=False)
    elif not found:
        click.echo("No threads." if anywhere else f"No threads here.{elsewhere}", err=True)
    else:
        echo_table(("id", "updated", "title"), [_row(thread, anywhere) for thread in found])


def _row(thread: Thread, with_folder: bool) -> tuple[str, ...]:
    title = one_line(thread.title, 60)
    updated = f"{datetime.fromtimestamp(thread.updated_at):%Y-%m-%d %H:%M}"
    return thread.id, updated, f"{title}  ({one_line(thread.cwd, 60)})" if with_folder else title
