"""The bubblewrap back end, which gives each command its own mounts and process namespace.

A session's commands share a network and copy-on-write caches. A short-lived helper makes the
namespaces for those, and each command joins them through `nsenter`.
"""

import os
import re
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from signal import SIGINT, SIGKILL, Signals

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.sandbox import landlock
from triode.actors.sandbox.backend import (
    Invocation,
    ProcessTree,
    existing_caches,
    redirected_caches,
    stream_pair,
)
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.system.spawn import reap, run_briefly, start_process
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region, mount_arguments
from triode.pipeline.sandbox.seccomp import call_number, seccomp_filter

# Mounts each overlay, then sends us its pid, the result of each mount, and a socket of the new
# network for the proxy to listen on.
_PERL_MAKE_NAMESPACES = (
    "($mount, $send, @overlays) = @ARGV; $message = $$; $type = 'overlay';"
    "$message .= ' ' . syscall $mount, $type, $at, $type, 0, $how"
    " while ($at, $how) = splice @overlays, 0, 2;"
    "socket S, 2, 1, 0; $data = pack 'pQ', $message, length $message;"
    "$rights = pack 'Qiii x4', 20, 1, 1, fileno S;"
    "syscall $send, 0, pack('x16 pQ pQ x8', $data, 1, $rights, 24), 0; <STDIN>"
)
_NAMESPACE_SECONDS = 10

_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--as-pid-1"),
    *("--cap-drop", "ALL", "--die-with-parent"),
)
# Pid 1 of the sandbox: apply the Landlock rules, run the shell, and report as backend.py says.
# Perl starts in a tenth of Python's time. Writing `started` fails, and nothing runs, if triode died
# before the parent-death signal was armed.
_PERL_SUPERVISOR = (
    "$rules = shift; $rules < 0 or !syscall(446, $rules + 0, 0) && open(R, qq(<&=$rules))"
    " && close R or die qq(Landlock: $!\\n);"
    "$SIG{$_} = 'DEFAULT' for INT, QUIT, HUP; $SIG{TERM} = sub { kill TERM, -1 };"
    "$shell = fork // die qq(fork: $!\\n); $shell or syswrite(STDERR, qq(started\\n))"
    " && open(STDERR, '>&1') && exec(@ARGV), die qq($ARGV[0]: $!\\n);"
    "$_ == $shell and syswrite STDERR, 'exit ' . ($? & 127 ? $? & 127 | 128 : $? >> 8) . qq(\\n)"
    " while ($_ = wait) > 0; syswrite STDERR, qq(alone\\n)"
)
_SHELL_SUPERVISOR = (
    'trap : INT; echo started >&2 || exit; "$@" 2>&1; echo exit $? >&2;'
    "while kill -0 -1; do sleep 0.01; done 2>/dev/null; echo alone >&2"
)


class Programs(Struct, frozen=True):
    """The paths of bubblewrap and of the optional programs that it is used with."""

    bwrap: str
    perl: str | None
    nsenter: str | None
    setsid: str | None
    # Version 0.7 added `--size`.
    can_size: bool = True

    def limits(self) -> list[str]:
        found = {
            "Without perl and nsenter, each command has its own network, with no way out to "
            "allowed hosts, and starts with empty caches.": not (self.perl and self.nsenter),
            "No unix sockets: telling a command's own from the host's needs perl and a newer "
            "kernel.": not (self.perl and landlock.filters_unix_sockets()),
            "Without setsid, Ctrl-C does not reach a command on a terminal.": not self.setsid,
            "This bubblewrap cannot cap the size of /dev/shm.": not self.can_size,
        }
        return [limit for limit, applies in found.items() if applies]


async def probe(programs: Programs) -> Programs | str:
    """The programs, if bubblewrap works here; else why it does not."""
    size = ["--size", "4096"] * programs.can_size
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "--perms", "0111", *size]
    argv = [programs.bwrap, *_ISOLATION, "--unshare-net", *mounts, "--tmpfs", "/dev/shm"]
    succeeded, reason = await run_briefly([*argv, "/bin/sh", "-c", ":"], "stderr")
    if succeeded:
        return programs
    if "--size" in reason and programs.can_size:
        return await probe(replace(programs, can_size=False))
    return reason.strip() or f"{programs.bwrap} failed"


class _Namespaces(Struct, frozen=True):
    """The namespaces that a session's commands share. Open descriptors keep them alive."""

    descriptors: dict[str, int]
    listener: socket.socket
    # Each cache, with the view of it that takes the session's writes.
    overlays: tuple[tuple[Path, Path], ...]

    def nsenter_arguments(self, *, network: bool) -> list[str]:
        options = {"user": "user", "mnt": "mount"} | ({"net": "net"} if network else {})
        fds = f"/proc/{os.getpid()}/fd"
        paths = (f"--{option}={fds}/{self.descriptors[kind]}" for kind, option in options.items())
        return ["--preserve-credentials", *paths]

    def close(self) -> None:
        self.listener.close()
        for fd in self.descriptors.values():
            os.close(fd)


class Bubblewrap:
    """The `Backend` for Linux with user namespaces."""

    nests_read_only = True

    def __init__(
        self,
        programs: Programs,
        folder: SessionFolder,
        env: dict[str, str],
        shared: _Namespaces | None,
    ) -> None:
        self._programs = programs
        self._shared = shared
        self._overlays = shared.overlays if shared else ()
        self._empty_file = folder.path / "empty"
        self._empty_file.touch()
        own_sockets = programs.perl and landlock.filters_unix_sockets()
        self._ruleset = landlock.socket_ruleset(folder.temp) if own_sockets else None
        self.listener = shared.listener if shared else None
        self.variables = redirected_caches(env, folder.temp, dict(self._overlays))

    @classmethod
    async def open(
        cls, programs: Programs, folder: SessionFolder, env: dict[str, str]
    ) -> "Bubblewrap":
        shared = None
        if programs.perl and programs.nsenter:
            caches = existing_caches(env)
            shared = await _make_namespaces(programs.bwrap, programs.perl, caches, folder.path)
        return cls(programs, folder, env, shared)

    async def start(
        self, invocation: Invocation, permissions: Permissions, regions: tuple[Region, ...]
    ) -> ProcessTree:
        rulesets = [] if self._ruleset is None else [self._ruleset]
        calls = seccomp_filter(
            os.uname().machine, internet=True, unix=bool(rulesets), ipc=True, modes=True
        )
        # In a file, since anyone can read a command line, and it has the variables.
        options = os.fsencode("\0".join([*self._options(invocation, permissions, regions), ""]))
        with ExitStack() as theirs, ExitStack() as ours:
            report, reporter = stream_pair()
            ours.enter_context(report.socket)
            theirs.enter_context(reporter)
            files = {
                "--args": _memory_file(options, theirs),
                "--seccomp": _memory_file(calls, theirs),
                # Not a pipe: if that broke with triode, bubblewrap's child would wait for ever.
                "--info-fd": _memory_file(b"", ours),
            }
            argv = [*self._nsenter_command(permissions), self._programs.bwrap]
            argv += [word for option, fd in files.items() for word in (option, str(fd))]
            outer = start_process(
                [*argv, *self._supervisor(invocation.tty), *invocation.argv],
                stdin=invocation.stdin,
                stdout=invocation.output,
                stderr=reporter,
                pass_fds=(*files.values(), *rulesets, *invocation.passed),
                umask=-1 if invocation.umask is None else invocation.umask,
            )
            ours.pop_all()
        return _NamespaceTree(outer, report, files["--info-fd"])

    def close(self) -> None:
        if self._shared:
            self._shared.close()
        if self._ruleset is not None:
            os.close(self._ruleset)

    def _nsenter_command(self, permissions: Permissions) -> list[str]:
        if not (self._shared and self._programs.nsenter):
            return []
        return [
            self._programs.nsenter,
            *self._shared.nsenter_arguments(network=not permissions.open_network),
        ]

    def _options(
        self, invocation: Invocation, permissions: Permissions, regions: tuple[Region, ...]
    ) -> list[str]:
        programs = self._programs
        return [
            *_ISOLATION,
            *([] if self._shared or permissions.open_network else ["--unshare-net"]),
            *([] if invocation.tty and programs.setsid else ["--new-session"]),
            *mount_arguments(
                permissions, regions, self._overlays, self._empty_file, programs.can_size
            ),
            *("--chdir", str(invocation.cwd)),
            *(word for variable in invocation.env.items() for word in ("--setenv", *variable)),
        ]

    def _supervisor(self, tty: bool) -> list[str]:
        perl, setsid = self._programs.perl, self._programs.setsid
        terminal = [setsid, "-c"] if tty and setsid else []
        if not perl:
            return [*terminal, "/bin/sh", "-c", _SHELL_SUPERVISOR, "sh"]
        ruleset = -1 if self._ruleset is None else self._ruleset
        return [*terminal, perl, "-C0", "-e", _PERL_SUPERVISOR, "--", str(ruleset)]


class _NamespaceTree:
    """A command's processes.

    When their pid 1 dies, the kernel kills all else in the namespace before bubblewrap exits.
    """

    def __init__(
        self, outer: subprocess.Popen[bytes], report: trio.SocketStream, info: int
    ) -> None:
        self.report = report
        self._outer = outer
        self._info = info

    async def signal(self, number: Signals) -> None:
        # Killing bubblewrap itself during its set-up would leave its child behind.
        while self._outer.poll() is None:
            if found := re.search(rb'"child-pid": (\d+)\D', os.pread(self._info, 200, 0)):
                with suppress(ProcessLookupError):
                    (os.killpg if number == SIGINT else os.kill)(int(found[1]), number)
                return
            await trio.sleep(0.001)

    async def aclose(self) -> None:
        try:
            await self.signal(SIGKILL)
            with suppress(trio.BrokenResourceError):
                async for _ in self.report:  # It ends when bubblewrap exits.
                    pass
        finally:
            self.report.socket.close()
            os.close(self._info)
            await reap(self._outer, 1)


async def _make_namespaces(
    bwrap: str, perl: str, caches: list[Path], folder: Path
) -> _Namespaces | None:
    views = [(cache, folder / f"cache{number}" / "view") for number, cache in enumerate(caches)]
    argv = [bwrap, "--unshare-user", "--unshare-net", "--cap-add", "ALL", "--dev-bind", "/", "/"]
    argv += [perl, "-e", _PERL_MAKE_NAMESPACES]
    argv += [str(call_number(name, os.uname().machine)) for name in ("mount", "sendmsg")]
    argv += [argument for cache, view in views for argument in _overlay(cache, view)]
    ours, theirs = socket.socketpair()
    with theirs:
        helper = start_process(argv, stdin=theirs)
    try:
        with trio.move_on_after(_NAMESPACE_SECONDS):
            await trio.lowlevel.wait_readable(ours)
            return _receive_namespaces(ours, views)
        return None
    finally:
        ours.close()
        with trio.CancelScope(shield=True):
            await reap(helper, 1)


def _overlay(cache: Path, view: Path) -> tuple[str, str]:
    layers = {"upperdir": view.with_name("upper"), "workdir": view.with_name("work")}
    for path in (view, *layers.values()):
        path.mkdir(parents=True, exist_ok=True)
    escapes = str.maketrans({char: f"\\{char}" for char in "\\,:"})
    layers["lowerdir"] = cache
    options = (f"{name}={str(path).translate(escapes)}" for name, path in layers.items())
    return str(view), ",".join([*options, "userxattr"])


def _receive_namespaces(
    helper: socket.socket, views: list[tuple[Path, Path]]
) -> _Namespaces | None:
    message, fds, _, _ = socket.recv_fds(helper, 1024, 1)
    if not fds:
        return None
    pid, *results = message.decode().split()
    listener = socket.socket(fileno=fds[0])
    listener.set_inheritable(False)
    kinds = ("user", "mnt", "net")
    descriptors = {kind: os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds}
    mounted = tuple(view for view, result in zip(views, results, strict=True) if result == "0")
    return _Namespaces(descriptors, listener, mounted)


def _memory_file(data: bytes, stack: ExitStack) -> int:
    fd = os.memfd_create("bwrap")
    stack.callback(os.close, fd)
    os.pwrite(fd, data, 0)
    return fd
