"""The program that starts a command with a restricted token, and ends with its status.

Such a process cannot make a console, and must not share the user's. So it inherits that of this
program, which is not confined, and so runs with triode's variables and outside the workspace.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

assert sys.platform == "win32"

import win32api
import win32con
import win32event
import win32process

from triode.actors.windows.processes import command_line, with_system_variables
from triode.actors.windows.security import restricted_token

_FOLDER, _SIDS, _VARIABLE = "TRIODE_LAUNCH_FOLDER", "TRIODE_LAUNCH_SIDS", "TRIODE_LAUNCH_SET_"


def launch_variables(env: Mapping[str, str], cwd: Path, sids: Iterable[str]) -> dict[str, str]:
    """This program's variables, for a command that is to have these."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(_VARIABLE)}
    passed = {f"{_VARIABLE}{name}": value for name, value in with_system_variables(env).items()}
    return own | passed | {_FOLDER: str(cwd), _SIDS: " ".join(sids)}


def _run(argv: list[str]) -> int:
    passed = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE))
    env = {name.removeprefix(_VARIABLE): value for name, value in passed}
    startup = win32process.STARTUPINFO()
    startup.dwFlags = win32con.STARTF_USESTDHANDLES
    startup.lpDesktop = r"WinSta0\Default"  # Without it, PowerShell may fail to start.
    streams = (win32api.STD_INPUT_HANDLE, win32api.STD_OUTPUT_HANDLE, win32api.STD_ERROR_HANDLE)
    startup.hStdInput, startup.hStdOutput, startup.hStdError = map(win32api.GetStdHandle, streams)
    token, flags = restricted_token(os.environ[_SIDS].split()), win32con.CREATE_UNICODE_ENVIRONMENT
    process, *_ = win32process.CreateProcessAsUser(
        token, *command_line(argv), None, None, True, flags, env, os.environ[_FOLDER], startup
    )
    win32event.WaitForSingleObject(process, win32event.INFINITE)
    return int(win32process.GetExitCodeProcess(process))


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command.
    try:
        status = _run(sys.argv[1:])
    except (OSError, win32api.error) as error:
        print(f"{sys.argv[1]} could not be started: {error.strerror}", file=sys.stderr, flush=True)
        status = 127
    ctypes.WinDLL("kernel32").ExitProcess(ctypes.c_uint32(status))  # All of its 32 bits.


if __name__ == "__main__":
    main()
