"""Landlock: the back end for Linux without namespaces, and bubblewrap's unix socket filter."""

import os
import socket
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path

from triode.actors.sandbox.backend import Layout, confinement_for, granted_sockets
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import TMP, SessionFolder, usual_parent
from triode.actors.sandbox.home import changed_at, git_config_files, spelled_out
from triode.actors.sandbox.regions import regions_of
from triode.actors.sandbox.supervisor import Invocation
from triode.actors.supervisor.descriptors import kernel_copies_descriptors
from triode.actors.supervisor.linux import call
from triode.actors.supervisor.ports import mark_as_own
from triode.actors.supervisor.shared_tmp import made_by
from triode.actors.system.files import resolved
from triode.pipeline.paths import is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region
from triode.pipeline.sandbox.seccomp import seccomp_filter

# The first versions that let files move between folders, and that govern truncation and signals.
OLDEST_USABLE, _GOVERNS_TRUNCATION, SCOPES_SIGNALS = 2, 3, 6

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_MAKE_DEVICES, _MOVE, _TRUNCATE, _UNIX_SOCKETS = 1 << 6 | 1 << 11, 1 << 13, 1 << 14, 1 << 16
_REMOVE, _MAKE_ENTRIES = 1 << 4 | 1 << 5, 1 << 7 | 1 << 8 | 1 << 9 | 1 << 12
_ALL = (1 << 15) - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
# How many files, and half as many folders, one command can make directly in /tmp before it gets
# links. The first number is for a session that has made none, since each slows the start.
_FEW_SPARES, _MANY_SPARES = 6, 64
_READ_BY_YARN = (".npmrc", ".yarnrc", ".yarnrc.yml")

Rule = tuple[str | bytes | Path, int]


@cache
def version() -> int:
    with suppress(OSError):
        return call("landlock_create_ruleset", None, 0, 1)
    return 0


@cache
def filters_unix_sockets() -> bool:
    """Whether the kernel can refuse the host's unix sockets and allow a command's own."""
    try:
        os.close(_ruleset(_UNIX_SOCKETS, _ABSTRACT_SOCKETS))
    except OSError:
        return False
    return True


def limits(has_namespaces: bool) -> Iterator[str]:
    """What a Linux back end cannot do on this kernel."""
    if not filters_unix_sockets():
        yield "Before Linux 7.1, commands cannot use unix datagram sockets."
    if has_namespaces:
        return
    yield "Names in hidden folders can be listed."
    yield "Commands share /tmp with your programs, and can write only under names that are free."
    yield "Commands cannot use System V IPC, nor UDP while the network is closed."
    if version() < SCOPES_SIGNALS:
        yield (
            "Before Linux 6.12, commands can signal your other processes. A hostile command "
            "could thus go on running after its call has ended, though still in the sandbox."
        )


def socket_ruleset(temp: Path) -> int:
    """A ruleset that allows only a command's own unix sockets, and those in `temp`."""
    ruleset = _ruleset(_MOVE | _UNIX_SOCKETS, _ABSTRACT_SOCKETS)
    _add_rules([("/", _MOVE), (temp, _UNIX_SOCKETS)], _MOVE | _UNIX_SOCKETS, ruleset)
    return ruleset


class Landlock:
    """The `Backend` for Linux without namespaces.

    Landlock hides what may not be read, and confines writes to the writable folders. The listener
    adds what Landlock cannot express: read-only paths inside those folders, modes and times, and
    which sockets are the session's own.
    """

    own_network = None
    is_watched = False

    def __init__(self, folder: SessionFolder, caches: Caches) -> None:
        self.proxy_socket = socket.socket()
        self.proxy_socket.bind(("127.0.0.1", 0))
        mark_as_own(os.fsencode(folder.state), self.proxy_socket)
        self._folder = folder
        self._caches = caches
        self._spares: list[bytes] = []

    @classmethod
    async def open(cls, folder: SessionFolder, caches: Caches) -> "Landlock":
        return cls(folder, caches)

    def stamp(self, permissions: Permissions, regions: tuple[Region, ...]) -> tuple[object, ...]:
        """A path is hidden by granting each one beside it, so a new neighbour needs a new rule."""
        hidden = tuple(region.path for region in regions if region.access == "hidden")
        changes = map(changed_at, _folders_above(hidden, permissions.user_home))
        return *changes, *granted_sockets(permissions).items()

    async def build(self, permissions: Permissions) -> Layout:
        permissions = spelled_out(self._caches.writable_in(permissions))
        unix = _UNIX_SOCKETS * filters_unix_sockets()
        scopes = (_ABSTRACT_SOCKETS | _SIGNALS) * (version() >= SCOPES_SIGNALS)
        rights = _ALL if version() >= _GOVERNS_TRUNCATION else _ALL & ~_TRUNCATE
        regions = regions_of(permissions)
        rules = [*_file_rules(regions, self._made_by_others())]
        rules += ((f"/dev/{name}", _FILE_RIGHTS) for name in _DEVICES)
        # The listener opens new terminals for commands, and keeps marks and journals.
        extra: list[Rule] = [("/dev/ptmx", _FILE_RIGHTS), ("/dev/pts", _FILE_RIGHTS)]
        extra.append((self._folder.state, _ALL))
        # A new file gets no rule in a folder that has a hidden path below it. The listener can
        # make up for that, but Landlock itself must hide the home's files and other sessions'.
        hidden = [each for each in regions if each.access == "hidden"]
        above = {*chain(*(each.writable_parents for each in hidden))}
        private = (permissions.user_home, self._folder.path, TMP)
        roots = above.intersection(permissions.write_roots)
        read_by_listener = {up for up in roots if not any(is_within(each, up) for each in private)}
        above = {up for up in above if not any(is_within(up, root) for root in read_by_listener)}
        extra += ((path, _ALL & ~_MAKE_DEVICES) for path in read_by_listener)
        copies = self._needed_copies(permissions)
        spares: tuple[bytes, ...] = ()
        if permissions.has_private_tmp:
            own = made_by(os.fsencode(self._folder.state))
            spares = self._make_spares(_MANY_SPARES if own else _FEW_SPARES)
            rules += ((path, _ALL & ~_MAKE_DEVICES) for path in (*own, *spares))
            extra.append((TMP, _MAKE_ENTRIES | _REMOVE | _MOVE))
        if permissions.journals:
            with suppress(OSError):  # A rule needs its folder. If this fails, so will the journal.
                permissions.journals.mkdir(0o700)
            # Without the right to read, it cannot be tricked into opening one for a command.
            extra.append((permissions.journals, _ALL & ~(_READ_FILE | _EXECUTE)))
        seccomp = seccomp_filter(
            os.uname().machine,
            namespaces=False,
            open_network=permissions.open_network,
            kernel_filters_unix=bool(unix),
            kernel_copies_descriptors=kernel_copies_descriptors(),
            grants_sockets=bool(permissions.sockets),
            listens_to_reads=bool(read_by_listener or copies),
        )
        confinement = confinement_for(permissions, self._folder, seccomp, [self._caches.moved])
        confinement = confinement._replace(
            spares=spares,
            above_hidden=tuple(map(os.fsencode, above)),
            read_by_listener=tuple(map(os.fsencode, read_by_listener)),
            copies=copies,
        )
        listener = _ruleset(rights, scopes)
        try:
            commands = _ruleset(rights | unix, scopes)
        except OSError:
            os.close(listener)
            raise
        _add_rules(rules, rights, listener, commands)
        _add_rules(extra, rights, listener)
        _add_rules([(permissions.temp, unix)], unix, commands)
        return Layout(confinement._replace(rulesets=("listener", "commands")), (listener, commands))

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        return invocation

    def close(self) -> None:
        self.proxy_socket.close()

    def _make_spares(self, count: int) -> tuple[bytes, ...]:
        """The files and folders that the listener moves into /tmp. A folder ends with a slash."""
        self._spares = [path for path in self._spares if os.access(path, os.F_OK)]
        folders = sum(path.endswith(b"/") for path in self._spares)
        files = len(self._spares) - folders
        for ending in [b"/"] * (count // 2 - folders) + [b""] * (count - files):
            path = os.fsencode(f"{self._folder.state}/spare-{os.urandom(6).hex()}") + ending
            (os.mkdir if ending else os.mknod)(path, 0o700)
            self._spares.append(path)
        return tuple(self._spares)

    def _needed_copies(self, permissions: Permissions) -> dict[bytes, bytes]:
        """Cargo, Yarn and git need files that are hidden, and no variable names all the copies."""
        of_git = git_config_files(permissions.user_home, permissions.git_configs)
        return {
            os.fsencode(resolved(original)): os.fsencode(copy)
            for original, copy in self._folder.replacements.items()
            if original.match(".cargo/config*")
            or original in of_git
            or (original.name in _READ_BY_YARN and _may_use_yarn(permissions.workspace))
        }

    def _made_by_others(self) -> Iterator[Path]:
        """What the other sessions have in /tmp."""
        for parent in {usual_parent(), self._folder.path.parent}:
            with suppress(OSError):
                for name in {*os.listdir(parent)} - {self._folder.path.name}:
                    made = made_by(os.fsencode(f"{parent}/{name}/state"))
                    yield from (Path(os.fsdecode(path)) for path in made)


def _may_use_yarn(workspace: Path) -> bool:
    """Reading through the listener is slower, so other projects are spared it."""

    def has(folder: Path, *names: str) -> bool:
        return any(os.access(folder / name, os.F_OK) for name in names)

    if has(workspace, "package.json") and not has(workspace, "package-lock.json", "pnpm-lock.yaml"):
        return True
    folders = (workspace, *workspace.parents, *islice(workspace.glob("*/"), 100))
    return any(has(folder, "yarn.lock") for folder in folders)


@lru_cache(maxsize=256)
def _folders_above(paths: tuple[Path, ...], home: Path) -> list[str]:
    return sorted({str(home), *(str(parent) for path in paths for parent in path.parents)})


def _file_rules(regions: tuple[Region, ...], more_hidden: Iterable[Path]) -> Iterator[Rule]:
    # The disks and the user's terminals are in /dev.
    hidden = [Path("/dev"), *(region.path for region in regions if region.access == "hidden")]
    hidden += more_hidden
    yield "/", _READ_FOLDER
    yield from _rules_except(Path("/"), hidden, _READ_FILE | _EXECUTE)
    for region in regions:
        if region.access == "read":
            yield from _rules_except(region.path, hidden, _READ_FILE | _EXECUTE)
        elif region.access == "write":
            yield from _rules_except(region.path, hidden, _ALL & ~_MAKE_DEVICES)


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


def _ruleset(handled: int, scopes: int) -> int:
    attributes = struct.pack("QQQ", handled, 0, scopes)
    return call("landlock_create_ruleset", attributes, len(attributes), 0)


def _add_rules(rules: Iterable[Rule], handled: int, *rulesets: int) -> None:
    for path, rights in rules:
        with suppress(OSError):  # What cannot be granted stays denied.
            _add_rule(path, rights & handled, rulesets)


def _add_rule(path: str | bytes | Path, rights: int, rulesets: Iterable[int]) -> None:
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        rights &= -1 if stat.S_ISDIR(os.fstat(fd).st_mode) else _FILE_RIGHTS
        for ruleset in rulesets:
            call("landlock_add_rule", ruleset, 1, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)
