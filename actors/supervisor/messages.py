"""What triode and a supervisor send each other.

A request is a length, a marshalled tuple and perhaps descriptors. The first one to a new process
is `Confinement`, `MakeNamespaces` or `EnterNetwork`; after a `Confinement` come `Run`, `Signal`
and `JournalSpec`.

A supervisor reports on a command in lines: `started`; `listen ADDRESS PORT ASKED_PORT` for each TCP
server; `exit STATUS` when the program ends; `refused HEX` for each of the last paths that it was
kept from writing; and `alone` once none of its processes is left. If it changed files, there is
also `journalled BYTES FAILURE`, and `aside FROM TO` for what it moved to a scratch folder.
`switched` answers a `JournalSpec`. With a network but no listener, `program PID` follows `started`.
Any other line is an error.
"""

import errno
import marshal
import os
import socket
from typing import NamedTuple

MAX_FDS = 16
_LENGTH_BYTES = 8
# The listener sends a connection to this address to the proxy, which then needs no password.
PROXY_ALIAS = "127.0.3.128", 3128
CONFIRM = b"?"  # Sent to the host with a socket, it is sent back once that has arrived.
PLAIN_CONNECTED = b"+"  # The proxy's whole answer to a `PLAIN` request that succeeds.


class Confinement(NamedTuple):
    """The sandbox that a supervisor enters. With no `filter`, it stays outside.

    Its descriptors are those of the `namespaces`, and then of the Landlock `rulesets`.
    """

    filter: bytes = b""
    calls: dict[int, str] = {}  # The system calls that the filter hands to the listener.
    namespaces: tuple[str, ...] = ()
    # "listener" confines the whole supervisor, and "commands" also confines what it starts.
    rulesets: tuple[str, ...] = ()
    # Of these paths, the deepest one that holds a file says whether it may be changed.
    project_folders: tuple[bytes, ...] = ()
    scratch_folders: tuple[bytes, ...] = ()
    read_only: tuple[bytes, ...] = ()
    # Those of the project's folders that are its repository's git folders, the shared one last.
    git_folders: tuple[bytes, ...] = ()
    # For finding what the git settings of a nested repository point at.
    git_configs: tuple[bytes, ...] = ()
    home: bytes = b""
    temp: bytes = b""
    state: bytes = b""  # A folder that only the listener writes.
    # For shared_tmp.py, if there is no mount at /tmp.
    spares: tuple[bytes, ...] = ()
    above_hidden: tuple[bytes, ...] = ()  # The writable folders that have a hidden path below them.
    # For reads.py: writable folders where Landlock hides a path from commands but not from the
    # listener, and the copy to read in place of each of some hidden files.
    read_by_listener: tuple[bytes, ...] = ()
    copies: dict[bytes, bytes] = {}
    open_network: bool = False
    sockets: tuple[tuple[int, int], ...] = ()  # The device and inode of each granted unix socket.
    in_image: bool = False
    alias: tuple[bytes, ...] = ()  # A folder's second path, and then its real one.


class MakeNamespaces(NamedTuple):
    """Runs bubblewrap inside the given namespaces, and answers with those that it made.

    The answer is `NamespacesMade`, with the descriptors in the order of `NAMESPACES`.
    """

    argv: list[bytes]
    namespaces: tuple[str, ...]
    # For a session's first namespaces: each overlay's mount point and options. Those namespaces
    # also have a network, so the answer ends with a socket of it, for the proxy to listen on.
    overlays: list[tuple[bytes, bytes]] | None
    stale: tuple[bytes, ...] = ()  # Overlays that must first forget what they have looked up.
    opens_low_ports: bool = False


class NamespacesMade(NamedTuple):
    error: str
    mounted: list[bool]  # Which of the overlays the kernel accepted.


# "owner" is the user namespace that owns the mounts. It may lie above the one named "user".
NAMESPACES = ("owner", "mnt", "net", "user")


class EnterNetwork(NamedTuple):
    """Answers with `NetworkEntered` and new TCP sockets, from inside the given namespaces."""

    namespaces: tuple[str, ...]
    family: int
    sockets: int


class NetworkEntered(NamedTuple):
    listening_ports: set[int]


class Network(NamedTuple):
    """What the listener needs for one command's TCP calls."""

    proxy_port: int = 0
    token: bytes = b""
    reserved: tuple[int, ...] = ()  # The ports of the machine that a server may not take.


class JournalSpec(NamedTuple):
    """Where to log changes to files. Sent while a command runs, it replaces that command's."""

    folder: bytes
    root: bytes  # The workspace.
    head: str | None  # Its branch and commit, for the journal's first record.
    room: int  # How many bytes of content may be saved. Generated files have as many again.
    thread: str = ""


class Run(NamedTuple):
    """Starts a command. It has a descriptor for each of `fd_numbers`, to get that number."""

    argv: list[bytes]
    env: bytes  # NAME=VALUE for each variable, with a NUL between them.
    cwd: bytes
    umask: int | None
    fd_numbers: tuple[int, ...]
    tty: bool
    journal: tuple[bytes, bytes, str | None, int, str] | None  # The fields of a `JournalSpec`.
    network: tuple[int, bytes, tuple[int, ...]]  # A `Network`, which cannot be marshalled itself.


class Signal(NamedTuple):
    """SIGINT goes to the command's process group; SIGTERM and SIGKILL to its whole tree."""

    number: int


Message = (
    Confinement
    | MakeNamespaces
    | NamespacesMade
    | EnterNetwork
    | NetworkEntered
    | Run
    | Signal
    | JournalSpec
)
_KINDS = (
    Confinement,
    MakeNamespaces,
    NamespacesMade,
    EnterNetwork,
    NetworkEntered,
    Run,
    Signal,
    JournalSpec,
)


def encode(message: Message) -> bytes:
    body = marshal.dumps((_KINDS.index(type(message)), tuple(message)))
    return len(body).to_bytes(_LENGTH_BYTES) + body


def receive(source: socket.socket) -> tuple[Message | None, list[int]]:
    """The next message and its descriptors, or None once the other end has closed."""
    try:
        head, fds, flags, _ = socket.recv_fds(source, _LENGTH_BYTES, MAX_FDS)
        size, body = int.from_bytes(head), b""
        while len(body) < size and (data := source.recv(size - len(body))):
            body += data
    except ConnectionError:
        return None, []
    if flags & socket.MSG_CTRUNC:  # The kernel drops those for which this process has no room.
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if not head or len(body) < size:
        return None, fds
    kind, fields = marshal.loads(body)
    return _KINDS[kind](*fields), fds
