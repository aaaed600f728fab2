"""`triode undo`."""

import click

from triode.pipeline.protocol.requests import ThreadUndo
from triode.ui.cli.client import move_files
from triode.ui.cli.options import config_options


@click.command()
@click.argument("thread", required=False)
@config_options
def command(thread: str | None) -> None:
    """Take back the last turn's file changes.

    THREAD is an id or a name; the default is this folder's latest. Your later edits stay, and a
    conflict exits 1.
    """
    move_files(ThreadUndo, thread)
