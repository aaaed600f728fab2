"""`triode acp`: triode as an editor's agent."""

import click
import trio

from triode.ui.acp.methods import serve
from triode.ui.cli.launch import server_caller
from triode.ui.cli.options import serving_options
from triode.ui.cli.stdio import serve_on_stdio


@click.command()
@serving_options
def command() -> None:
    """Be the agent of an editor, such as Zed or a JetBrains IDE.

    It speaks the Agent Client Protocol on standard input and output.
    """
    trio.run(serve_on_stdio, serve, server_caller())
