"""Finds commands' processes and servers by looking, for a back end that has no listener.

Seatbelt can let a command listen on `localhost`, but it takes any of the machine's addresses for
that, and cannot tell a session's own servers from the user's. So triode looks at the sockets that
the command's processes hold. It announces their servers, connects the proxy's clients to them, and
stops a command whose server other machines could reach.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from typing import Any

import psutil
import trio

from triode.actors.sandbox.process import Process

_LOOK_SECONDS = 0.1
_ACCEPT_SECONDS, _ACCEPT_LOOK_SECONDS = 30, 0.005
_EXPOSED = (
    "The command was stopped because it listened on {} port {}, which other machines can reach. "
    "Have it listen on 127.0.0.1."
)


class Tree:
    """One command's processes. Make it before the command starts.

    One that starts a session of its own is found only if its parent is still there at that look.
    """

    def __init__(self, is_network_open: bool, on_close: Callable[["Tree"], None]) -> None:
        self._is_network_open = is_network_open
        self._on_close = on_close
        self._seen = {*psutil.pids()}
        self._program: int | None = None
        self._members: dict[int, psutil.Process] = {}
        self._watching = trio.CancelScope()

    def begin(self, program: int) -> None:
        """`program` leads the command's session."""
        self._program = program

    def sockets(self) -> Iterator[Any]:
        return _sockets_of(self._processes())

    async def watch(self, process: Process) -> None:
        """Until `close`."""
        known: set[tuple[str, int]] = set()
        with self._watching:
            while True:
                await trio.sleep(_LOOK_SECONDS)
                before, known = known, _servers_among(self.sockets())
                for address, port in sorted(known - before):
                    if not (self._is_network_open or _is_private(address)):
                        process.warn([_EXPOSED.format(address, port)])
                        return process.stop()
                    if process.servers:
                        process.servers.add(address, port, port)

    def close(self) -> None:
        """Kills those that the supervisor cannot find, since they left the command's group."""
        self._watching.cancel()
        self._on_close(self)
        for member in self._processes():
            with suppress(psutil.Error):
                member.kill()

    def _processes(self) -> list[psutil.Process]:
        if self._program is None:
            return []
        running = {*psutil.pids()}
        self._members = {pid: each for pid, each in self._members.items() if pid in running}
        new, self._seen = running - self._seen, running
        while found := [pid for pid in new if self._adopt(pid)]:  # Parents may come last.
            new -= {*found}
        return [*self._members.values()]

    def _adopt(self, pid: int) -> bool:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            # The program itself may not have started its session yet.
            if self._program in (pid, os.getsid(pid)) or process.ppid() in self._members:
                self._members[pid] = process
                return True
        return False


class OwnServers:
    """The TCP servers of one session's commands."""

    def __init__(self) -> None:
        self._trees: set[Tree] = set()

    def new_tree(self, is_network_open: bool) -> Tree:
        self._trees.add(tree := Tree(is_network_open, self._trees.discard))
        return tree

    def ports(self) -> set[int]:
        return {port for _, port in _servers_among(self._sockets())}

    async def connect(self, port: int) -> trio.SocketStream | None:
        """None unless one of them has this port, and accepts the connection.

        That it listens is not enough: it could close just then, and leave the port to a server of
        the user's that listens on all addresses.
        """
        own = [address for address, number in _servers_among(self._sockets()) if number == port]
        if not own:
            return None
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(own[0], own[0])
        with suppress(OSError), trio.move_on_after(_ACCEPT_SECONDS), ExitStack() as on_failure:
            server = await trio.open_tcp_stream(address.removeprefix("::ffff:"), port)
            ends = port, on_failure.enter_context(server.socket).getsockname()[1]
            while port in self.ports():
                if any(s.raddr and (s.laddr.port, s.raddr.port) == ends for s in self._sockets()):
                    on_failure.pop_all()
                    return server
                await trio.sleep(_ACCEPT_LOOK_SECONDS)
        return None

    async def is_the_users(self, port: int) -> bool:
        """Whether a server outside the session has this port, as far as this user may look."""
        everyone = psutil.process_iter()
        servers = await trio.to_thread.run_sync(lambda: _servers_among(_sockets_of(everyone)))
        return any(number == port for _, number in servers) and port not in self.ports()

    def _sockets(self) -> list[Any]:
        return [each for tree in self._trees for each in tree.sockets()]


def _sockets_of(processes: Iterable[psutil.Process]) -> Iterator[Any]:
    for process in processes:
        with suppress(psutil.Error, OSError):
            yield from process.net_connections("tcp")


def _servers_among(sockets: Iterable[Any]) -> set[tuple[str, int]]:
    return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}


def _is_private(address: str) -> bool:
    return ip_address(address.removeprefix("::ffff:")).is_loopback
