"""Lets `triode exec` skip its imports while a daemon runs, on Linux.

Imports are most of the time before the first request. So the daemon keeps a copy of itself that has
made them already (fork_server.py). The command sends it its arguments, variables, folder and
standard streams, and a fork of that copy runs the ordinary `exec` with them, as a client of the
daemon. The command only passes signals on and waits for the exit code.

Until the fork has accepted, the command can still run by itself, and does so at any obstacle.
"""

import marshal
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False  # Importing `typing` would slow every command's start.
if TYPE_CHECKING:
    from socket import socket as Socket

# What the command first sends to the daemon, which then passes the connection to the fork server.
GREETING = b"HANDOVER\r\n\r\n"
READY, ACCEPTED = b"?", b"!"
_PATIENCE_SECONDS = 2
STREAMS = (0, 1, 2)
# With these, `exec` does not use the daemon, or may read the terminal, which needs job control.
_OWN_FLAGS = ("--no-daemon", "--remote", "--choose", "-")
_OWN_FILES = ("/dev/", "/proc/")  # Such as the /dev/fd/63 of `<(...)`, which the fork lacks.


def hand_over(arguments: list[str]) -> int | None:
    """The exit code, or None if this process has to run the command itself."""
    home = os.environ.get("TRIODE_HOME") or os.path.expanduser("~/.triode")
    path = os.path.join(home, "server", "socket")
    if not (sys.platform == "linux" and _suits_fork(arguments) and os.path.exists(path)):
        return None
    import socket

    with socket.socket(socket.AF_UNIX) as fork:
        return _wait_for_exit(fork) if _is_accepted(fork, path, arguments) else None


def _suits_fork(arguments: list[str]) -> bool:
    return arguments[:1] in (["exec"], ["e"]) and not any(
        word.partition("=")[0] in _OWN_FLAGS or any(folder in word for folder in _OWN_FILES)
        for word in arguments
    )


def identity() -> tuple[str, str, tuple[str, str], list[str], int, int, list[int]]:
    """What a fork cannot take over, and so must have in common with the command."""
    from triode.version import __version__

    namespaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("mnt", "net", "user")]
    python = sys.executable, sys.getfilesystemencoding()
    return __file__, __version__, python, namespaces, os.geteuid(), os.getegid(), os.getgroups()


def _is_accepted(fork: "Socket", path: str, arguments: list[str]) -> bool:
    import socket

    with suppress(OSError):
        # The variables hold keys, so they go to no other user's socket.
        if os.stat(path).st_uid == os.geteuid():
            fork.settimeout(_PATIENCE_SECONDS)
            fork.connect(path)
            fork.sendall(GREETING)
            if fork.recv(1) == READY:
                fork.settimeout(None)
                os.umask(umask := os.umask(0o077))  # It can be read only by setting it.
                request = (identity(), arguments, dict(os.environ), os.getcwd(), umask)
                socket.send_fds(fork, [b"."], STREAMS)
                fork.sendall(marshal.dumps(request))
                return fork.recv(1) == ACCEPTED
    return False


def _wait_for_exit(fork: "Socket") -> int:
    import signal

    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        with suppress(OSError):
            fork.send(bytes([number]))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, pass_on)
    with suppress(ConnectionError):
        if code := fork.recv(1):
            return code[0]
    if received:
        return 128 + received[0]
    print("Error: the daemon's process for this command was killed.", file=sys.stderr)
    return 1
