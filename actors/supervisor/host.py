"""The host, which forks a process for each socket that triode sends it.

If a supervisor is killed or stopped, its command's processes fall to the host, which kills them.
It tells them from supervisors by their session, since each command starts a new one.
"""

import _thread
import gc
import os
import socket
from contextlib import suppress

from triode.actors.supervisor import confine, processes
from triode.actors.supervisor.commands import CommandRunner
from triode.actors.supervisor.listener import Listener
from triode.actors.supervisor.messages import (
    CONFIRM,
    Confinement,
    EnterNetwork,
    MakeNamespaces,
    receive,
)


def main() -> None:
    gc.freeze()  # A collection in a child would otherwise copy all the pages that it shares.
    control = socket.socket(fileno=0)
    wakeup = processes.adopt_orphans()
    while True:
        if processes.wait(control, wakeup):
            more, fds, _, _ = socket.recv_fds(control, 1, 1)
            if not more:
                break
            for fd in fds:
                with suppress(OSError):  # With no child, the socket closes and triode says so.
                    processes.fork(_serve, fd)
                os.close(fd)
            if more == CONFIRM:
                with suppress(ConnectionError):
                    control.sendall(CONFIRM)
        statuses, _ = processes.reap(kill_stopped=True)
        if any(statuses.values()):
            processes.kill_all(spared=processes.children_in_own_session())
    for child in processes.children_in_own_session():
        os.waitpid(child, 0)
    processes.kill_all()


def _serve(fd: int) -> None:
    os.dup2(1, 0)  # Closes this copy of the control socket.
    os.set_inheritable(fd, False)
    triode = socket.socket(fileno=fd)
    request, fds = receive(triode)
    if isinstance(request, MakeNamespaces):
        confine.make_namespaces(request, fds, triode)
    elif isinstance(request, EnterNetwork):
        confine.enter_network(request, fds, triode)
    elif isinstance(request, Confinement):
        try:
            _supervise(request, fds, triode)
        except OSError as error:
            triode.sendall(os.fsencode(f"{error}\n"))


def _supervise(confinement: Confinement, fds: list[int], triode: socket.socket) -> None:
    if not confinement.filter:
        CommandRunner(triode, processes.adopt_orphans(), None).serve()
        return
    named = dict(zip((*confinement.namespaces, *confinement.rulesets), fds, strict=True))
    host = os.open("/", os.O_PATH) if confinement.namespaces else None
    if confinement.namespaces:
        confine.enter_namespaces(named)
    confine.restrict_supervisor(named.get("listener"), confinement.in_image)
    wakeup, listener = processes.adopt_orphans(), Listener(confinement, triode.sendall, host)

    # Landlock and seccomp bind a thread and what it starts. So commands are started from a second
    # thread, which has the filter, and this one is free to make the calls that the filter stops.
    def run_commands() -> None:
        status = 127
        try:
            listener.attach(confine.restrict_commands(named.get("commands"), confinement.filter))
            for fd in fds:
                os.close(fd)
            CommandRunner(triode, wakeup, listener).serve()
            status = 0
        except OSError as error:
            triode.sendall(os.fsencode(f"{error}\n"))
        finally:
            os._exit(status)

    _thread.start_new_thread(run_commands, ())
    listener.serve()
