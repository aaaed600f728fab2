"""The Seatbelt profile that confines a command on macOS. In it, the last matching rule wins."""

from itertools import filterfalse

from triode.pipeline.hosts import local_port
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import boundaries, named_paths

_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem user-preference-read)
(allow signal process-info* (target same-sandbox))
(allow file-read*)
(deny file-read-data (regex #"^/dev/(r?disk|tty.)"))
(allow file-write-data file-ioctl
  (literal "/dev/null" "/dev/zero" "/dev/tty" "/dev/ptmx" "/dev/dtracehelper") (subpath "/dev/fd"))
(allow mach-lookup (global-name
  "com.apple.system.opendirectoryd.libinfo" "com.apple.system.opendirectoryd.membership"
  "com.apple.system.logger" "com.apple.logd" "com.apple.bsd.dirhelper" "com.apple.trustd.agent"))
(allow system-socket (socket-domain AF_UNIX))
(allow network-bind network-inbound (local unix-socket (subpath (param "TEMP"))))
(allow network-outbound (remote unix-socket (subpath (param "TEMP"))))"""
_OPEN_NETWORK = """\
(allow network-bind network-inbound (local ip))
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name
  "com.apple.SystemConfiguration.configd" "com.apple.SystemConfiguration.DNSConfiguration"))"""
_TERMINAL = '(allow file-read* file-write-data file-ioctl (literal (param "TERMINAL")))'
_RULES = {
    "write": "(allow file-read* file-write* {0})",
    "read": "(allow file-read* {0})\n(deny file-write* {0})",
    "hidden": "(deny file-read-data file-read-xattr file-write* {0})",
}


def seatbelt_arguments(
    permissions: Permissions, proxy_port: int | None, terminal: str | None
) -> list[str]:
    """For `sandbox-exec`. Paths go in as parameters, so no name can be read as a rule."""
    rules, values = [_BASE], {"TEMP": str(permissions.temp)}

    def parameter(path: object) -> str:
        name = f"PATH{len(values)}"
        values[name] = str(path)
        return f'(param "{name}")'

    limits = boundaries((*named_paths(permissions), *permissions.guarded), permissions)
    rules += [_RULES[access].format(f"(subpath {parameter(path)})") for path, access in limits]
    # Rules go by name, so renaming a folder above a limit would lift it.
    above = {parent for path, access in limits if access != "write" for parent in path.parents}
    pinned = filter(permissions.can_write, sorted(above))
    rules += [f"(deny file-write-unlink (literal {parameter(path)}))" for path in pinned]
    if permissions.open_network:
        rules.append(_OPEN_NETWORK)
    else:
        granted = filter(None, map(local_port, permissions.hosts.allow))
        ports = [port for port in granted if permissions.hosts.admits("127.0.0.1", port)]
        for port in filter(None, [proxy_port, *ports]):
            rules.append(f'(allow network-outbound (remote ip "localhost:{port}"))')
    for path in filterfalse(permissions.is_sealed, permissions.sockets):
        rules.append(f"(allow network-outbound (remote unix-socket (literal {parameter(path)})))")
    if terminal:
        rules.append(_TERMINAL)
        values["TERMINAL"] = terminal
    return ["-p", "\n".join(rules), *(f"-D{name}={value}" for name, value in values.items()), "--"]
