"""Runs one command after another, and ends each one's whole process tree.

The socket to triode closes even if triode is killed, and the running command then ends too.
"""

import ctypes
import fcntl
import os
import resource
import signal
import socket
import sys
import termios
from contextlib import suppress

from triode.actors.supervisor import linux, processes
from triode.actors.supervisor.listener import Listener
from triode.actors.supervisor.messages import JournalSpec, Network, Run, Signal, receive
from triode.actors.supervisor.umasks import set_umask

# Python ignores the last two, and a child would inherit that.
_DEFAULT_SIGNALS = (*processes.CAUGHT_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ)
_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
_IPC_QUERIES = (("shmctl", 0, 14), ("semctl", 0, 0, 19), ("msgctl", 0, 12))  # SHM_INFO and so on.
_LOOK_SECONDS = 0.02
_SURVIVED = b"Process %d runs as another user and could not be stopped."


class CommandRunner:
    """A supervisor's main loop. It has a `listener` if it is in a sandbox."""

    def __init__(self, triode: socket.socket, wakeup: int, listener: Listener | None) -> None:
        self._triode = triode
        self._wakeup = wakeup
        self._listener = listener
        self._umask = set_umask(0)
        self._at_first = _inherited_state()

    def serve(self) -> None:
        with suppress(ConnectionError):
            while (received := receive(self._triode))[0] is not None:
                request, fds = received
                if not isinstance(request, Run):  # A signal for a command that has just ended.
                    continue
                # An earlier command has changed something. triode starts another supervisor.
                if _inherited_state() != self._at_first:
                    return
                if not self._run(request, fds):
                    return

    def _run(self, request: Run, fds: list[int]) -> bool:
        """False if a process could not be killed, since it would count as the next command's."""
        try:
            if self._listener:
                journal = request.journal and JournalSpec(*request.journal)
                self._listener.begin_command(fds, journal, Network(*request.network))
            # Said first: the command may kill this process, and triode must not then run it again.
            self._triode.sendall(b"started\n")
            program = self._start(request, fds)
        finally:
            for fd in fds:
                os.close(fd)
        reports: list[bytes] = []  # They are sent together, so that triode wakes only once.
        survivors: list[int] = []
        any_left = True
        try:
            if not self._listener and Network(*request.network).proxy_port:
                self._triode.sendall(b"program %d\n" % program)
            any_left = self._relay(program, reports)
        finally:
            if sys.platform != "linux":  # Orphans cannot be adopted there.
                processes.send_signal(-program, signal.SIGKILL)
            if any_left:
                survivors = processes.kill_all()
            if self._listener:  # Even if triode is gone, the journal must be completed.
                reports += map(str.encode, self._listener.end_command())
        reports += (_SURVIVED % pid for pid in survivors)
        self._triode.sendall(b"\n".join([*reports, b"alone\n"]))
        return not survivors

    def _start(self, request: Run, fds: list[int]) -> int:
        set_umask(self._umask if request.umask is None else request.umask)
        # Each descriptor is first moved above all the wanted numbers, so that none is overwritten.
        floor = max(request.fd_numbers) + 1
        moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor) for fd in fds]
        for fd in fds:
            os.set_inheritable(fd, False)
        moves = list(zip(moved, request.fd_numbers, strict=True))
        try:
            if not request.tty:
                with suppress(OSError, NotImplementedError):  # The slower way reports the cause.
                    os.chdir(request.cwd)
                    return os.posix_spawn(
                        request.argv[0],
                        request.argv,
                        _variables(request),
                        file_actions=[(os.POSIX_SPAWN_DUP2, *move) for move in moves],
                        setsid=True,
                        setsigdef=_DEFAULT_SIGNALS,
                    )
            return processes.fork(_exec, request, moves)
        finally:
            for fd in moved:
                os.close(fd)

    def _relay(self, program: int, reports: list[bytes]) -> bool:
        """Passes signals in and the status out. True if it ends with processes left to kill."""
        while True:
            statuses, any_left = processes.reap()
            if program in statuses:
                reports.append(b"exit %d" % statuses[program])
            # Where orphans are not adopted, nothing tells of their end.
            only_orphans = not any_left and sys.platform != "linux" and processes.has_group(program)
            if not (any_left or only_orphans):
                return False
            if reports:
                self._triode.sendall(reports.pop() + b"\n")
            if processes.wait(self._triode, self._wakeup, _LOOK_SECONDS if only_orphans else None):
                message, _ = receive(self._triode)
                if isinstance(message, JournalSpec):
                    lines = self._listener.switch_journal(message) if self._listener else []
                    self._triode.sendall("\n".join([*lines, "switched\n"]).encode())
                    continue
                if not isinstance(message, Signal) or message.number == signal.SIGKILL:
                    return True
                if message.number == signal.SIGTERM and sys.platform == "linux":
                    processes.signal_all(message.number)
                else:
                    processes.send_signal(-program, message.number)


def _exec(request: Run, moves: list[tuple[int, int]]) -> None:
    """For what `posix_spawn` cannot do: take a controlling terminal, or explain a failure."""
    for number in _DEFAULT_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    for fd, wanted in moves:
        os.dup2(fd, wanted)
    try:
        if request.tty:
            fcntl.ioctl(1, termios.TIOCSCTTY, 0)
        os.chdir(request.cwd)
        os.execve(request.argv[0], request.argv, _variables(request))
    except OSError as error:
        culprit = error.filename or request.argv[0]
        os.write(2, b"%s: %s\n" % (culprit, os.strerror(error.errno or 0).encode()))
        raise


def _variables(request: Run) -> dict[bytes, bytes]:
    return dict(entry.partition(b"=")[::2] for entry in request.env.split(b"\0") if entry)


def _inherited_state() -> list[object]:
    """What one command could change about its supervisor, and the next would then inherit."""
    state: list[object] = [os.getpriority(os.PRIO_PROCESS, 0), *map(resource.getrlimit, _LIMITS)]
    if sys.platform == "linux":
        state += [os.sched_getaffinity(0), os.sched_getscheduler(0), linux.call("ioprio_get", 1, 0)]
    if os.getpid() == 1:  # Then shared memory and System V IPC are this supervisor's own.
        state += [os.listdir("/dev/shm"), *(_ipc_usage(*query) for query in _IPC_QUERIES)]
    return state


def _ipc_usage(function: str, *arguments: int) -> bytes:
    usage = ctypes.create_string_buffer(64)
    with suppress(OSError):  # The kernel may have no System V IPC.
        linux.call(function, *arguments, usage)
    return usage.raw
