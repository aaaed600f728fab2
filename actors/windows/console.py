"""Makes this process's standard streams behave as they do on Unix."""

import ctypes
import os
import sys

assert sys.platform == "win32"

import msvcrt

_READS_ESCAPE_CODES = 4


def prepare_streams() -> None:
    kernel, mode = ctypes.WinDLL("kernel32"), ctypes.c_ulong()
    for fd in filter(os.isatty, (0, 1, 2)):
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(fd))
        is_console = kernel.GetConsoleMode(handle, ctypes.byref(mode))
        if is_console and fd:
            kernel.SetConsoleMode(handle, mode.value | _READS_ESCAPE_CODES)
        elif not (is_console or fd):  # `isatty` is true of NUL too, where nobody would answer.
            empty, other_end = os.pipe()
            os.dup2(empty, 0)
            os.close(empty)
            os.close(other_end)
