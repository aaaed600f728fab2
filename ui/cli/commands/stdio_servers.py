"""`triode acp` and `triode mcp-server`, which speak a protocol on standard input and output."""

from collections.abc import Awaitable, Callable

import click
import trio

from triode.actors.system.streams import Lines, StandardInput, StandardOutput
from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.base import Transport
from triode.pipeline.signals import ENDING_SIGNALS
from triode.ui.cli.caller import current_caller, server_caller
from triode.ui.cli.options import agent_options, serving_options


@click.command()
@click.option("--login", is_flag=True, help="Run `triode login` instead. Editors pass this.")
@serving_options
def acp(login: bool) -> None:
    """Be the agent of an editor, such as Zed or a JetBrains IDE.

    It speaks the Agent Client Protocol on standard input and output.
    """
    if login:
        from triode.ui.cli.commands.login import login as login_command

        click.get_current_context().invoke(login_command, provider_id=None)
        return
    from triode.ui.acp.methods import serve

    trio.run(_serve_on_stdio, serve, server_caller())


@click.command()
@agent_options
def mcp_server() -> None:
    """Offer triode to other agents as an MCP server.

    It speaks on standard input and output.
    """
    from triode.ui.mcp_server import serve_mcp

    trio.run(_serve_on_stdio, serve_mcp, current_caller())


async def _serve_on_stdio(
    serve: Callable[[Caller, Transport], Awaitable[None]], caller: Caller
) -> None:
    """Serves until the input ends or a signal comes, then interrupts and records running turns."""
    with trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            await serve(caller, Lines(StandardInput(), StandardOutput(1)))
            nursery.cancel_scope.cancel()
