"""Keeps a thread to one executor on a machine.

A connection can break at one end only. The session then connects again while its old executor is
still waiting for a heartbeat, and that one's commands would write on during the next turn or undo.

So an executor holds the lock of a file that is named for its thread. A newer one adds a byte to
the file, which tells the holder to end. A signal would not do, since machines may share a home.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import trio

from triode.actors.system import lock
from triode.actors.system.channels import first_of
from triode.actors.system.files import open_private, private_folder
from triode.pipeline.errors import TriodeError

_POLL_SECONDS = 0.2


async def take_over(
    home: Path, thread_id: str, seconds: float, serve: Callable[[], Awaitable[object]]
) -> None:
    """Runs `serve` once the thread's older executor has ended, and until a newer one comes."""
    path = private_folder(home / "executors") / quote(thread_id, safe="")
    with trio.move_on_after(seconds) as patience:
        file = await _claim(path)
    if patience.cancelled_caught:
        raise TriodeError("The thread's earlier commands on this machine have not ended yet.")

    async def wait_for_newer() -> None:
        while os.fstat(file.fileno()).st_size == file.tell():  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)

    with file:
        try:
            await first_of(serve, wait_for_newer)
        finally:
            path.unlink(missing_ok=True)


async def _claim(path: Path) -> BinaryIO:
    while True:
        file = open_private(path, "ab")
        file.write(b".")
        file.flush()
        with suppress(BlockingIOError, FileNotFoundError):
            lock(file)
            # The last holder may have removed it since it was opened.
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return file
        file.close()
        await trio.sleep(_POLL_SECONDS)
