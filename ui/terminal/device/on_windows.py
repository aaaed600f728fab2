"""The Windows console. urwid reads it in a thread, and passes the keys on through a socket."""

import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import trio
from urwid.display import raw

assert sys.platform == "win32"

import msvcrt

_HANDLES_CTRL_C, _EDITS_LINES, _ECHOES = 1, 2, 4
_SIZE_SECONDS = 0.2


@contextmanager
def console(screen: raw.Screen) -> Iterator[int]:
    """Has every key arrive at once, Ctrl+C too. Yields the socket to read them from."""
    with screen.start():  # Stopping restores the console's modes.
        kernel, mode = ctypes.WinDLL("kernel32"), ctypes.c_ulong()
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(0))
        if kernel.GetConsoleMode(handle, ctypes.byref(mode)):
            kernel.SetConsoleMode(handle, mode.value & ~(_HANDLES_CTRL_C | _EDITS_LINES | _ECHOES))
        source = screen.get_input_descriptors()[-1]
        yield source if isinstance(source, int) else source.fileno()


def receive(source: int, size: int) -> bytes:
    borrowed = socket.socket(fileno=source)
    try:
        return borrowed.recv(size)
    finally:
        borrowed.detach()


async def watch_size(size: Callable[[], tuple[int, int]], on_change: Callable[[], None]) -> None:
    """Windows sends no signal when a window is resized."""
    known = size()
    while True:
        await trio.sleep(_SIZE_SECONDS)
        if known != (known := size()):
            on_change()


async def run_editor(
    editor: str, file: Path, env: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    """It starts in the file's folder, since Windows looks for a program in the working one."""
    shell = os.path.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    line = f'"{shell}" /d /s /c "{editor} "{file}""'
    return await trio.run_process(line, stdin=None, check=False, cwd=file.parent, env=env)
