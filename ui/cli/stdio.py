"""Runs a front end that speaks a protocol on standard input and output."""

import signal
from collections.abc import Awaitable, Callable

import trio

from triode.actors.system.streams import Lines, StandardInput, StandardOutput
from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.base import Transport


async def serve_on_stdio(
    serve: Callable[[Caller, Transport], Awaitable[None]], caller: Caller
) -> None:
    """Until its input ends or a signal comes. Running turns are then interrupted and recorded."""
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            await serve(caller, Lines(StandardInput(), StandardOutput(1)))
            nursery.cancel_scope.cancel()
