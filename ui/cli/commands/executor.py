"""`triode executor`, which ssh starts on the machine where a thread's commands run."""

from functools import partial

import click
import trio

from triode.actors.server.executor import serve_executor
from triode.actors.ssh.takeover import take_over
from triode.actors.system.channels import first_of
from triode.actors.system.streams import StandardInput, StandardOutput
from triode.pipeline.errors import ungrouped
from triode.pipeline.signals import ENDING_SIGNALS
from triode.ui.cli.caller import server_caller


@click.command()
@click.option("--thread", "thread_id", required=True, help="The id of the thread that it serves.")
@click.option("--timeout", type=float, required=True, help="Seconds of silence that end it.")
def command(thread_id: str, timeout: float) -> None:
    """Serve a thread of another machine, for --env.

    triode starts this itself, over ssh.
    """
    caller, streams = server_caller(), (StandardInput(), StandardOutput(1))
    serve = partial(serve_executor, caller, thread_id, *streams, timeout)
    serve_alone = partial(take_over, caller.home, thread_id, timeout, serve)

    async def until_signal() -> None:
        with ungrouped(), trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
            await first_of(serve_alone, partial(anext, signals))

    trio.run(until_signal)
