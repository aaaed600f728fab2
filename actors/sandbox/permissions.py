"""Works out a command's permissions from the settings and the disk.

`permissions_for` finds the paths that are writable, protected and hidden. `granting` widens the
result after an approval. `regions_of` turns it into the regions that a back end enforces, for the
files that exist at that moment, and `write_rules` into what the listener enforces.
"""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain, filterfalse, starmap, takewhile
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.project import notes_file
from triode.actors.sandbox.folder import usual_parent
from triode.actors.sandbox.protected import git_controls, git_folders, guarded_in, protected_in
from triode.actors.supervisor.git_config import user_configs
from triode.actors.supervisor.linux import birth_time
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.policy import PLAIN_ZONES, WritePolicy
from triode.actors.system.files import located, resolved
from triode.actors.system.project_root import original_of
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hosts import Hosts
from triode.pipeline.paths import SHOWN_IN_HOMES, credential_paths, folders_up_to, is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.sandbox.mounts import FileIdentity, Region, boundaries, named_paths

_HOST = re.compile(r"localhost(:\d+)?|[\w*-]+(\.[\w-]+)+(:\d+)?")


def permissions_for(
    settings: Settings, temp: Path, added_roots: Iterable[Path], thread_id: str = ""
) -> Permissions:
    """The permissions of a session's commands, before any grant.

    `temp` is in the session's folder, whose siblings belong to other sessions.
    """
    caller, config = settings.caller, settings.config
    workspace, user_home = resolved(caller.cwd), resolved(caller.user_home)
    writes = config.sandbox_mode == "workspace-write"
    own = () if is_within(user_home, workspace) else (workspace,)
    roots = _unique(*own, *added_roots) if writes else ()
    root = settings.project_root
    project = resolved(root) if root and root != caller.cwd else workspace
    folders = folders_up_to(workspace, project)
    repositories = {folder: git_folders(folder) for folder in _unique(*folders, *roots)}
    configs = user_configs(str(user_home), caller.env)
    # A repository further up can point into a writable folder too.
    above = _unique(*chain(*(folder.parents for folder in (workspace, *roots))))
    around = {up: found for up in above if up not in repositories and (found := git_folders(up))}
    guarded = (guarded_in(*each, configs, user_home) for each in (repositories | around).items())
    homes = _unique(resolved(caller.home), resolved(caller.codex_home))
    required = settings.requirements.permissions.filesystem
    hosts = Hosts(allow=config.network.allow, deny=config.network.deny)
    networked = writes and config.sandbox_workspace_write.network_access
    permissions = Permissions(
        mode=config.sandbox_mode,
        workspace=workspace,
        user_home=user_home,
        temp=temp,
        writable=roots,
        protected=_unique(*chain(*starmap(protected_in, repositories.items()))),
        guarded=tuple(path for path in _unique(*chain(*guarded)) if path not in roots),
        git_configs=configs,
        git_folders=tuple(next(filter(None, map(repositories.get, folders)), ())),
        hidden=_unique(
            *homes,
            # The folders of other sessions, also of those that have no TMPDIR.
            *(temp.parent.parent, usual_parent()),
            *map(resolved, caller.secrets),
            *credential_stores(user_home, caller.env),
            *_denied_with_original(config.sandbox.deny_read, settings, workspace, project),
        ),
        shown=(
            temp.parent,
            *(home / name for home in homes for name in SHOWN_IN_HOMES),
            *_readable_in_home(settings, homes[0], workspace, thread_id),
        ),
        sealed=_unique(*_denied_with_original(required.deny_read, settings, workspace, project)),
        # Lists can only be enforced at the proxy, so with lists the network is never open.
        open_network=networked and hosts == Hosts(),
        hosts=hosts.allowing(["*"]) if networked and hosts.deny and not hosts.allow else hosts,
    )
    return _without_sealed(permissions)


def grant_from(escalate: bool, named: Sequence[str], current: Permissions, cwd: Path) -> Grant:
    """The access that a tool call asks for, beyond what it has already."""
    if not current.confined or not named:
        return Grant(unconfined=escalate and current.confined)
    hosts = [name for name in named if _HOST.fullmatch(name) and not os.path.exists(cwd / name)]
    paths = (located(name, cwd, current.user_home) for name in named if name not in hosts)
    wanted = unwritable(current, paths)
    hidden = tuple(map(str, filterfalse(current.can_read, wanted)))
    return Grant(paths=tuple(map(str, wanted)), hidden=hidden, hosts=tuple(hosts))


def granting(
    current: Permissions, paths: Iterable[str | Path] = (), hosts: Iterable[str] = ()
) -> Permissions:
    """Wider permissions: a hidden path becomes readable, any other writable."""
    widened = replace(current, hosts=current.hosts.allowing(hosts))
    for path in paths:
        widened = _grant_path(widened, located(path, current.workspace, current.user_home))
    return widened


def write_rules(permissions: Permissions, more_scratch: Iterable[Path] = ()) -> Confinement:
    """What a `WritePolicy` needs. `more_scratch` is writable, like the temp folder."""
    paths = {*named_paths(permissions), *permissions.guarded}
    writable = set(filter(permissions.can_write, paths))
    scratch = {permissions.temp, *more_scratch}
    return Confinement(
        project_folders=tuple(map(os.fsencode, writable - scratch)),
        scratch_folders=tuple(map(os.fsencode, scratch)),
        read_only=tuple(map(os.fsencode, paths - writable - scratch)),
        git_configs=tuple(map(os.fsencode, permissions.git_configs)),
        home=os.fsencode(permissions.user_home),
    )


_cached_rules = lru_cache(maxsize=8)(write_rules)


def unwritable(permissions: Permissions, paths: Iterable[Path]) -> list[Path]:
    """Those of the resolved paths that the listener would not let a command write."""
    if not permissions.confined:
        return []
    policy = WritePolicy(_cached_rules(permissions))
    return [
        path
        for path in paths
        if not permissions.can_write(path) or policy.zone(os.fsencode(path)) not in PLAIN_ZONES
    ]


def regions_of(permissions: Permissions) -> tuple[Region, ...]:
    """The places where access changes, among the files that exist now."""
    paths = _named_in_bytes(permissions)
    # Most credential stores do not exist, and this way of finding that out raises no exception.
    present = (path for path in paths if os.access(path, os.F_OK, follow_symlinks=False))
    return _regions(permissions, tuple((path, _identity(path, paths[path])) for path in present))


def denied(paths: Iterable[str], cwd: Path, project: Path, user_home: Path) -> list[Path]:
    """Resolve denied paths. A relative one applies in each folder from `cwd` up to `project`."""
    return [located(path, up, user_home) for path in paths for up in folders_up_to(cwd, project)]


def credential_stores(user_home: Path, env: Mapping[str, str]) -> list[Path]:
    stores = credential_paths(user_home, env)
    return [resolved(store) if os.access(store, os.F_OK) else store for store in stores]


def _grant_path(current: Permissions, path: Path) -> Permissions:
    if current.is_sealed(path) or not unwritable(current, [path]):
        return current
    if not current.can_read(path):
        hidden = tuple(other for other in current.hidden if other != path)
        protected = _unique(*current.protected, path)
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
    if sys.platform == "linux":  # The listener checks each new setting, as in a nested repository.
        configs = {folder / "config" for folder in folders if folder.name == ".git"}
        protected = tuple(other for other in protected if other not in configs)
        guarded = tuple(other for other in guarded if other not in configs)
    # No new file could be made under a read-only mount, so the listener takes over from it.
    mounts = {*path.parents} & {*protected}
    return replace(
        current,
        # Git writes through lock files beside the target, and to both of its folders at once.
        granted=_unique(*current.granted, *folders, path),
        protected=_unique(*(other for other in protected if other not in mounts)),
        guarded=_unique(*guarded, *sorted(mounts)),
    )


def _git_folders_around(path: Path, current: Permissions) -> tuple[Path, ...]:
    if any(is_within(path, folder) for folder in current.git_folders):
        return current.git_folders
    # That of an added root, or one that was made during this turn.
    named = (up for up in (path, *path.parents) if up.name == ".git" and up in current.protected)
    return tuple(folder for folder in named if os.path.isfile(folder / "HEAD"))


def _denied_with_original(
    paths: Sequence[str], settings: Settings, workspace: Path, project: Path
) -> list[Path]:
    """In a copy of a project, a denial holds for the original file and for its copy."""
    user_home = resolved(settings.caller.user_home)
    found = denied(paths, workspace, project, user_home)
    if paths and (original := original_of(project, settings)):
        theirs = denied(paths, original / os.path.relpath(workspace, project), original, user_home)
        inside = (path.relative_to(original) for path in theirs if is_within(path.parent, original))
        found += [*theirs, *(resolved(project / path) for path in inside)]
    return found


def _without_sealed(found: Permissions) -> Permissions:
    """Drop the entries inside what the administrator hides, since the deepest entry would win."""
    if not found.sealed:
        return found
    if found.is_sealed(found.workspace):
        raise TriodeError(
            f"The administrator does not allow reading {found.workspace}. Start in another folder."
        )
    session, *shown = found.shown
    return replace(
        found,
        writable=tuple(filterfalse(found.is_sealed, found.writable)),
        shown=(session, *filterfalse(found.is_sealed, shown)),
    )


def _readable_in_home(
    settings: Settings, home: Path, workspace: Path, thread_id: str
) -> Iterator[Path]:
    """This project's notes and this thread's worktrees, without those of others."""
    if os.path.isdir(home / "memories"):
        yield home / "memories" / notes_file(settings).name
    worktrees = home / "worktrees"
    if is_within(workspace.parent, worktrees):  # A sub-agent's are its root thread's.
        thread_id = workspace.relative_to(worktrees).parts[0]
    if thread_id:
        yield worktrees / thread_id


def _unique(*paths: Path) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(paths))


@lru_cache(maxsize=256)
def _named_in_bytes(permissions: Permissions) -> dict[bytes, bool]:
    """Each path that the permissions name, and whether it is hidden."""
    hidden = {*permissions.hidden}
    return {os.fsencode(path): path in hidden for path in named_paths(permissions)}


def _identity(path: bytes, is_hidden: bool) -> FileIdentity | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # A deleted file's inode number can be given to a new one, so it does not tell them apart.
    # The time of change would make each write need a new layout. A hidden file is worth that:
    # replacing it undoes its mount, and the same inode could be put back.
    by_birth = sys.platform == "linux" and (stat.S_ISDIR(status.st_mode) or not is_hidden)
    born = birth_time(path) if by_birth else b""
    return status.st_ino, born or status.st_ctime_ns


@lru_cache(maxsize=256)
def _regions(
    permissions: Permissions, files: tuple[tuple[bytes, FileIdentity | None], ...]
) -> tuple[Region, ...]:
    permissions = replace(permissions, guarded=())  # The listener enforces those.
    identities = {Path(os.fsdecode(path)): identity for path, identity in files if identity}
    has_no_links = cache(_has_no_links)  # Most regions have the same folders above them.
    regions = []
    for path, access in boundaries(identities, permissions):
        if access == "write" and not has_no_links(path):
            continue
        writable = takewhile(permissions.can_write, path.parents) if access != "write" else ()
        parents = tuple(takewhile(has_no_links, writable))
        with suppress(OSError):  # It has just been removed.
            mode = os.lstat(path).st_mode
            link = os.readlink(path) if stat.S_ISLNK(mode) else None
            regions.append(
                Region(path, access, stat.S_ISDIR(mode), identities[path], link, parents)
            )
    return tuple(regions)


def _has_no_links(path: Path) -> bool:
    """A command may have put a link on the way since the path was resolved."""
    return resolved(path) == path
