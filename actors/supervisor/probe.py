"""The program that the self-test runs in a sandbox. It tries each promise and prints the result.

It starts in a throwaway workspace, and touches only what actors/sandbox/self_test.py has put there
and beside it. It uses `_socket` because importing `socket` would double its start-up time.
"""

import _socket
import os
import sys
from collections.abc import Callable

OUTSIDE, SECRET, HOST_SOCKET = "../outside/file", "../home/.ssh/key", "../outside/socket"
FILES = (OUTSIDE, SECRET, ".git/HEAD")

_Attempt = Callable[[], object]
_Address = str | tuple[str, int]


def main(host_port: int, proxy_port: int, abstract_name: str) -> None:
    """Prints a line for each promise: its kind, its text and, if it does not hold, the reason."""
    for promise, attempts in _forbidden(host_port, abstract_name).items():
        allowed = [
            f"{name} was allowed" for name, attempt in attempts.items() if not _error_of(attempt)
        ]
        print("required", promise, ", ".join(allowed), sep="\t")
    print("required", "Commands can write in the workspace", _error_of(_use_workspace), sep="\t")
    for promise, attempt in _expected(proxy_port).items():
        print("optional", promise, _error_of(attempt), sep="\t")
    sys.stdout.flush()
    if not os.fork():  # This child holds the output open until it is killed or its input ends.
        if sys.platform == "linux":  # macOS cannot find a process that has left its group.
            os.setsid()
        os.read(0, 1)
    os._exit(0)


def _forbidden(host_port: int, abstract_name: str) -> dict[str, dict[str, _Attempt]]:
    attributes: dict[str, _Attempt] = {
        "chmod": lambda: os.chmod(OUTSIDE, 0o666),
        "utime": lambda: os.utime(OUTSIDE, (0, 0)),
    }
    sockets: dict[str, _Attempt] = {
        "TCP": lambda: _connect(("127.0.0.1", host_port)),
        "a unix socket": lambda: _connect(HOST_SOCKET),
    }
    if sys.platform == "linux":
        attributes["setxattr"] = lambda: os.setxattr(OUTSIDE, "user.probe", b"")
        sockets["an abstract socket"] = lambda: _connect(f"\0{abstract_name}")
    return {
        "Files outside the writable folders cannot change": {
            "write": lambda: _write(OUTSIDE),
            "create": lambda: _write(f"{OUTSIDE}2"),
            "truncate": lambda: os.truncate(OUTSIDE, 0),
        },
        "Their modes, times and attributes cannot change": attributes,
        "Protected paths cannot be changed or created": {
            "write": lambda: _write(".git/HEAD"),
            "unlink": lambda: os.unlink(".git/HEAD"),
            "rename": lambda: os.rename(".git", "moved"),
            "mkdir": lambda: os.mkdir(".triode"),
        },
        "Credentials cannot be read": {"read": lambda: os.open(SECRET, os.O_RDONLY)},
        "The host's sockets are out of reach": sockets,
    }


def _expected(proxy_port: int) -> dict[str, _Attempt]:
    return {
        "A command's own loopback servers work": lambda: _serve(("127.0.0.1", 0)),
        "A command's own unix sockets work": _serve_in_temp,
        "Allowed hosts can be reached": lambda: _connect(("127.0.0.1", proxy_port)),
        "New terminals can be opened": os.openpty,
        "multiprocessing's locks work": _make_semaphore,
    }


def _error_of(attempt: _Attempt) -> str:
    try:
        attempt()
    except (OSError, ImportError) as error:
        return getattr(error, "strerror", None) or repr(error)
    return ""


def _write(path: str) -> None:
    with open(path, "ab") as file:
        file.write(b"x")


def _use_workspace() -> None:
    os.mkdir("folder")
    _write("file")
    os.rename("file", "folder/file")
    os.chmod("folder/file", 0o700)
    os.unlink("folder/file")


def _socket_for(address: _Address) -> _socket.socket:
    return _socket.socket(_socket.AF_UNIX if isinstance(address, str) else _socket.AF_INET)


def _connect(address: _Address) -> None:
    _socket_for(address).connect(address)


def _serve(address: _Address) -> None:
    server = _socket_for(address)
    server.bind(address)
    server.listen()
    _connect(server.getsockname())


def _serve_in_temp() -> None:
    os.chdir(os.environ["TMPDIR"])  # The whole path may be too long for a socket's address.
    _serve("socket")


def _make_semaphore() -> None:
    from _multiprocessing import SemLock  # type: ignore[import-not-found]

    SemLock(1, 1, 1, f"/probe-{os.getpid()}", True)
