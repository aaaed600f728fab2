"""Works out permissions from the settings and the disk, and widens them by a grant."""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, filterfalse, starmap, takewhile
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.project import notes_file
from triode.actors.sandbox.folder import usual_parent
from triode.actors.system.files import located, resolved
from triode.actors.system.project_root import original_of
from triode.actors.system.trees import walk
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hosts import Hosts
from triode.pipeline.paths import (
    GIT_CONTROLS,
    PROTECTED_NAMES,
    SHOWN_IN_HOMES,
    credential_paths,
    folders_up_to,
    is_within,
)
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.sandbox.mounts import Access, Region, boundaries, named_paths

# MERGED actors/sandbox/places: Finds the hidden and the protected places on the disk.
_CHECKOUT = re.compile(r'^\s*worktree = "?(.+?)"?$', re.MULTILINE)


def denied(paths: Iterable[str], cwd: Path, project: Path, user_home: Path) -> list[Path]:
    """A relative path is meant in each folder from the working one up to the project's root."""
    return [located(path, up, user_home) for path in paths for up in folders_up_to(cwd, project)]


def credential_stores(user_home: Path, env: Mapping[str, str]) -> list[Path]:
    stores = credential_paths(user_home, env)
    return [resolved(store) if os.access(store, os.F_OK) else store for store in stores]


def protected_in(root: Path, folders: list[Path]) -> list[Path]:
    """The protected names of a folder, present or not, and wherever they lead.

    `folders` are its `git_folders`.
    """
    names = [root / name for name in PROTECTED_NAMES]
    # With no repository yet, a command may make one, and the next command may change it.
    controls = (git_controls(folder) for folder in folders or [root / ".git"])
    names += [*folders, *chain(*controls)]
    return [*names, *(resolved(name) for name in names if os.path.islink(name))]


def git_folders(root: Path) -> list[Path]:
    """A checkout's git folder and, for a linked worktree, the one it shares."""
    entry = root / ".git"
    if not os.access(entry, os.F_OK):
        return []
    own = _pointed_to(entry, "gitdir:") or resolved(entry)
    common = _pointed_to(own / "commondir", "") or own
    return [folder for folder in dict.fromkeys([own, common]) if os.path.isfile(folder / "HEAD")]


def git_controls(folder: Path) -> Iterator[Path]:
    """The files through which the git folder, or one of its submodules, names a program."""
    for each in (folder, *_submodules(folder)):
        yield from (each / name for name in GIT_CONTROLS)
        if os.access(f"{each}/worktrees", os.F_OK):  # Far cheaper than a search that finds nothing.
            for worktree in sorted(each.glob("worktrees/*/")):
                yield from (worktree / "config.worktree", worktree / "commondir")


def submodule_pointers(folder: Path) -> Iterator[Path]:
    """The `.git` file of each checked-out submodule, which the user's `git status` follows."""
    for submodule in _submodules(folder):
        checkout = _CHECKOUT.search(_start_of(submodule / "config"))
        if checkout and os.path.isfile(pointer := resolved(submodule / checkout[1]) / ".git"):
            yield pointer


def _submodules(folder: Path) -> Iterator[Path]:
    """The git folders of its submodules, and of theirs."""
    waiting = [folder]
    while waiting:
        for parent, children, files in walk(waiting.pop() / "modules"):
            if "HEAD" in files:
                children.clear()
                waiting.append(Path(parent))
                yield Path(parent)


def _pointed_to(pointer: Path, prefix: str) -> Path | None:
    target = _start_of(pointer).partition("\n")[0].removeprefix(prefix).strip()
    return resolved(pointer.parent / target) if target else None


def _start_of(path: Path) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with path.open("rb") as file:
        return os.fsdecode(file.read(4096).partition(b"\0")[0])


# MERGED actors/sandbox/permissions: Works out permissions from the settings and the disk, and widens them by a grant.
_HOST = re.compile(r"localhost(:\d+)?|[\w*-]+(\.[\w-]+)+(:\d+)?")


def permissions_for(
    settings: Settings, temp: Path, added_roots: Iterable[Path], thread_id: str = ""
) -> Permissions:
    """`temp` is in the session's folder, whose siblings belong to other sessions."""
    caller, config = settings.caller, settings.config
    workspace, user_home = resolved(caller.cwd), resolved(caller.user_home)
    writes = config.sandbox_mode == "workspace-write"
    own = () if is_within(user_home, workspace) else (workspace,)
    roots = _unique(*own, *added_roots) if writes else ()
    root = settings.project_root
    project = resolved(root) if root and root != caller.cwd else workspace
    folders = folders_up_to(workspace, project)
    repositories = {folder: git_folders(folder) for folder in _unique(*folders, *roots)}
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
        guarded=_unique(*chain(*map(submodule_pointers, chain(*repositories.values())))),
        git_folders=tuple(next(filter(None, map(repositories.get, folders)), ())),
        hidden=_unique(
            *homes,
            # The folders of other sessions, also of those that have no TMPDIR.
            *(temp.parent.parent, usual_parent()),
            *map(resolved, caller.secrets),
            *credential_stores(user_home, caller.env),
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
        return granting(held, git_folders(path.parent))
    if any(map(path.is_relative_to, held.git_folders)):
        # Git writes through lock files beside the target, and to both folders at once.
        return replace(held, granted=_unique(*held.granted, *held.git_folders, path))
    limits = protected_in(path, git_folders(path)) if os.path.isdir(path) else []
    limits += git_controls(path) if os.path.isfile(path / "HEAD") else []
    protected = _unique(*held.protected, *limits)
    return replace(held, granted=_unique(*held.granted, path), protected=protected)


def _denied(paths: Sequence[str], settings: Settings, workspace: Path, project: Path) -> list[Path]:
    """In a copy of a project, a denial holds for the original file and for its copy."""
    user_home = resolved(settings.caller.user_home)
    found = denied(paths, workspace, project, user_home)
    if paths and (original := original_of(project, settings)):
        theirs = denied(paths, original / os.path.relpath(workspace, project), original, user_home)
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
    if os.path.isdir(home / "memories"):
        yield home / "memories" / notes_file(settings).name
    worktrees = home / "worktrees"
    if is_within(workspace.parent, worktrees):  # A sub-agent's are its root thread's.
        thread_id = workspace.relative_to(worktrees).parts[0]
    if thread_id:
        yield worktrees / thread_id


def _unique(*paths: Path) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(paths))


# MERGED actors/sandbox/layout: Permissions as they fall on the files that exist right now.
def layout(permissions: Permissions) -> tuple[Region, ...]:
    # Most credential stores do not exist, and asking is far cheaper than judging them.
    present = (p for p in named_paths(permissions) if os.access(p, os.F_OK, follow_symlinks=False))
    found = boundaries(tuple(present), permissions)
    is_real = cache(_is_real)  # Most regions share their holders.
    regions = (_region(path, access, permissions, is_real) for path, access in found)
    return tuple(filter(None, regions))


def _region(
    path: Path, access: Access, permissions: Permissions, is_real: Callable[[Path], bool]
) -> Region | None:
    if access == "write" and not is_real(path):
        return None
    writable = takewhile(permissions.can_write, path.parents) if access != "write" else ()
    holders = tuple(takewhile(is_real, writable))
    try:
        status = os.lstat(path)
        link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        times = [folder.stat().st_mtime_ns for folder in holders if access == "hidden"]
    except OSError:
        return None
    is_folder = stat.S_ISDIR(status.st_mode)
    return Region(path, access, is_folder, status.st_ino, link, holders, max(times, default=0))


def _is_real(path: Path) -> bool:
    """A command may have put a link on the way since the path was resolved."""
    return resolved(path) == path


# MERGED actors/sandbox/caches: The caches that tools expect to write, and that a command must not poison for the user.
# Each variable that moves a cache, with the cache's usual place in the home folder.
_MOVABLE = {"XDG_CACHE_HOME": ".cache", "npm_config_cache": ".npm"}
# An offline build needs what these hold, so an empty one elsewhere would be no help.
_STORES = (".cargo/registry", ".cargo/git", "go/pkg/mod", ".m2/repository", ".gradle")


def existing_caches(env: Mapping[str, str]) -> list[Path]:
    home = Path(env.get("HOME") or "/")
    caches = [*_movable(env).values(), *(home / store for store in _STORES)]
    return list(dict.fromkeys(resolved(cache) for cache in caches if cache.is_dir()))


def redirected_caches(
    env: Mapping[str, str], temp: Path, overlaid: Collection[Path] = ()
) -> dict[str, str]:
    """Variables that send each cache that has no overlay to the temp folder."""
    moved = (name for name, cache in _movable(env).items() if cache not in overlaid)
    return {name: str(temp / _MOVABLE[name]) for name in moved}


def _movable(env: Mapping[str, str]) -> dict[str, Path]:
    home = Path(env.get("HOME") or "/")
    return {name: resolved(home / (env.get(name) or usual)) for name, usual in _MOVABLE.items()}
