"""Puts a supervisor into its sandbox: namespaces first, if it has them, then Landlock and seccomp.

bubblewrap builds the namespaces and exits. Open descriptors keep them alive, so any number of
supervisors can enter them later without running it again.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress

from triode.actors.supervisor.linux import call
from triode.actors.supervisor.messages import (
    EnterNetwork,
    MakeNamespaces,
    NamespacesMade,
    NetworkEntered,
    encode,
)
from triode.actors.supervisor.ports import listening_ports

_SHARED_MEMORY_BYTES = 2**30
# Root can write these even without capabilities, and they control the whole machine.
_KERNEL_CONTROLS = (b"/proc/sys", b"/proc/sysrq-trigger", b"/proc/irq", b"/proc/bus")

_CLONE_NEWNS, _CLONE_NEWIPC, _CLONE_NEWPID = 0x20000, 0x8000000, 0x20000000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT, _MS_BIND = 1, 2, 4, 8, 32, 4096
_NS_GET_USERNS = 0xB701
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_CAPABILITIES_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
_FIRST_FREE_PORT = "/proc/sys/net/ipv4/ip_unprivileged_port_start"
_SECCOMP_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_WAIT_KILLABLE_RECV, _RESTART_BEFORE_RECV = 32, 64


def make_namespaces(request: MakeNamespaces, fds: list[int], triode: socket.socket) -> None:
    """Answers the request. This process is left inside the namespaces, so it must then end."""
    mounted: list[bool] = []
    try:
        for name, fd in zip(request.namespaces, fds, strict=True):
            _enter(name, fd)
        for overlay in request.stale:
            with suppress(OSError):  # A remount drops the names that the kernel has cached.
                call("mount", None, overlay, None, _MS_REMOUNT, None)
        made = _run_bubblewrap(request.argv)
        if request.overlays is not None:
            for name in ("owner", "mnt", "net"):
                _enter(name, made[name])
            mounted = [_mount_overlay(*overlay) for overlay in request.overlays]
            made["proxy"] = socket.socket().detach()
            if request.opens_low_ports:  # It applies to the new network alone.
                with suppress(OSError), open(_FIRST_FREE_PORT, "wb") as setting:
                    setting.write(b"0")
    except OSError as error:
        triode.sendall(encode(NamespacesMade(str(error), [])))
    else:
        socket.send_fds(triode, [encode(NamespacesMade("", mounted))], list(made.values()))


def enter_network(request: EnterNetwork, fds: list[int], triode: socket.socket) -> None:
    """A socket stays in the network that it was made in, so triode can reach a job through one."""
    for name, fd in zip(request.namespaces, fds, strict=True):
        _enter(name, fd)
    made = [socket.socket(request.family).detach() for _ in range(request.sockets)]
    socket.send_fds(triode, [encode(NetworkEntered(listening_ports()))], made)


def enter_namespaces(fds: Mapping[str, int]) -> None:
    """Returns in a child, which is the first process of a new process namespace.

    When that child dies, the kernel kills all else in the namespace.
    """
    for name in ("session", "net", "owner", "mnt"):
        if name in fds:
            _enter(name, fds[name])
    call("unshare", _CLONE_NEWNS | _CLONE_NEWIPC | _CLONE_NEWPID)
    if os.fork():  # The host adopts the child.
        os._exit(0)
    inert = _MS_NOSUID | _MS_NODEV
    call("mount", b"proc", b"/proc", b"proc", inert | _MS_NOEXEC, None)
    for path in _KERNEL_CONTROLS:
        if os.path.exists(path):
            call("mount", path, path, None, _MS_BIND, None)
            flags = _MS_REMOUNT | _MS_BIND | _MS_RDONLY | inert | _MS_NOEXEC
            call("mount", None, path, None, flags, None)
    call("mount", b"tmpfs", b"/dev/shm", b"tmpfs", inert, b"size=%d" % _SHARED_MEMORY_BYTES)
    _enter("user", fds["user"])


def restrict_supervisor(ruleset: int | None, in_image: bool) -> None:
    """The listener acts for commands, so it gets no more rights than they have."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # An image's root expects to ignore modes. This holds only for the files of triode's own user.
    kept = _CAP_DAC_OVERRIDE * in_image
    call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), struct.pack("II16x", kept, kept))
    # Keeps commands, which run as the same user, out of this process's memory and descriptors.
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    if ruleset is not None:
        call("landlock_restrict_self", ruleset, 0)


def restrict_commands(ruleset: int | None, seccomp_filter: bytes) -> int:
    """Confines this thread and all that it starts. Returns the descriptor for the listener."""
    if ruleset is not None:
        call("landlock_restrict_self", ruleset, 0)
    instructions = ctypes.create_string_buffer(seccomp_filter)
    program = struct.pack("HP", len(seccomp_filter) // 8, ctypes.addressof(instructions))
    # From Linux 5.19, a signal need not restart a call that the listener is already making. From
    # 7.4, it need not fail a call that is still waiting for its turn.
    for flags in (_WAIT_KILLABLE_RECV | _RESTART_BEFORE_RECV, _WAIT_KILLABLE_RECV):
        try:
            return call("seccomp", _SECCOMP_SET_MODE_FILTER, _NEW_LISTENER | flags, program)
        except OSError as error:
            if error.errno == errno.EBUSY:
                reason = "another program already listens to this one's system calls"
                raise OSError(reason) from None
    return call("seccomp", _SECCOMP_SET_MODE_FILTER, _NEW_LISTENER, program)


def _enter(name: str, fd: int) -> None:
    try:
        call("setns", fd, 0)
    except OSError as error:
        # Two names may stand for one user namespace, which cannot be entered from itself.
        if error.errno != errno.EINVAL or name in ("mnt", "net"):
            raise OSError(f"cannot enter the {name} namespace: {error.strerror}") from None


def _run_bubblewrap(argv: list[bytes]) -> dict[str, int]:
    """Opens the namespaces of a shell that bubblewrap starts, and lets that shell end."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), number) for number in (0, 1, 2)]
            argv = [*argv, b"/bin/sh", b"-c", b"echo $$; read _"]
            bubblewrap = os.posix_spawn(argv[0], argv, {}, file_actions=streams)
        with ours.makefile("rb") as output:
            if not (pid := output.readline().strip()).isdigit():
                ours.shutdown(socket.SHUT_WR)
                raise OSError(os.fsdecode(pid + output.read()).strip() or "bubblewrap failed")
        made = {
            name: os.open(f"/proc/{int(pid)}/ns/{name}", os.O_RDONLY)
            for name in ("mnt", "net", "user")
        }
    os.waitpid(bubblewrap, 0)
    return {"owner": fcntl.ioctl(made["mnt"], _NS_GET_USERNS), **made}


def _mount_overlay(path: bytes, options: bytes) -> bool:
    with suppress(OSError):
        call("mount", b"overlay", path, b"overlay", 0, options)
        return True
    return False
