"""The daemon's half of handover.py: a process that forks once for each `triode exec`.

A fork outlives the daemon, so that it can report the loss, but not the command that it stands for.
"""

import gc
import locale
import marshal
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from triode.actors.system.handover import ACCEPTED, READY, STREAMS, identity
from triode.actors.system.installation import was_reinstalled


def start_fork_server(
    load: Callable[[], object], run: Callable[[list[str]], object]
) -> socket.socket:
    """Returns the socket on which to pass it connections. It ends when that closes.

    Call this before any thread has started. `load` makes the imports, and `run` runs a command.
    """
    ours, theirs = socket.socketpair()
    if os.fork():
        theirs.close()
        ours.setblocking(False)
        return ours
    try:
        ours.close()
        os.setsid()  # A Ctrl-C that is meant for the daemon must not reach the commands.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks.
        load()
        gc.freeze()  # A collection in a fork would otherwise copy all the pages that it shares.
        while True:
            more, fds, _, _ = socket.recv_fds(theirs, 1, 1)
            if not more:
                break
            for fd in fds:
                with socket.socket(fileno=fd) as command:
                    if not os.fork():
                        theirs.close()
                        _serve(command, run)
                        os._exit(0)
    finally:
        os._exit(0)


def _serve(command: socket.socket, run: Callable[[list[str]], object]) -> None:
    """Runs in the fork, and makes it as much like the command's own process as it can."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command.setblocking(True)
    command.set_inheritable(False)
    command.sendall(READY)
    _, streams, _, _ = socket.recv_fds(command, 1, len(STREAMS))
    with command.makefile("rb") as request:
        theirs, arguments, env, cwd, umask = marshal.load(request)
    if theirs != identity() or was_reinstalled():
        return
    os.chdir(cwd)
    os.umask(umask)
    for fd, number in zip(streams, STREAMS, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    with suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "")
    command.sendall(ACCEPTED)
    threading.Thread(target=_raise_signals, args=[command], daemon=True).start()
    code = 0
    try:
        run(arguments)
    except SystemExit as ending:
        code = int(ending.code or 0)
    except KeyboardInterrupt:
        code = 130
    except BaseException:
        traceback.print_exc()
        code = 1
    with suppress(OSError):
        sys.stdout.flush()
    command.sendall(bytes([code]))


def _raise_signals(command: socket.socket) -> None:
    with suppress(OSError):
        while number := command.recv(1):
            os.kill(os.getpid(), number[0])
    os.kill(os.getpid(), signal.SIGKILL)
