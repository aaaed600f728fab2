"""`triode undo` and `triode redo`."""

from pathlib import Path

import click

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import FilesReverted, ThreadRedo, ThreadUndo
from triode.ui.cli.client import exit_with_report, with_client
from triode.ui.cli.options import config_options
from triode.ui.threads import find_thread


@click.command()
@click.argument("thread", required=False)
@config_options
def undo(thread: str | None) -> None:
    """Take back the last turn's file changes.

    THREAD is an id or a name; the default is this folder's latest. Your later edits stay, and a
    conflict exits 1.
    """
    _restore_files(ThreadUndo, thread)


@click.command()
@click.argument("thread", required=False)
@config_options
def redo(thread: str | None) -> None:
    """Bring back what `triode undo` took back.

    THREAD is an id or a name; the default is this folder's latest.
    """
    _restore_files(ThreadRedo, thread)


def _restore_files(kind: type[ThreadUndo] | type[ThreadRedo], thread: str | None) -> None:
    async def ask(client: Client, cwd: Path) -> FilesReverted:
        found = await find_thread(client, thread, cwd, or_above=True)
        try:
            return await client.call(kind(found))
        except TriodeError as error:
            if thread:
                raise
            command = "undo" if kind is ThreadUndo else "redo"
            raise TriodeError(
                f"{error}\nThat is this folder's latest thread, {found}. "
                f"`triode {command} THREAD` takes another; `triode threads` lists them."
            ) from None

    exit_with_report(with_client(ask))
