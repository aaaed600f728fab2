"""For the commands that only ask the app server something and print the answer."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import trio

from triode.actors.server.client import Client, open_client
from triode.pipeline.protocol.requests import FilesReverted
from triode.pipeline.text import spelled_line
from triode.ui.cli.caller import current_caller
from triode.ui.cli.printing import echo
from triode.ui.wording import unrestored_files

Answer = TypeVar("Answer")


def with_client(ask: Callable[[Client, Path], Awaitable[Answer]]) -> Answer:
    """Opens a client of the app server, and calls `ask` with it and the working folder."""
    caller = current_caller()

    async def run() -> Answer:
        async with open_client(caller, "triode") as client:
            return await ask(client, caller.cwd)

    return trio.run(run)


def exit_with_report(files: FilesReverted) -> None:
    """Prints which files were restored, and exits with 1 if there was a conflict."""
    lines = [f"restored     {spelled_line(path)}" for path in files.restored]
    lines += (f"{label:12} {path} ({reason})" for label, path, reason in unrestored_files(files))
    echo("\n".join(lines) or "No file needed to change.")
    sys.exit(1 if files.conflicts else 0)
