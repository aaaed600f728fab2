"""`triode undo` and `triode redo`."""

from typing import Any

import click

from triode.actors.server.client import Client
from triode.actors.undo.store import UndoStore
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import (
    FilesReverted,
    ThreadRead,
    ThreadRedo,
    ThreadUndo,
    UndoOptions,
)
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options
from triode.ui.cli.reverting import exit_after_reverting, reverting_options
from triode.ui.reverting import Verb
from triode.ui.threads import find_thread

_turn = click.option(
    "--turn", metavar="TURN", help="Take this turn, by its id or its number, and not the last."
)


@click.command()
@click.argument("thread", required=False)
@_turn
@reverting_options
@config_options
def undo(thread: str | None, turn: str | None, **flags: Any) -> None:
    """Take back the last turn's file changes.

    THREAD is an id or a name; the default is this folder's latest. Your own changes stay. If
    anything is left, it exits with 1.
    """
    _revert(ThreadUndo, "undo", thread, turn, UndoOptions(**flags))


@click.command()
@click.argument("thread", required=False)
@_turn
@reverting_options
@config_options
def redo(thread: str | None, turn: str | None, **flags: Any) -> None:
    """Bring back what `triode undo` took back.

    THREAD is an id or a name; the default is this folder's latest.
    """
    _revert(ThreadRedo, "redo", thread, turn, UndoOptions(**flags))


def _revert(
    kind: type[ThreadUndo] | type[ThreadRedo],
    verb: Verb,
    thread: str | None,
    turn: str | None,
    options: UndoOptions,
) -> None:
    async def revert(client: Client, options: UndoOptions) -> FilesReverted:
        found = await _find_thread(client, thread)
        try:
            return await client.call(kind(found, await _turn_id(client, found, turn), options))
        except TriodeError as error:
            if thread:
                raise
            raise TriodeError(
                f"{error}\nThat is this folder's latest thread, {found}. "
                f"For another, run `triode {verb} THREAD`; `triode threads list --all` has the ids."
            ) from None

    exit_after_reverting(revert, options, verb)


async def _find_thread(client: Client, thread: str | None) -> str:
    caller = current_caller()
    try:
        return await find_thread(client, thread, caller.cwd, or_above=True)
    except TriodeError:
        # The folder may have had another name when the thread ran in it.
        if thread or not (found := UndoStore(caller.home).last_thread(caller.cwd)):
            raise
        return found


async def _turn_id(client: Client, thread_id: str, turn: str | None) -> str | None:
    if not (turn and turn.isdecimal()):
        return turn
    turns = (await client.call(ThreadRead(thread_id, include_turns=True))).thread.turns
    if not 1 <= int(turn) <= len(turns):
        raise TriodeError(f"the thread has no turn {turn}; `triode threads turns` lists them")
    return turns[int(turn) - 1].id
