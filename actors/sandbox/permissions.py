"""Works out permissions from the settings and the disk, and widens them by a grant."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse, starmap
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.project import original_of
from triode.actors.paths import located, resolved
from triode.actors.sandbox import places
from triode.actors.sandbox.folder import usual_parent
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.hosts import Hosts
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.places import SHOWN_IN_HOMES, folders_up_to, is_within
from triode.pipeline.protocol.questions import Grant

_HOST = re.compile(r"localhost(:\d+)?|[\w*-]+(\.[\w-]+)+(:\d+)?")


def permissions_for(
    settings: Settings, temp: Path, added_roots: Iterable[Path], thread_id: str = ""
) -> Permissions:
    """`temp` is in the session's folder, whose siblings belong to other sessions."""
    launch, config = settings.launch, settings.config
    workspace, user_home = resolved(launch.cwd), resolved(launch.user_home)
    writes = config.sandbox_mode == "workspace-write"
    own = () if is_within(user_home, workspace) else (workspace,)
    roots = _unique(*own, *added_roots) if writes else ()
    root = settings.project_root
    project = resolved(root) if root and root != launch.cwd else workspace
    folders = folders_up_to(workspace, project)
    git_folders = {folder: places.git_folders(folder) for folder in _unique(*folders, *roots)}
    homes = _unique(resolved(launch.home), resolved(launch.codex_home))
    required = settings.requirements.permissions.filesystem
    hosts = Hosts(allow=config.network.allow, deny=config.network.deny)
    networked = writes and config.sandbox_workspace_write.network_access
    permissions = Permissions(
        mode=config.sandbox_mode,
        workspace=workspace,
        user_home=user_home,
        temp=temp,
        writable=roots,
        protected=_unique(*chain(*starmap(places.protected_in, git_folders.items()))),
        guarded=_unique(*chain(*map(places.submodule_pointers, chain(*git_folders.values())))),
        git_folders=tuple(next(filter(None, map(git_folders.get, folders)), ())),
        hidden=_unique(
            *homes,
            # The folders of other sessions, also of those that have no TMPDIR.
            *(temp.parent.parent, usual_parent()),
            *map(resolved, launch.secrets),
            *places.credential_stores(user_home, launch.env),
            *_denied(config.sandbox.deny_read, settings, workspace, project),
        ),
        shown=(
            temp.parent,
            *(home / name for home in homes for name in SHOWN_IN_HOMES),
            *_own_in_home(settings, homes[0], workspace, thread_id),
        ),
        sealed=_unique(*_denied(required.deny_read, settings, workspace, project)),
        # Lists can only be enforced at the proxy, so with lists the network is never open.
        open_network=networked and hosts == Hosts(),
        hosts=hosts.allowing(["*"]) if networked and hosts.deny and not hosts.allow else hosts,
    )
    return _outside_sealed(permissions)


def grant_from(escalate: bool, named: Sequence[str], held: Permissions, cwd: Path) -> Grant:
    """What a call asks for, beyond what it has anyway."""
    if not held.confined or not named:
        return Grant(unconfined=escalate and held.confined)
    hosts = [name for name in named if _HOST.fullmatch(name) and not os.path.exists(cwd / name)]
    paths = (located(name, cwd, held.user_home) for name in named if name not in hosts)
    return Grant(
        paths=tuple(str(path) for path in paths if not held.can_write(path)), hosts=tuple(hosts)
    )


def granting(
    held: Permissions, paths: Iterable[str | Path] = (), hosts: Iterable[str] = ()
) -> Permissions:
    """Wider permissions: a hidden path becomes readable, any other writable."""
    widened = replace(held, hosts=held.hosts.allowing(hosts))
    for path in paths:
        widened = _granting(widened, located(path, held.workspace, held.user_home))
    return widened


def _granting(held: Permissions, path: Path) -> Permissions:
    if held.is_sealed(path) or held.can_write(path):
        return held
    if not held.can_read(path):
        hidden = tuple(other for other in held.hidden if other != path)
        protected = _unique(*held.protected, path)
        return replace(held, hidden=hidden, shown=(*held.shown, path), protected=protected)
    if path.name == ".git" and os.path.isfile(path):  # A pointer stands for what it points to.
        return granting(held, places.git_folders(path.parent))
    if any(map(path.is_relative_to, held.git_folders)):
        # Git writes through lock files beside the target, and to both folders at once.
        return replace(held, granted=_unique(*held.granted, *held.git_folders, path))
    limits = places.protected_in(path, places.git_folders(path)) if os.path.isdir(path) else []
    limits += places.git_controls(path) if os.path.isfile(path / "HEAD") else []
    protected = _unique(*held.protected, *limits)
    return replace(held, granted=_unique(*held.granted, path), protected=protected)


def _denied(paths: Sequence[str], settings: Settings, workspace: Path, project: Path) -> list[Path]:
    """In a copy of a project, a denial holds for the original file and for its copy."""
    user_home = resolved(settings.launch.user_home)
    found = places.denied(paths, workspace, project, user_home)
    if paths and (original := original_of(project, settings)):
        theirs = places.denied(
            paths, original / os.path.relpath(workspace, project), original, user_home
        )
        inside = (path.relative_to(original) for path in theirs if original in path.parents)
        found += [*theirs, *(resolved(project / path) for path in inside)]
    return found


def _outside_sealed(found: Permissions) -> Permissions:
    """The deepest entry decides, so none may lie inside what the administrator hides."""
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


def _own_in_home(settings: Settings, home: Path, workspace: Path, thread_id: str) -> Iterator[Path]:
    """This project's notes and this thread's worktrees, without those of others."""
    from triode.actors.extensions.memory.notes import notes_file

    if os.path.isdir(home / "memories"):
        yield home / "memories" / notes_file(settings).name
    worktrees = home / "worktrees"
    if is_within(workspace.parent, worktrees):  # A sub-agent's are its root thread's.
        thread_id = workspace.relative_to(worktrees).parts[0]
    if thread_id:
        yield worktrees / thread_id


def _unique(*paths: Path) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(paths))
