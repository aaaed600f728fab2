"""For the commands that only ask the app server something and print the answer."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import trio

from triode.actors.server.client import Client, open_client
from triode.ui.cli.caller import current_caller

Answer = TypeVar("Answer")


def with_client(ask: Callable[[Client, Path], Awaitable[Answer]]) -> Answer:
    """Opens a client of the app server, and calls `ask` with it and the working folder."""
    caller = current_caller()

    async def run() -> Answer:
        async with open_client(caller, "triode") as client:
            return await ask(client, caller.cwd)

    return trio.run(run)
