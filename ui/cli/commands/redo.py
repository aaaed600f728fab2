"""`triode redo`."""

import click

from triode.pipeline.protocol.requests import ThreadRedo
from triode.ui.cli.client import move_files
from triode.ui.cli.options import config_options


@click.command()
@click.argument("thread", required=False)
@config_options
def command(thread: str | None) -> None:
    """Bring back what `triode undo` took back.

    THREAD is an id or a name; the default is this folder's latest.
    """
    move_files(ThreadRedo, thread)
