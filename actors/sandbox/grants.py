"""Turns what a call asks for into a grant, and widens permissions by a grant."""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, filterfalse
from pathlib import Path

from msgspec.structs import replace

from triode.actors.sandbox.permissions import unique, unwritable
from triode.actors.sandbox.protected import git_controls, git_folders, guarded_in, protected_in
from triode.actors.supervisor.policy import PLAIN_ZONES, zone_in_git
from triode.actors.system.files import located, resolved
from triode.pipeline.paths import is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Grant, Right

_HOST = re.compile(
    r"(localhost|[\w*-]+(\.[\w-]+)+|\[[0-9a-f:]+\])(:\d+)?|[0-9a-f]*(:[0-9a-f]*){2,7}"
)


def grant_from(escalate: bool, named: Sequence[str], current: Permissions, cwd: Path) -> Grant:
    """The access that a tool call asks for, beyond what it has already."""
    if not current.confined or not named:
        return Grant(unconfined=escalate and current.confined)
    hosts = [name for name in named if _HOST.fullmatch(name) and not os.path.exists(cwd / name)]
    paths = [located(name, cwd, current.user_home) for name in named if name not in hosts]
    sockets = [path for path in paths if is_socket(path)]
    grant = grant_of_paths((path for path in paths if path not in sockets), current)
    return replace(grant, hosts=tuple(hosts), sockets=tuple(map(str, sockets)))


def is_socket(path: Path) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False


def grant_of_paths(paths: Iterable[Path], current: Permissions) -> Grant:
    """The grant that opens these resolved paths, as far as they are not open already."""
    closed = (path for path in unwritable(current, paths) if not is_granted_to_read(path, current))
    wanted = unique(*unwritable(current, map(_shared_git_folder, closed)))
    return Grant(
        paths=tuple(map(str, wanted)),
        hidden=tuple(map(str, filterfalse(current.can_read, wanted))),
        repositories=tuple(str(path) for path in wanted if _is_git_folder(path, current)),
    )


def with_grant(current: Permissions, grant: Grant) -> Permissions:
    return current.unconfined() if grant.unconfined else with_rights(current, grant.rights)


def with_rights(current: Permissions, rights: Sequence[Right]) -> Permissions:
    """Wider permissions. A right may be old, so its path must still mean what was approved."""
    if not (grant := Grant.of(rights)):
        return current
    for kinds, is_readable in ((("read",), False), (("write", "commit"), True)):
        for path in (Path(right.target) for right in rights if right.kind in kinds):
            if resolved(path) == path and current.can_read(path) == is_readable:
                current = _grant_path(current, path)
    hosts = (*grant.hosts, *(f"localhost:{port}" for port in grant.ports))
    sockets = unique(*current.sockets, *map(Path, grant.sockets))
    return replace(granting(current, hosts=hosts), sockets=sockets)


def for_own_checkout(
    rights: Iterable[Right], users: Permissions, own: Permissions
) -> Iterator[Right]:
    """For a sub-agent with a worktree: it commits there, and cannot write the user's checkout."""
    for right in rights:
        path = Path(right.target)
        if right.kind == "commit" and path in users.git_folders:
            yield from (Right("commit", str(folder)) for folder in own.git_folders)
        elif right.kind != "write" or not _overlaps(path, (users.workspace, *users.git_folders)):
            yield right


def granting(
    current: Permissions, paths: Iterable[str | Path] = (), hosts: Iterable[str] = ()
) -> Permissions:
    """Wider permissions: a hidden path becomes readable, any other writable."""
    widened = replace(current, hosts=current.hosts.allowing(hosts))
    for path in paths:
        widened = _grant_path(widened, located(path, current.workspace, current.user_home))
    return widened


def narrowest_grant(path: Path, current: Permissions) -> Path:
    """What to grant for a path that the sandbox refuses."""
    if not current.can_read(path):
        return path
    folders = _git_folders_around(path, current)
    if folders and not unwritable(granting(current, folders), [path]):
        return folders[-1]
    # A protected name that does not exist yet can lie in a writable folder.
    return next(iter(unwritable(current, [nearest_existing(path)])), path)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def is_granted_to_read(path: Path, current: Permissions) -> bool:
    """Whether the path was hidden until a grant made it readable, which is all that one can do."""
    return any(is_within(path, shown) for shown in {*current.shown} & {*current.protected})


def _overlaps(path: Path, folders: Iterable[Path]) -> bool:
    return any(is_within(path, folder) or is_within(folder, path) for folder in folders)


def _shared_git_folder(path: Path) -> Path:
    """A `.git` file stands for the folder that it names, so one grant serves every worktree."""
    return (git_folders(path.parent) or [path])[-1] if path.name == ".git" else path


def _is_git_folder(path: Path, current: Permissions) -> bool:
    return current.can_read(path) and (path.name == ".git" or path in current.git_folders)


def _grant_path(current: Permissions, path: Path) -> Permissions:
    if current.is_sealed(path) or is_granted_to_read(path, current):
        return current
    if not unwritable(current, [path]):
        return current
    if not current.can_read(path):
        hidden = tuple(other for other in current.hidden if other != path)
        # A second grant can make a dot-file writable, but never a credential.
        is_secret = not replace(current, toolchains=(path,)).can_read(path)
        protected = unique(*current.protected, *[path] * is_secret)
        return replace(current, hidden=hidden, shown=(*current.shown, path), protected=protected)
    if path.name == ".git" and os.path.isfile(path):
        return granting(current, git_folders(path.parent))  # It stands for the folder it names.
    protected, guarded = current.protected, current.guarded
    if folders := _git_folders_around(path, current):
        protected += tuple(chain(*map(git_controls, folders)))
    elif path in guarded:
        guarded = tuple(other for other in guarded if not is_within(other, path))
    elif os.path.isdir(path):
        own = git_folders(path)
        protected += tuple(protected_in(path, own))
        guarded += tuple(guarded_in(path, own, current.git_configs, current.user_home))
    if os.path.isfile(path / "HEAD"):
        protected += tuple(git_controls(path))
    if sys.platform == "linux":
        checked = {*chain(*(_checked_by_listener(folder, current) for folder in folders))}
        protected = tuple(other for other in protected if other not in checked)
        guarded = tuple(other for other in guarded if other not in checked)
    # No new file could be made under a read-only mount, so the listener takes over from it.
    mounts = {*path.parents} & {*protected}
    return replace(
        current,
        # Git writes through lock files beside the target, and to both of its folders at once.
        granted=unique(*current.granted, *folders, path),
        protected=unique(*(other for other in protected if other not in mounts)),
        guarded=unique(*guarded, *sorted(mounts)),
    )


def _checked_by_listener(folder: Path, current: Permissions) -> Iterator[Path]:
    """The settings in a granted git folder whose changes the listener can judge one by one."""
    if folder.name == ".git" or folder in current.git_folders:
        for control in git_controls(folder):
            names = os.fsencode(control.relative_to(folder)).lower().split(b"/")
            if control.name != "hooks" and zone_in_git(names) not in PLAIN_ZONES:
                yield control


def _git_folders_around(path: Path, current: Permissions) -> tuple[Path, ...]:
    if any(is_within(path, folder) for folder in current.git_folders):
        return current.git_folders
    # That of an added root, or one that was made during this turn.
    named = (up for up in (path, *path.parents) if up.name == ".git" and up in current.protected)
    return tuple(folder for folder in named if os.path.isfile(folder / "HEAD"))
