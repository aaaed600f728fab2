"""The Seatbelt profile that confines a command on macOS.

Among the rules for one operation, the last that matches wins. But a rule that names an operation,
such as `file-read-data`, wins over any later one for its family, such as `file-read*`. So whatever
one rule denies by name, the rule that allows it again must name too.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

from triode.pipeline.hosts import local_port
from triode.pipeline.paths import is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import access_to, boundaries, named_paths

# How the names of a session's folders under /var/folders begin.
APPLE_FOLDER_PREFIX = "triode_session_"

_READ, _WRITE = "file-read-data file-read-xattr", "file-write* file-link"
_RULES = {
    "write": f"(allow {_READ} {_WRITE} {{0}})",
    "read": f"(allow {_READ} {{0}})\n(deny {_WRITE} {{0}})",
    "hidden": f"(deny {_READ} {_WRITE} {{0}})",
}
# All of `sysctl-read` would include kern.procargs2, which gives any process's variables.
_SYSCTL_PREFIXES = (
    *("hw.", "machdep.", "sysctl.", "vm.loadavg", "vm.swapusage", "net.routetable."),
    *("kern.os", "kern.max", "kern.sysv.", "kern.tcsm_", "kern.proc.pid.", "kern.proc.pgrp."),
    *("kern.argmax", "kern.boottime", "kern.bootargs", "kern.hostname", "kern.ngroups"),
    *("kern.version", "kern.usrstack", "kern.secure_kernel", "kern.willshutdown"),
    *("kern.ipc.somaxconn", "kern.iossupportversion", "security.mac.lockdown_mode_state"),
)
# None of these starts a program, opens a URL or gives out a credential.
_SERVICES = (
    *("system.opendirectoryd.libinfo", "system.opendirectoryd.membership", "bsd.dirhelper"),
    *("system.logger", "logd", "system.notification_center", "PowerManagement.control"),
    *("cfprefsd.agent", "cfprefsd.daemon", "FSEvents", "fonts", "FontObjectsServer"),
    *("SystemConfiguration.configd", "SystemConfiguration.DNSConfiguration"),
)
# To check a certificate, these fetch the URLs in it, which is a way out of a closed network.
_TLS_SERVICES = ("trustd.agent", "ocspd", "SecurityServer")
# Those of Python, PyTorch and OpenMP.
_SHARED_MEMORY = ("/psm_", "/torch_", "/__KMP_REGISTERED_LIB_")


def _each(kind: str, values: Iterable[str], before: str = "") -> str:
    return " ".join(f'({kind} "{before}{value}")' for value in values)


# `(deny default)` does not cover process-info, file-link or the two fcntl commands, which change a
# file through a descriptor that is open only for reading.
_BASE = f"""\
(version 1)
(deny default)
(deny process-info* file-link)
(deny system-fcntl (fcntl-command 80 110))
(allow process-exec process-fork pseudo-tty ipc-posix-sem user-preference-read)
(allow process-info* signal (target self) (target same-sandbox))
(allow sysctl-read {_each("sysctl-name-prefix", _SYSCTL_PREFIXES)})
(allow sysctl-write {_each("sysctl-name", ("grade_cputype", "tcsm_enable"), "kern.")})
(allow mach-lookup {_each("global-name", _SERVICES, "com.apple.")})
(allow mach-lookup (local-name "com.apple.cfprefsd.agent"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow ipc-posix-shm-read* {_each("ipc-posix-name-prefix", ("apple.cfprefs.", "apple.shm."))})
(allow ipc-posix-shm* {_each("ipc-posix-name-prefix", _SHARED_MEMORY)})
(allow system-socket (socket-domain AF_UNIX))
(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow file-read*)
(deny {_READ} (regex #"^/dev/(r?disk|bpf|tty.)"))
(deny {_READ} (regex #"^/private/var/folders/[^/]+/[^/]+/[0CT]/{APPLE_FOLDER_PREFIX}"))
(allow file-write-data file-ioctl (subpath "/dev/fd")
  {_each("literal", ("null", "zero", "tty", "ptmx", "dtracehelper"), "/dev/")})
(allow {_READ} file-write*
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))"""
_OPEN_NETWORK = """\
(allow network-bind network-inbound (local ip))
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name "com.apple.networkd") (global-name "com.apple.dnssd.service"))"""

_Parameter = Callable[[Path | str], str]


def seatbelt_arguments(
    permissions: Permissions, proxy_port: int, reserved: Iterable[int], terminal: str | None
) -> list[str]:
    """For `sandbox-exec`. No server may take one of the `reserved` ports.

    Paths go in as parameters, so no name can be read as a rule.
    """
    names: dict[str, str] = {}

    def parameter(path: Path | str) -> str:
        return f'(param "{names.setdefault(str(path), f"PATH{len(names)}")}")'

    rules = [_BASE, *_file_rules(permissions, parameter), *_socket_rules(permissions, parameter)]
    if permissions.open_network:
        rules.append(_OPEN_NETWORK)
    else:
        rules += _port_rules(permissions, proxy_port, reserved)
    if permissions.open_network or permissions.hosts.allow:
        rules.append(f"(allow mach-lookup {_each('global-name', _TLS_SERVICES, 'com.apple.')})")
    if terminal:
        rules.append(f"(allow {_READ} file-write-data (literal {parameter(terminal)}))")
    return ["-p", "\n".join(rules), *(f"-D{name}={path}" for path, name in names.items()), "--"]


def _file_rules(permissions: Permissions, parameter: _Parameter) -> Iterator[str]:
    home, paths = permissions.user_home, (*named_paths(permissions), *permissions.guarded)
    limits = boundaries(paths, permissions)
    # One rule hides the home's dot-files, also those made later. The exceptions follow it.
    dot_files = {path for path in paths if path.parent == home and path.name.startswith(".")}
    listed = {path for path, _ in limits} - dot_files | {*filter(permissions.can_read, dot_files)}
    outer = {path for path in listed if is_within(home, path)}

    def rule(path: Path) -> str:
        return _RULES[access_to(path, permissions)].format(f"(subpath {parameter(path)})")

    yield from map(rule, sorted(outer))
    yield _RULES["hidden"].format(f"(prefix {parameter(str(home).rstrip('/') + '/.')})")
    yield from map(rule, sorted(listed - outer))
    # pytest and bundlers list the folders above the workspace.
    for folder in filterfalse(permissions.can_read, permissions.workspace.parents):
        yield f"(allow file-read-data (literal {parameter(folder)}))"
    # Rules go by name, so moving a folder away from above a limit, or into place there, lifts it.
    above = {parent for path, access in limits if access != "write" for parent in path.parents}
    pinned = filter(permissions.can_write, {*above, permissions.temp, *permissions.writable})
    for path in sorted(pinned):
        yield f"(deny file-write-unlink file-write-create (literal {parameter(path)}))"


def _socket_rules(permissions: Permissions, parameter: _Parameter) -> Iterator[str]:
    """A socket in the workspace may be the user's, so only those in $TMPDIR count as own."""
    own = f"unix-socket (subpath {parameter(permissions.temp)})"
    yield f"(allow network-bind network-inbound (local {own}))"
    yield f"(allow network-outbound (remote {own}))"
    for path in filterfalse(permissions.is_sealed, permissions.sockets):
        yield f"(allow network-outbound (remote unix-socket (literal {parameter(path)})))"


def _port_rules(
    permissions: Permissions, proxy_port: int, reserved: Iterable[int]
) -> Iterator[str]:
    """A rule cannot tell whose server has a port, so a command reaches its own by the proxy."""
    hosts = permissions.hosts
    yield '(allow network-bind network-inbound (local tcp "localhost:*"))'
    for port in sorted({proxy_port, *reserved}):
        yield f'(deny network-bind (local tcp "localhost:{port}"))'
    if hosts.admits("127.0.0.1"):
        yield '(allow network-outbound (remote tcp "localhost:*"))'
    for port in filter(None, map(local_port, (*hosts.allow, *hosts.deny))):
        verdict = "allow" if hosts.admits("127.0.0.1", port) else "deny"
        yield f'({verdict} network-outbound (remote tcp "localhost:{port}"))'
    yield f'(allow network-outbound (remote tcp "localhost:{proxy_port}"))'
