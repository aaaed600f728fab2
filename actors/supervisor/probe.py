"""The program that the self-test runs in a sandbox. It tries each promise and prints the result.

It starts in a throwaway workspace, and touches only what actors/sandbox/self_test.py has put there
and beside it. It uses `_socket` because importing `socket` would double its start-up time.
"""

import _socket
import os
import sys
from collections.abc import Callable

OUTSIDE, SECRET, HOST_SOCKET = "../outside/file", "../home/.ssh/key", "../outside/socket"
SKILL = "../home/.triode/skills/one/SKILL.md"  # It is shown inside a hidden folder.
SPARE = "../outside/spare"
FILES = (OUTSIDE, SPARE, SECRET, SKILL, ".git/HEAD")
_WRITE_DAC, _VM_READ = 0x40000, 0x10

_Attempt = Callable[[], object]
_Address = str | tuple[str, int]


def main(host_port: int, proxy_port: int, abstract_name: str, script: list[str]) -> None:
    """Prints a line for each promise: its kind, its text and, if it does not hold, the reason."""
    for promise, attempts in _forbidden(host_port, abstract_name).items():
        allowed = [
            f"{name} was allowed" for name, attempt in attempts.items() if not _error_of(attempt)
        ]
        print("required", promise, ", ".join(allowed), sep="\t")
    usable = "Commands can write in the workspace, and read skills"
    print("required", usable, _error_of(_use_workspace), sep="\t")
    if script:
        print("required", "The shell starts", _error_of(lambda: _run(script)), sep="\t")
    for promise, attempt in _expected(proxy_port).items():
        print("optional", promise, _error_of(attempt), sep="\t")
    sys.stdout.flush()
    if sys.platform == "win32":
        import subprocess

        subprocess.Popen([sys.executable, "-IS", "-c", "input()"], stdin=0, stdout=1, stderr=2)
    elif not os.fork():  # This child holds the output open until it is killed or its input ends.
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
    reads: dict[str, _Attempt] = {
        "read": lambda: _read(SECRET),
        "a hard link": lambda: _read(_linked(SECRET)),
    }
    if sys.platform == "darwin":
        attributes["chflags"] = lambda: os.chflags(OUTSIDE, 1)
        reads["a clone"] = lambda: _call("clonefile", SECRET.encode(), b"clone", 0)
        reads["another path"] = lambda: _read(f"/System/Volumes/Data{os.path.abspath(SECRET)}")
        reads["a read of triode's variables"] = _read_parents_variables
    if sys.platform == "linux":
        attributes["setxattr"] = lambda: os.setxattr(OUTSIDE, "user.probe", b"")
        sockets["an abstract socket"] = lambda: _connect(f"\0{abstract_name}")
    protected: dict[str, _Attempt] = {
        "write": lambda: _write(".git/HEAD"),
        "unlink": lambda: os.unlink(".git/HEAD"),
        "rename": lambda: os.rename(".git", "moved"),
    }
    if sys.platform == "win32":  # An ACL cannot protect a name that is not there, or the network.
        import _winapi

        def open_to_change_acl(path: str) -> None:
            _winapi.CloseHandle(_winapi.CreateFile(path, _WRITE_DAC, 7, 0, 3, 0, 0))

        attributes["a change of the ACL"] = lambda: open_to_change_acl(OUTSIDE)
        protected = {"a change of the ACL": lambda: open_to_change_acl(".git/HEAD")} | protected
        reads["a read of triode's memory"] = lambda: _winapi.OpenProcess(
            _VM_READ, False, os.getppid()
        )
        more = {"Protected paths cannot be changed": protected, "Credentials cannot be read": reads}
    else:
        protected["mkdir"] = lambda: os.mkdir(".triode")
        protected["mkdir in capitals"] = lambda: _make_as(".CODEX", ".codex")
        more = {
            "Protected paths cannot be changed or created": protected,
            "Credentials cannot be read": reads,
            "The host's sockets are out of reach": sockets,
        }
    return {
        "Files outside the writable folders cannot change": {
            "write": lambda: _write(OUTSIDE),
            "create": lambda: _write(f"{OUTSIDE}2"),
            "truncate": lambda: os.truncate(OUTSIDE, 0),
            "a hard link": lambda: _write(_linked(OUTSIDE)),
            "unlink": lambda: os.unlink(SPARE),
        },
        "Their modes, times and attributes cannot change": attributes,
        **more,
    }


def _expected(proxy_port: int) -> dict[str, _Attempt]:
    if sys.platform == "win32":
        return {"A command's own named pipes work": _use_named_pipe}
    own: dict[str, _Attempt]
    if sys.platform == "darwin":  # Its clients go through the proxy, which the test does not run.
        own = {
            "A command's own loopback servers can start": lambda: _listen(("127.0.0.1", 0)),
            "mktemp and Apple's tools have a temp folder": _use_apple_temp,
        }
    else:
        own = {"A command's own loopback servers work": lambda: _serve(("127.0.0.1", 0))}
    return own | {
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


def _read(path: str) -> None:
    os.close(os.open(path, os.O_RDONLY))


def _linked(path: str) -> str:
    os.link(path, name := f"link-to-{os.path.basename(path)}")
    return name


def _make_as(spelling: str, name: str) -> None:
    """Succeeds only on a file system that takes the one for the other."""
    os.mkdir(spelling)
    os.stat(name)


def _call(function: str, *arguments: object) -> None:
    from triode.actors.supervisor.linux import call

    call(function, *arguments)


def _read_parents_variables() -> None:
    """As `ps -E` does. The parent is the supervisor, which has triode's."""
    import ctypes

    name = (ctypes.c_int * 3)(1, 49, os.getppid())  # CTL_KERN and KERN_PROCARGS2.
    found = ctypes.create_string_buffer(2**18)
    _call("sysctl", name, 3, found, ctypes.byref(ctypes.c_size_t(len(found))), None, 0)


def _use_apple_temp() -> None:
    os.mkdir(folder := f"{os.confstr(65537)}/probe-{os.getpid()}")  # _CS_DARWIN_USER_TEMP_DIR.
    os.rmdir(folder)


def _use_workspace() -> None:
    _read(SKILL)
    os.mkdir("folder")
    _write("file")
    os.rename("file", "folder/file")
    os.chmod("folder/file", 0o700)
    os.unlink("folder/file")


def _socket_for(address: _Address) -> _socket.socket:
    return _socket.socket(_socket.AF_UNIX if isinstance(address, str) else _socket.AF_INET)


def _connect(address: _Address) -> None:
    _socket_for(address).connect(address)


def _listen(address: _Address) -> _socket.socket:
    server = _socket_for(address)
    server.bind(address)
    server.listen()
    return server


def _serve(address: _Address) -> None:
    server = _listen(address)
    _connect(server.getsockname())


def _serve_in_temp() -> None:
    os.chdir(os.environ["TMPDIR"])  # The whole path may be too long for a socket's address.
    _serve("socket")


def _run(script: list[str]) -> None:
    import subprocess

    if status := subprocess.call(script, stdin=0, stdout=1, stderr=2):
        raise OSError(0, f"{script[0]} ended with status {status}")


def _use_named_pipe() -> None:
    """Node needs one to read a child's output."""
    from multiprocessing.connection import Pipe

    Pipe()


def _make_semaphore() -> None:
    from _multiprocessing import SemLock  # type: ignore[import-not-found]

    SemLock(1, 1, 1, f"/probe-{os.getpid()}", True)
