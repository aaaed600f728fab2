"""Serves the system calls that the seccomp filter stops.

Checking a call and then letting the command make it would prove nothing: another of the command's
threads could change the path in between. So the listener reads the arguments once, checks its own
copy, and makes the call itself. It runs inside the same sandbox, as the same user and with no
capabilities, so the kernel still refuses it whatever it would refuse the command.

If the listener dies, every such call fails. Reads come here only where reads.py needs them.
"""

import _thread
import fcntl
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from triode.actors.supervisor.files import Files
from triode.actors.supervisor.messages import Confinement, JournalSpec, Network
from triode.actors.supervisor.paths import Resolver
from triode.actors.supervisor.policy import WritePolicy
from triode.actors.supervisor.ports import Ports
from triode.actors.supervisor.processes import CAUGHT_SIGNALS
from triode.actors.supervisor.shared_tmp import SharedTmpPolicy
from triode.actors.supervisor.sockets import Sockets
from triode.actors.supervisor.syscall import Syscall
from triode.actors.supervisor.tracker import WriteTracker

_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1


class Listener:
    """One for each supervisor. `serve` runs in a thread that the filter does not bind."""

    def __init__(
        self, confinement: Confinement, report: Callable[[bytes], object], host: int | None
    ) -> None:
        """`host` is the root folder as it is outside the sandbox's mounts. Only journals use it."""
        self._host = host
        shared_memory = None if confinement.namespaces else confinement.temp + b"/.shm"
        self._resolver = Resolver(shared_memory, confinement.alias)
        policy = (SharedTmpPolicy if confinement.spares else WritePolicy)(confinement)
        self._files = Files(confinement, policy, self._resolver)
        self._ports = Ports(confinement, report)
        self._sockets = Sockets(
            confinement, policy, self._resolver, self._files.creating, self._ports
        )
        handlers = self._files.handlers() | self._sockets.handlers()
        self._handlers = {number: handlers[name] for number, name in confinement.calls.items()}
        self._fd = -1
        self._fault = ""
        # Held until there is a descriptor, and then while a call is being made.
        self._busy = _thread.allocate_lock()
        self._busy.acquire()

    def attach(self, fd: int) -> None:
        with suppress(OSError):  # From Linux 6.6, the two sides can take turns on one core.
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)
        self._fd = fd
        self._busy.release()

    def begin_command(
        self, streams: list[int], journal: JournalSpec | None, network: Network
    ) -> None:
        self._ports.begin_command(network)
        self._files.begin_command(streams)
        self._files.switch_tracker(journal and WriteTracker(journal, self._host))

    def switch_journal(self, journal: JournalSpec) -> list[str]:
        """Returns lines to report about the journal that the command had so far."""
        with self._busy:
            return self._files.switch_tracker(WriteTracker(journal, self._host))

    def end_command(self) -> list[str]:
        """Waits for the last call of a command that was killed. Returns lines to report."""
        with self._busy:
            lines = [f"refused {path.hex()}" for path in self._files.refused]
        lines += self._files.configs.end_command() + self._files.rebases.end_command()
        with self._busy:
            lines += filter(None, [self._fault])
            lines += self._files.end_command()
            self._sockets.end_command()
            os.chdir("/")
            self._fault = ""
        return lines

    def serve(self) -> None:
        # Signals go to the other thread, so that none interrupts a call that is being made.
        signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT_SIGNALS)
        with self._busy:
            fd = self._fd
        while True:
            try:
                syscall = Syscall(fd)
            except (InterruptedError, FileNotFoundError):  # The caller died meanwhile.
                continue
            with self._busy:
                try:
                    self._files.configs.update()
                    syscall.answer_with(self._handlers[syscall.number], syscall, *syscall.arguments)
                except Exception as error:  # The call has failed with EIO, and the command goes on.
                    self._fault = f"The sandbox failed a system call by mistake: {error!a}"
                self._resolver.close_all()
