"""For the commands that only ask the app server something and print the answer."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import trio

from triode.actors.server.client import Client, open_client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import FilesReverted, ThreadRedo, ThreadUndo
from triode.pipeline.text import spelled_line
from triode.ui.cli.launch import current_caller
from triode.ui.cli.printing import echo
from triode.ui.threads import find_thread
from triode.ui.wording import unrestored_files

# MERGED ui/cli/asking: For the commands that only ask the app server something and print the answer.
Answer = TypeVar("Answer")


def with_client(ask: Callable[[Client, Path], Awaitable[Answer]]) -> Answer:
    """`ask` is given a client and the working folder."""
    caller = current_caller()

    async def run() -> Answer:
        async with open_client(caller, "triode") as client:
            return await ask(client, caller.cwd)

    return trio.run(run)


# MERGED ui/cli/going_back: What `undo`, `redo` and `threads rewind` have in common.
def move_files(kind: type[ThreadUndo] | type[ThreadRedo], thread: str | None) -> None:
    async def ask(client: Client, cwd: Path) -> FilesReverted:
        found = await find_thread(client, thread, cwd, or_above=True)
        try:
            return await client.call(kind(found))
        except TriodeError as error:
            if thread:
                raise
            command = "undo" if kind is ThreadUndo else "redo"
            raise TriodeError(
                f"{error}\nThat is this folder's latest thread, {found}. "
                f"`triode {command} THREAD` takes another; `triode threads` lists them."
            ) from None

    report(with_client(ask))


def report(files: FilesReverted) -> None:
    lines = [f"restored     {spelled_line(path)}" for path in files.restored]
    lines += (f"{label:12} {path} ({reason})" for label, path, reason in unrestored_files(files))
    echo("\n".join(lines) or "No file needed to change.")
    sys.exit(1 if files.conflicts else 0)
