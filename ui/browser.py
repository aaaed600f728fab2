"""Opens an address in the user's web browser."""

import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL

import trio

_WITH_APP_MODE = (
    *("google-chrome", "chromium", "chromium-browser", "microsoft-edge", "brave-browser"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Microsoft Edge.app/Contents/MacOS/Microsoft Edge",
)


async def open_browser(url: str, env: Mapping[str, str]) -> None:
    """Does nothing where there is no browser. Cancelling this leaves the browser open.

    `webbrowser` runs in a process of its own, since it may wait for the browser, and finds it by
    the variables. Without `TERM` it does not choose a text browser, which would take the terminal.
    """
    await _launch([sys.executable, "-I", "-m", "webbrowser", "-t", url], env)


async def open_window(url: str, env: Mapping[str, str]) -> None:
    """A window with no address bar, where a browser has such a mode and `BROWSER` names none."""
    # On Windows no browser is on PATH, and `which` would look in the workspace.
    names = () if sys.platform == "win32" else _WITH_APP_MODE
    found = (shutil.which(name, path=env.get("PATH")) for name in names)
    program = None if env.get("BROWSER") else next(filter(None, found), None)
    if not (program and await _launch([program, f"--app={url}"], env)):
        await open_browser(url, env)


async def _launch(command: list[str], env: Mapping[str, str]) -> bool:
    with suppress(OSError):
        process = await trio.lowlevel.open_process(
            command,
            env={name: value for name, value in env.items() if name != "TERM"},
            cwd="/",
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        return await process.wait() == 0
    return False
