"""Reading a failed command's output for what the sandbox blocked."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.sandbox.folder import in_private_tmp, locate
from triode.actors.sandbox.grants import (
    is_granted_to_read,
    is_socket,
    narrowest_grant,
    nearest_existing,
)
from triode.actors.sandbox.permissions import unwritable
from triode.actors.sandbox.process import Process
from triode.actors.system.files import resolved
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.paths import PROTECTED_NAMES
from triode.pipeline.policy.permissions import Permissions

# These patterns are compiled on first use, to keep start-up fast.
_READ_ONLY = r"(?i)read-only file system|EROFS"
_REFUSED = r"(?i)permission denied|not permitted|EACCES|EPERM|resource busy"
_MISSING = r"(?i)no such file|ENOENT"
_OFFLINE = (
    r"(?i)could not resolve|failure in name resolution|network is unreachable|EAI_AGAIN|ENETUNREACH"
    r"|name or service not known|getaddrinfo"
)
_SOCKET = r"(?i)socket|connect|\.sock\b|\bbind\b|\blisten\b"
_SKIPPED_BY_GIT = r"^(error|warning): unable to (unlink|create file) "
_NO_TRUST_SERVICE = r"OSStatus:? -26276"
_PTRACE = r"LeakSanitizer has encountered a fatal error|ptrace.*not permitted"
# How a message names a path: in quotes, before the reason, or as any absolute path.
_NAMES = (
    r"""(?<!\w)['"‘`]([^'"‘’`]+)['"’`]""",
    r"(?i)([^\s:]+): (?:read-only|permission|operation|no such|device)",
    r"(?<![\w:/.])/[^\s:'\",)]+",
)
_ESCALATE = 'run it again with sandbox_permissions: "require_escalated"'
_IF_NEEDED = f"If that is needed, {_ESCALATE}."
_OWN_TCP_ON_MACOS = ' To reach your own TCP server without the proxy, grant ["localhost"].'
_LEFT_BY_GIT = (
    " If git went on without those files, they now show as changed: use the grant to run "
    "`git restore` on them, or to delete those that HEAD does not have."
)
_MAX_LINES, _MAX_LINE_LENGTH, _MAX_PATHS = 60, 1000, 4


class Denial(Struct, frozen=True):
    """What the sandbox blocked, explained for the model.

    `paths`, `hosts` and `sockets` are the narrowest grant that would help. With none, none would.
    """

    cause: str
    paths: tuple[Path, ...] = ()
    hosts: tuple[str, ...] = ()
    sockets: tuple[str, ...] = ()
    hidden: tuple[Path, ...] = ()  # The blocked paths that commands may not even read.
    is_write: bool = False  # It was a write to something that is not hidden.
    advice: str = ""  # How to ask for the rights that would help.

    @property
    def message(self) -> str:
        return f"{self.cause} {self.advice}".rstrip()


def explain_denial(
    output_tail: str,
    exit_code: int,
    cwd: Path,
    permissions: Permissions,
    blocked_hosts: Iterable[str] = (),
    refused_paths: Sequence[Path] = (),
) -> Denial | None:
    """The last two arguments are what the proxy and the listener refused the process.

    Many programs get on without a refused write, so one counts only if the output names it, or if
    the command failed without a word.
    """
    if not permissions.confined:
        return None
    if hosts := tuple(blocked_hosts):
        return _host_denial(hosts, permissions)
    last = (line[:_MAX_LINE_LENGTH] for line in output_tail.splitlines()[-_MAX_LINES:])
    lines = [line for line in last if line.strip("~^ ")]  # Without a traceback's underlining.
    if exit_code and not lines and refused_paths:
        return _path_denial([refused_paths[-1]], permissions)
    if exit_code == 0:
        # A later command or a pipe often hides the status; only this error is unmistakable.
        lines = [line for line in lines if line.endswith(": Read-only file system")]
    if sockets := _blocked_sockets(lines, permissions):
        cause = f"The sandbox blocked the socket {', '.join(sockets)}."
        return Denial(cause, sockets=sockets, advice=_grant_advice(sockets))
    found = (_blocked_paths(line, cwd, permissions, refused_paths) for line in lines)
    blocked = [path for paths in found for path in paths]
    if blocked:
        denial = _path_denial(list(dict.fromkeys(blocked))[:_MAX_PATHS], permissions)
        left = _LEFT_BY_GIT if _found(_SKIPPED_BY_GIT, lines) else ""
        return replace(denial, advice=denial.advice + left)
    if limit := next((m for line in lines for m in _landlock_limits(line, cwd, permissions)), None):
        return Denial(f"{limit}.", advice=f"Or {_ESCALATE}.")
    # A traceback names the call a few lines above the error.
    refusals = [
        " ".join(lines[: n + 1][-4:]) for n, line in enumerate(lines) if re.search(_REFUSED, line)
    ]
    if _found(_SOCKET, refusals):
        advice = f"If that is needed, {_ESCALATE} and grant its path."
        advice += _OWN_TCP_ON_MACOS * (sys.platform == "darwin")
        return Denial("The sandbox blocked a socket.", advice=advice)
    if _found(_NO_TRUST_SERVICE, lines):
        return Denial(
            "macOS checks certificates only for a command that starts with a host allowed.",
            advice=f"If that is needed, {_ESCALATE} and grant the host.",
        )
    if _found(_PTRACE, lines):
        return Denial(
            "The sandbox blocks ptrace, which debuggers and LeakSanitizer use. Set "
            "ASAN_OPTIONS=detect_leaks=0.",
            advice=f"Or {_ESCALATE}.",
        )
    if not permissions.open_network and _found(_OFFLINE, lines):
        return Denial("The sandbox blocks direct network access.", advice=_IF_NEEDED)
    if _found(_READ_ONLY, lines):
        return Denial("The sandbox blocked a write.", is_write=True, advice=_IF_NEEDED)
    return None


def denial_of(
    process: Process, output: str, status: int, cwd: Path, permissions: Permissions
) -> str | None:
    """What the sandbox blocked, if that seems to be why a program failed. It is for the user."""
    # Many tools look for updates unasked, so a blocked host counts only if the output tells.
    blocked = process.blocked_hosts
    hosts = [host for host in blocked if re.search(f"(?i){re.escape(host)}|proxy|tunnel", output)]
    denial = explain_denial(output, status, cwd, permissions, hosts, process.refused_paths)
    return denial.cause if denial else None


def hidden_from_tools(path: Path, permissions: Permissions, may_escalate: bool) -> str:
    """For a tool that triode runs itself, and that cannot ask for a grant as a command can."""
    refusal = f"The sandbox does not allow access to {path}."
    if not may_escalate or permissions.is_sealed(path) or is_granted_to_read(path, permissions):
        return refusal
    return f"{refusal} Use a command. {_grant_advice([str(path)]).replace(' again', '')}"


def _found(pattern: str, lines: list[str]) -> bool:
    return any(re.search(pattern, line) for line in lines)


def _blocked_sockets(lines: list[str], permissions: Permissions) -> tuple[str, ...]:
    about = (line for line in lines if re.search(_SOCKET, line) and "\0" not in line)
    named = (resolved(name) for line in about for name in re.findall(r"/[^\s:'\",()]+", line))
    theirs = (
        path for path in named if is_socket(path) and not path.is_relative_to(permissions.temp)
    )
    closed = (
        path for path in theirs if not (path in permissions.sockets or permissions.is_sealed(path))
    )
    return tuple(dict.fromkeys(map(str, closed)))[:_MAX_PATHS]


def _blocked_paths(
    line: str, cwd: Path, permissions: Permissions, known: Sequence[Path]
) -> Iterator[Path]:
    refused = re.search(_READ_ONLY, line) or (
        re.search(_REFUSED, line) and not re.search(_SOCKET, line)
    )
    if not (refused or re.search(_MISSING, line)) or "\0" in line:
        return
    for path in filterfalse(permissions.is_in_image, _paths_in(line, cwd, permissions, known)):
        if not permissions.can_read(path):
            # The shell leaves a pattern as it is when it cannot list the folder.
            named = path.parent if "*" in path.name else path
            if os.path.exists(named) and not permissions.can_read(named):
                yield named
        elif path not in known and in_private_tmp(path, permissions):
            continue  # It is the session's own, so its mode is what refused the command.
        elif (
            refused
            and unwritable(permissions, [path])
            and os.access(nearest_existing(path), os.W_OK)
        ):
            yield path


def _landlock_limits(line: str, cwd: Path, permissions: Permissions) -> Iterator[str]:
    """What Landlock refused in a writable folder for the sake of a hidden path, and what to do."""
    if "permission denied" not in line.lower() or "\0" in line:
        return
    for path in filter(permissions.can_write, _paths_in(line, cwd, permissions)):
        if not os.access(nearest_existing(path), os.W_OK | os.X_OK):
            continue
        hidden = filter(os.path.exists, permissions.hidden)
        above_hidden = {up for each in hidden for up in each.parents}
        if os.path.isfile(path) and any(map(permissions.can_write, above_hidden & {*path.parents})):
            yield (
                "In a folder that has a hidden path, this sandbox can run a new program such as "
                f"{path} only from the next command on. Make it and run it in separate commands"
            )
        elif path.parent in above_hidden:
            yield (
                f"This sandbox cannot create files directly in {path.parent}, because it hides a "
                "path below it. Use apply_patch or a subfolder"
            )


def _paths_in(
    line: str, cwd: Path, permissions: Permissions, known: Sequence[Path] = ()
) -> Iterator[Path]:
    """The program may have changed its folder, so a name is first matched with `known` paths."""
    for name in next(filter(None, (re.findall(each, line) for each in _NAMES)), ()):
        path, ending = locate(name, cwd, permissions), "/" + name.rpartition("../")[2]
        matching = (other for other in reversed(known) if str(other).endswith(ending))
        yield path if path in known else next(matching, path)


def _path_denial(paths: list[Path], permissions: Permissions) -> Denial:
    grantable = (path for path in paths if not permissions.is_sealed(path))
    grants = tuple(dict.fromkeys(narrowest_grant(path, permissions) for path in grantable))
    actions = (f"{'writing' if permissions.can_read(path) else 'reading'} {path}" for path in paths)
    cause = f"The sandbox blocked {', '.join(actions)}.{_reason(paths[0], permissions)}"
    advice = _grant_advice(map(str, grants)) if grants else ""
    if any(_no_grant_helps(path, permissions) for path in paths):
        grants, advice = (), _IF_NEEDED
    elif not grants:
        cause += " The administrator denies it."
    hidden = tuple(path for path in paths if not permissions.can_read(path))
    return Denial(cause, grants, hidden=hidden, is_write=len(hidden) < len(paths), advice=advice)


def _no_grant_helps(path: Path, permissions: Permissions) -> bool:
    if path.name == ".git":  # As a file or a link, a nested one could lead to any settings.
        return permissions.can_write(path)
    return path.match("worktrees/*/commondir") or is_granted_to_read(path, permissions)


def _reason(path: Path, permissions: Permissions) -> str:
    if not permissions.can_read(path):
        return " That path is hidden from commands."
    if path.match(".git/config") and permissions.can_write(path):
        return " A setting that might run a program cannot be saved there. Pass it with `git -c`."
    if not set(PROTECTED_NAMES).isdisjoint(path.parts):
        return ""
    if not path.is_relative_to(permissions.workspace):
        return " For scratch files use $TMPDIR." if path.is_relative_to("/tmp") else ""
    if permissions.mode == "read-only":
        return " This folder is read-only until it is trusted or `-s workspace-write` is given."
    if permissions.workspace not in permissions.writable:
        return " The home folder and those above it are not writable: start in a project's folder."
    return " The user's tools run that outside the sandbox, so changing it needs an approval."


def _host_denial(hosts: tuple[str, ...], permissions: Permissions) -> Denial:
    cause = f"The sandbox blocked network access to {', '.join(hosts)}."
    grantable = tuple(host for host in hosts if permissions.hosts.judge(host) != "deny")
    if not grantable:
        return Denial(f"{cause} The user's settings deny it.")
    return Denial(cause, hosts=grantable, advice=_grant_advice(grantable))


def _grant_advice(grants: Iterable[str]) -> str:
    listed = msgspec.json.encode([valid_unicode(grant) for grant in grants])
    return f"If that is needed, {_ESCALATE} and grant: {listed.decode()}."
