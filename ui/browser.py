"""Opens an address in the user's web browser."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL

import trio


async def open_browser(url: str, env: Mapping[str, str]) -> None:
    """Does nothing where there is no browser. Cancelling this leaves the browser open.

    `webbrowser` runs in a process of its own, since it may wait for the browser, and finds it by
    the variables. Without `TERM` it does not choose a text browser, which would take the terminal.
    """
    with suppress(OSError):
        process = await trio.lowlevel.open_process(
            [sys.executable, "-I", "-m", "webbrowser", "-t", url],
            env={name: value for name, value in env.items() if name != "TERM"},
            cwd="/",
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        await process.wait()
