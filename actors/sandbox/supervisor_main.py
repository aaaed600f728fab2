"""The supervisor host's program, which `supervisor.py` explains. It imports nothing of triode.

A supervisor adopts its command's orphans, so neither `setsid` nor a double fork gets away. When
its socket closes, as it does even if triode is killed, it kills them all.
"""

import ctypes
import fcntl
import marshal
import os
import select
import signal
import socket
import struct
import sys
import termios
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

_PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 22, 36, 38
_LANDLOCK_RESTRICT_SELF = 446
_CAPABILITIES_VERSION = 0x20080522
_MAX_FDS = 16
# Signals meant for triode or for the command must not end the process that cleans up after them.
_CAUGHT_SIGNALS = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_libc = ctypes.CDLL(None, use_errno=True)


def main() -> None:
    control, supervisors = socket.socket(fileno=0), set[int]()
    wakeup = _adopt_orphans()
    while True:
        if _wait(control, wakeup):
            more, fds, _, _ = socket.recv_fds(control, 1, _MAX_FDS)
            if not more:
                return
            with suppress(OSError):  # With no supervisor, the report ends and triode says so.
                supervisors.add(_fork(_supervise, fds))
            for fd in fds:
                os.close(fd)
        statuses, _ = _reap()
        supervisors -= statuses.keys()
        if any(statuses.values()):  # A supervisor was killed, so its processes came to us.
            _kill_all(spared=supervisors)


def _supervise(fds: list[int]) -> None:
    os.dup2(1, 0)  # Close our copy of the host's control socket.
    wakeup = _adopt_orphans()
    with socket.socket(fileno=fds[0]) as report:
        size = int.from_bytes(report.recv(8, socket.MSG_WAITALL))
        message = b""
        while len(message) < size and (data := report.recv(size - len(message))):
            message += data
        shell = _fork(_exec_command, report, fds[1:], *marshal.loads(message))
        for fd in fds[1:]:
            os.close(fd)
        try:
            _relay(shell, report, wakeup)
        finally:
            if sys.platform != "linux":
                _signal(-shell, signal.SIGKILL)
            survivors = _kill_all()
        for pid in survivors:
            report.sendall(b"Process %d runs as another user and could not be stopped.\n" % pid)
        report.sendall(b"alone\n")


def _relay(shell: int, report: socket.socket, wakeup: int) -> None:
    """Pass signals in and the status out, until no process is left or all are to be killed."""
    while True:
        statuses, any_left = _reap()
        if shell in statuses:
            report.sendall(b"exit %d\n" % statuses[shell])
        if not any_left:
            return
        if _wait(report, wakeup):
            number = ord(report.recv(1) or bytes([signal.SIGKILL]))
            if number == signal.SIGKILL:
                return
            whole_tree = number == signal.SIGTERM and sys.platform == "linux"
            for pid in list(_descendants(os.getpid())) if whole_tree else [-shell]:
                _signal(pid, number)


def _exec_command(
    report: socket.socket,
    fds: list[int],
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    umask: int | None,
    passed: tuple[int, ...],
    calls: bytes,
) -> None:
    try:
        for number in (*_CAUGHT_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        os.chdir(cwd)
        if umask is not None:
            os.umask(umask)
        if os.isatty(fds[1]):
            fcntl.ioctl(fds[1], termios.TIOCSCTTY, 0)
        if calls:
            _confine(fds[-1], calls)
    except OSError as error:
        report.sendall(os.fsencode(f"{error}\n"))
        raise
    report.sendall(b"started\n")
    _renumber_fds(
        {2: fds[1]} | dict(zip((0, 1, *passed), fds, strict=False)), [*fds, report.detach()]
    )
    try:
        os.execve(argv[0], argv, env)
    except OSError as error:
        os.write(2, b"%s: %s\n" % (argv[0], os.strerror(error.errno or 0).encode()))
        raise


def _renumber_fds(wanted: dict[int, int], received: list[int]) -> None:
    """Give each wanted descriptor its number, and let the program inherit no other."""
    floor = max(wanted) + 1
    clear = {number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor) for number, fd in wanted.items()}
    for fd in received:
        os.close(fd)
    for number, fd in clear.items():
        os.dup2(fd, number)


def _confine(ruleset: int, calls: bytes) -> None:
    program = ctypes.create_string_buffer(calls)
    header = struct.pack("HP", len(calls) // 8, ctypes.addressof(program))
    zeros = [ctypes.c_ulong(0)] * 3
    if (
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), *zeros)
        or _libc.capset(struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))
        or _libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)
        or _libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(2), header)
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _fork(body: Callable[..., None], *arguments: object) -> int:
    if pid := os.fork():
        return pid
    try:
        body(*arguments)
        os._exit(0)
    finally:
        os._exit(127)


def _adopt_orphans() -> int:
    """Returns a descriptor that becomes readable when a child ends."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in _CAUGHT_SIGNALS:
        signal.signal(number, lambda *_: None)
    return wakeup


def _wait(source: socket.socket, wakeup: int) -> bool:
    ready = select.select([source.fileno(), wakeup], [], [])[0]
    if wakeup in ready:
        os.read(wakeup, 4096)
    return source.fileno() in ready


def _reap() -> tuple[dict[int, int], bool]:
    """The status of each child that has ended, and whether any child is left."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
        return statuses, True
    return statuses, False


def _kill_all(spared: Collection[int] = ()) -> list[int]:
    """Returns the processes that we have no right to kill."""
    while True:
        found = list(_descendants(os.getpid(), spared))
        survivors = [pid for pid in found if not _signal(pid, signal.SIGKILL)]
        ours = [pid for pid in _children(os.getpid()) if pid not in (*spared, *survivors)]
        if not ours:
            return survivors
        for pid in ours:
            if _signal(pid, signal.SIGKILL):
                os.waitpid(pid, 0)


def _signal(pid: int, number: int) -> bool:
    try:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    except PermissionError:
        return False
    return True


def _descendants(root: int, spared: Collection[int] = ()) -> Iterator[int]:
    pending = [pid for pid in _children(root) if pid not in spared]
    while pending:
        yield (pid := pending.pop())
        pending += _children(pid)


def _children(parent: int) -> list[int]:
    if os.path.exists("/proc/thread-self/children"):
        tasks = _list_folder(f"/proc/{parent}/task")
        return [int(pid) for task in tasks for pid in _read(f"/proc/{parent}/task/{task}/children")]
    pids = filter(str.isdecimal, _list_folder("/proc"))
    return [int(pid) for pid in pids if _read(f"/proc/{pid}/stat")[1:2] == [b"%d" % parent]]


def _list_folder(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _read(path: str) -> list[bytes]:
    """The words of a /proc file, after the process's name if it has one."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()
    return []


if __name__ == "__main__":
    main()
