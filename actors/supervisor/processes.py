"""Finds, signals and reaps all the descendants of this process.

A process that calls `adopt_orphans` becomes the parent of every descendant whose own parent ends,
so neither `setsid` nor a double fork gets away from it.
"""

import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from triode.actors.supervisor import linux

_PR_SET_CHILD_SUBREAPER = 36
# Signals meant for triode or for a command must not end the process that cleans up after them.
if sys.platform != "win32":
    CAUGHT_SIGNALS = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def fork(body: Callable[..., object], *arguments: object) -> int:
    if pid := os.fork():
        return pid
    try:
        body(*arguments)
        os._exit(0)
    finally:
        os._exit(127)


def adopt_orphans() -> int:
    """Returns a descriptor that becomes readable when a child ends."""
    if sys.platform == "linux":
        linux.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in CAUGHT_SIGNALS:
        signal.signal(number, lambda *_: None)
    return wakeup


def wait(source: socket.socket, wakeup: int, seconds: float | None = None) -> bool:
    """Waits for a message or for a child's end. True if there is a message."""
    ready = select.select([source.fileno(), wakeup], [], [], seconds)[0]
    if wakeup in ready:
        os.read(wakeup, 4096)
    return source.fileno() in ready


def reap(kill_stopped: bool = False) -> tuple[dict[int, int], bool]:
    """The status of each child that has ended, and whether any child is left."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG | os.WUNTRACED * kill_stopped))[0]:
            if os.WIFSTOPPED(ended[1]):
                send_signal(ended[0], signal.SIGKILL)
                continue
            code = os.waitstatus_to_exitcode(ended[1])
            statuses[ended[0]] = code if code >= 0 else 128 - code
        return statuses, True
    return statuses, False


def signal_all(number: int) -> None:
    # For the first process of a namespace, the kernel does this in one step.
    for pid in [-1] if os.getpid() == 1 else list(_descendants(os.getpid())):
        send_signal(pid, number)


def kill_all(spared: Collection[int] = ()) -> list[int]:
    """Kills and reaps. Returns the processes that this one has no right to kill."""
    if os.getpid() == 1:
        signal_all(signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        return []
    while True:
        found = list(_descendants(os.getpid(), spared))
        survivors = [pid for pid in found if not send_signal(pid, signal.SIGKILL)]
        ours = [pid for pid in _children(os.getpid()) if pid not in (*spared, *survivors)]
        if not ours:
            return survivors
        for pid in ours:
            if send_signal(pid, signal.SIGKILL):
                os.waitpid(pid, 0)


def children_in_own_session() -> set[int]:
    return {pid for pid in _children(os.getpid()) if os.getsid(pid) == os.getsid(0)}


def has_group(leader: int) -> bool:
    """Whether a process that can be signalled is left in this group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, 0)
        return True
    return False


def send_signal(pid: int, number: int) -> bool:
    """False if the process is another user's."""
    try:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    except PermissionError:
        return False
    return True


def read_proc(path: str) -> bytes:
    """A file of /proc, or nothing if it is gone."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def status_field(thread: int, name: bytes) -> bytes:
    """A value of /proc/THREAD/status, or nothing if the thread is gone."""
    rest = read_proc(f"/proc/{thread}/status").partition(b"\n%s:" % name)[2]
    return rest.partition(b"\n")[0].strip()


def stat_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the process's name."""
    return read_proc(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _descendants(root: int, spared: Collection[int] = ()) -> Iterator[int]:
    pending = [pid for pid in _children(root) if pid not in spared]
    while pending:
        yield (pid := pending.pop())
        pending += _children(pid)


def _children(parent: int) -> list[int]:
    if os.path.exists("/proc/thread-self/children"):
        tasks = (f"/proc/{parent}/task/{task}" for task in _list_folder(f"/proc/{parent}/task"))
        return [int(pid) for task in tasks for pid in read_proc(f"{task}/children").split()]
    pids = filter(str.isdecimal, _list_folder("/proc"))
    return [int(pid) for pid in pids if stat_fields(pid)[1:2] == [b"%d" % parent]]


def _list_folder(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
