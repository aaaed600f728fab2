"""`triode executor`, which ssh starts on the machine where a thread's commands run."""

import signal
from functools import partial

import click
import trio

from triode.actors.server.executor import serve_executor
from triode.actors.system.channels import first_of
from triode.actors.system.streams import StandardInput, StandardOutput
from triode.ui.cli.caller import server_caller


@click.command(hidden=True)
@click.option("--thread", "thread_id", required=True, help="The id of the thread that it serves.")
@click.option("--timeout", type=float, required=True, help="Seconds of silence that end it.")
def command(thread_id: str, timeout: float) -> None:
    """Serve a thread of another machine, over ssh. triode starts this itself."""
    streams = StandardInput(), StandardOutput(1)
    serve = partial(serve_executor, server_caller(), thread_id, *streams, timeout)

    async def until_signal() -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            await first_of(serve, partial(anext, signals))

    trio.run(until_signal)
