"""Landlock: the back end for Linux without namespaces, and bubblewrap's unix socket filter."""

import ctypes
import os
import socket
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from triode.actors.sandbox.backend import Invocation, ProcessTree, redirected_caches
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.supervisor import SupervisorHost
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region
from triode.pipeline.sandbox.seccomp import seccomp_filter

# The first version that governs truncation, and the first that governs signals.
OLDEST_USABLE, SCOPES_SIGNALS = 3, 6

_CREATE_RULESET, _ADD_RULE = 444, 445
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_MAKE_DEVICES, _MOVE, _TRUNCATE, _UNIX_SOCKETS = 1 << 6 | 1 << 11, 1 << 13, 1 << 14, 1 << 16
_ALL = (1 << 15) - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")

Rule = tuple[str | Path, int]

_syscall = ctypes.CDLL(None, use_errno=True).syscall


@cache
def version() -> int:
    return max(int(_syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)), 0)


@cache
def filters_unix_sockets() -> bool:
    """Whether the kernel can refuse the host's unix sockets and allow a command's own."""
    try:
        os.close(_ruleset(_UNIX_SOCKETS, _ABSTRACT_SOCKETS, []))
    except OSError:
        return False
    return True


def limits() -> list[str]:
    found = [
        "Protected paths are put back afterwards, not blocked; git's objects and refs are open.",
        "No loopback servers and no hosts by name: the network is either closed or open.",
        "No /dev/shm (so no multiprocessing locks) and no new terminals.",
        "Times of the user's files, and names in hidden folders, are not protected.",
        "A command that may write a folder can change modes anywhere; any other, nowhere.",
    ]
    found += ["No unix sockets."] * (not filters_unix_sockets())
    return found + ["Commands can signal the user's processes."] * (version() < SCOPES_SIGNALS)


def socket_ruleset(temp: Path) -> int:
    """A ruleset that allows only a command's own unix sockets, and those in `temp`."""
    rules = [(Path("/"), _MOVE), (temp, _UNIX_SOCKETS)]
    return _ruleset(_MOVE | _UNIX_SOCKETS, _ABSTRACT_SOCKETS, rules)


class Landlock:
    """The `Backend` for Linux without user namespaces. `limits` lists what it cannot do."""

    nests_read_only = False
    # Landlock filters TCP by port alone, so the proxy's port would be open on every host.
    listener: socket.socket | None = None

    def __init__(self, supervisor_host: SupervisorHost, variables: dict[str, str]) -> None:
        self.variables = variables
        self._supervisor_host = supervisor_host

    @classmethod
    async def open(
        cls, supervisor_host: SupervisorHost, folder: SessionFolder, env: dict[str, str]
    ) -> "Landlock":
        return cls(supervisor_host, redirected_caches(env, folder.temp))

    async def start(
        self, invocation: Invocation, permissions: Permissions, regions: tuple[Region, ...]
    ) -> ProcessTree:
        unix = _UNIX_SOCKETS * filters_unix_sockets()
        scopes = (_ABSTRACT_SOCKETS | _SIGNALS) * (version() >= SCOPES_SIGNALS)
        devices = [Path("/dev", name) for name in _DEVICES]
        devices += [Path(os.ttyname(invocation.output))] if invocation.tty else []
        rules = [*_file_rules(regions), *((device, _FILE_RIGHTS) for device in devices)]
        rules += [(permissions.temp, unix)] if unix else []
        calls = seccomp_filter(
            os.uname().machine,
            internet=permissions.open_network,
            unix=bool(unix),
            ipc=False,
            # The filter cannot tell one path from another, so it is all files or none.
            modes=bool(permissions.writable or permissions.granted),
        )
        ruleset = _ruleset(_ALL | unix, scopes, rules)
        try:
            return await self._supervisor_host.start(invocation, ruleset, calls)
        finally:
            os.close(ruleset)

    def close(self) -> None:
        pass


def _file_rules(regions: tuple[Region, ...]) -> Iterator[Rule]:
    # The disks and the user's terminals are in /dev.
    hidden = [Path("/dev"), *(region.path for region in regions if region.access == "hidden")]
    yield "/", _READ_FOLDER
    yield from _rules_except(Path("/"), hidden, _READ_FILE | _EXECUTE)
    # `ProtectedPaths` does not restore a folder with something hidden in it, so no rule may make
    # such a folder writable.
    above_hidden = {parent for path in hidden for parent in path.parents}
    read_only = [
        region.path for region in regions if region.access == "read" and region.path in above_hidden
    ]
    for region in regions:
        if region.access == "read":
            yield from _rules_except(region.path, hidden, _READ_FILE | _EXECUTE)
        elif region.access == "write":
            yield from _rules_except(region.path, hidden + read_only, _ALL & ~_MAKE_DEVICES)


def _rules_except(path: Path, hidden: list[Path], rights: int) -> Iterator[Rule]:
    """Rules only add rights, so a path is hidden by granting everything beside it."""
    pending = [(path, hidden)]
    while pending:
        path, hidden = pending.pop()
        depth = len(path.parts)
        below = [other for other in hidden if other.parts[:depth] == path.parts]
        if not below:
            yield path, rights
        elif path not in below:
            on_the_way = {other.parts[depth] for other in below}
            with suppress(OSError):
                yield from ((f"{path}/{name}", rights) for name in {*os.listdir(path)} - on_the_way)
            pending += ((path / name, below) for name in on_the_way)


def _ruleset(handled: int, scopes: int, rules: Iterable[Rule]) -> int:
    attributes = struct.pack("QQQ", handled, 0, scopes)
    ruleset = _checked(_syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    for path, rights in rules:
        with suppress(OSError):  # What cannot be granted stays denied.
            _add_rule(ruleset, path, rights)
    return ruleset


def _add_rule(ruleset: int, path: str | Path, rights: int) -> None:
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        rights &= -1 if stat.S_ISDIR(os.fstat(fd).st_mode) else _FILE_RIGHTS
        _checked(_syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, fd), 0))
    finally:
        os.close(fd)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
