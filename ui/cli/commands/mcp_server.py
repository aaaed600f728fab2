"""`triode mcp-server`: triode as a tool for other agents."""

import click
import trio

from triode.ui.cli.launch import current_caller
from triode.ui.cli.options import agent_options
from triode.ui.cli.stdio import serve_on_stdio


@click.command()
@agent_options
def command() -> None:
    """Offer triode to other agents as an MCP server.

    It speaks on standard input and output.
    """
    from triode.ui.mcp_server import serve_mcp

    trio.run(serve_on_stdio, serve_mcp, current_caller())
