"""Works out a command's permissions from the settings and the disk.

`permissions_for` finds the paths that are writable, protected and hidden. `grants.py` widens the
result after an approval. `regions.py` turns it into what a back end enforces, and `write_rules`
into what the listener enforces.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, filterfalse, starmap
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.project import notes_file
from triode.actors.sandbox.folder import usual_parent
from triode.actors.sandbox.home import with_private_home
from triode.actors.sandbox.protected import git_folders, guarded_in, protected_in
from triode.actors.sandbox.regions import has_no_links
from triode.actors.supervisor.git_config import user_configs
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.policy import PLAIN_ZONES, WritePolicy
from triode.actors.supervisor.rebases import can_name_program
from triode.actors.system.files import located, resolved
from triode.actors.system.project_root import original_of, worktree_folder
from triode.actors.system.trees import matching
from triode.pipeline.config.schema import SandboxConfig
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hosts import Hosts, is_socket_path
from triode.pipeline.paths import (
    SHOWN_IN_HOMES,
    credential_paths,
    folders_up_to,
    is_within,
    slashed,
)
from triode.pipeline.policy.permissions import Alias, Permissions
from triode.pipeline.sandbox.mounts import named_paths

_SYSTEM_FOLDERS = {"bin", "sbin", "lib", "lib32", "lib64", "usr", "etc", "opt", "nix", "run"}
_SYSTEM_FOLDERS |= {"dev", "proc", "sys", "System", "Library", "Applications", "private"}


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
    roots = unique(*own, *added_roots) if writes else ()
    root = settings.project_root
    project = resolved(root) if root and root != caller.cwd else workspace
    folders = folders_up_to(workspace, project)
    repositories = {folder: git_folders(folder) for folder in unique(*folders, *roots)}
    configs = user_configs(slashed(user_home), caller.env)
    # A repository further up can point into a writable folder too.
    above = unique(*chain(*(folder.parents for folder in (workspace, *roots))))
    around = {up: found for up in above if up not in repositories and (found := git_folders(up))}
    guarded = (guarded_in(*each, configs, user_home) for each in (repositories | around).items())
    homes = unique(resolved(caller.home), resolved(caller.codex_home))
    required = settings.requirements.permissions.filesystem
    allowed, skips = config.network.allow, config.sandbox.glob_skips
    hosts = Hosts(allow=tuple(filterfalse(is_socket_path, allowed)), deny=config.network.deny)
    networked = writes and config.sandbox_workspace_write.network_access
    permissions = Permissions(
        mode=config.sandbox_mode,
        workspace=workspace,
        user_home=user_home,
        temp=temp,
        writable=roots,
        protected=unique(
            *chain(*starmap(protected_in, repositories.items())),
            *_denied_with_original(config.sandbox.deny_write, settings, workspace, project, skips),
        ),
        guarded=tuple(path for path in unique(*chain(*guarded)) if path not in roots),
        git_configs=configs,
        git_folders=tuple(next(filter(None, map(repositories.get, folders)), ())),
        hidden=unique(
            *homes,
            # The folders of other sessions, also of those that have no TMPDIR.
            *(temp.parent.parent, usual_parent()),
            *map(resolved, caller.secrets),
            *credential_stores(user_home, caller.env),
            *_denied_with_original(config.sandbox.deny_read, settings, workspace, project, skips),
        ),
        shown=(
            temp.parent,
            *(home / name for home in homes for name in SHOWN_IN_HOMES),
            *_allowed_to_read(config.sandbox.allow_read, (caller.cwd, project, *roots)),
            *_readable_in_home(settings, homes[0], workspace, thread_id),
        ),
        sealed=unique(*_denied_with_original(required.deny_read, settings, workspace, project)),
        journals=homes[0] / "undo" if config.undo.enabled else None,
        # Lists can only be enforced at the proxy, so with lists the network is never open.
        open_network=networked and hosts == Hosts(),
        hosts=hosts.allowing(["*"]) if networked and hosts.deny and not hosts.allow else hosts,
        sockets=tuple(located(s, workspace, user_home) for s in filter(is_socket_path, allowed)),
    )
    return with_private_home(_without_sealed(permissions), settings)


def with_image(
    found: Permissions, settings: Settings, wanted: SandboxConfig, top: Path
) -> Permissions:
    """Applies `sandbox.image`, and `sandbox.workdir` as the alias of `top`."""
    if wanted.workdir and (wanted.image or found.confined):
        real, shown = resolved(top), Path(wanted.workdir)
        if real != shown and found.workspace.is_relative_to(real):
            if real.is_relative_to(shown) or shown.is_relative_to(real):
                raise TriodeError(f"sandbox.workdir cannot hold {real}, nor be inside it.")
            found = replace(found, alias=Alias(real, shown))
    if not wanted.image:
        return found
    project = filter(found.can_read, [resolved(settings.project_root or found.workspace)])
    found = replace(found, in_image=True, shown=(*found.shown, *project))
    return found if found.confined else found.unconfined()


def write_rules(permissions: Permissions, more_scratch: Iterable[Path] = ()) -> Confinement:
    """What a `WritePolicy` needs. `more_scratch` is writable, like the temp folder."""
    paths = {*named_paths(permissions), *permissions.guarded}
    writable = set(filter(permissions.can_write, paths))
    scratch = {permissions.temp, *more_scratch}
    return Confinement(
        project_folders=tuple(map(_encoded, writable - scratch)),
        scratch_folders=tuple(map(_encoded, scratch)),
        read_only=tuple(map(_encoded, paths - writable - scratch)),
        git_folders=tuple(_encoded(f) for f in permissions.git_folders if f in writable),
        git_configs=tuple(map(_encoded, permissions.git_configs)),
        home=_encoded(permissions.user_home),
    )


@lru_cache(maxsize=8)
def _policy_of(permissions: Permissions) -> WritePolicy:
    return WritePolicy(write_rules(permissions))


def unwritable(permissions: Permissions, paths: Iterable[Path]) -> list[Path]:
    """Those of the resolved paths that the listener would not let a command write unchecked."""
    if not permissions.confined:
        return []
    (policy := _policy_of(permissions)).forget()

    def is_plain(path: bytes) -> bool:
        zone = policy.zone(path)
        return zone in PLAIN_ZONES and not (zone == "git" and can_name_program(path))

    return [
        path for path in paths if not (permissions.can_write(path) and is_plain(_encoded(path)))
    ]


def denied(
    paths: Iterable[str], cwd: Path, project: Path, user_home: Path, skips: Sequence[str] = ()
) -> list[Path]:
    """Resolves denied paths and globs.

    A relative one applies in each folder from `cwd` up to `project`. `/` stands for all but the
    system's own folders, without which no command could start.
    """
    named = [located(path, up, user_home) for path in paths for up in folders_up_to(cwd, project)]
    found: list[Path] = []
    for path in unique(*named):
        if path == path.parent:
            tops = (top for top in path.iterdir() if not top.is_symlink())
            found += (top for top in tops if top.name not in _SYSTEM_FOLDERS)
        else:
            found += map(resolved, matching(path, skips))
    return found


def credential_stores(user_home: Path, env: Mapping[str, str]) -> list[Path]:
    stores = credential_paths(user_home, env)
    return [resolved(store) if os.access(store, os.F_OK) else store for store in stores]


def _denied_with_original(
    paths: Sequence[str],
    settings: Settings,
    workspace: Path,
    project: Path,
    skips: Sequence[str] = (),
) -> list[Path]:
    """In a copy of a project, a denial holds for the original file and for its copy."""
    user_home = resolved(settings.caller.user_home)
    found = denied(paths, workspace, project, user_home, skips)
    if paths and (original := original_of(project, settings)):
        their_workspace = original / os.path.relpath(workspace, project)
        theirs = denied(paths, their_workspace, original, user_home, skips)
        inside = (path.relative_to(original) for path in theirs if is_within(path.parent, original))
        found += [*theirs, *(resolved(project / path) for path in inside)]
    return found


def _allowed_to_read(names: Iterable[str], projects: Sequence[Path]) -> Iterator[Path]:
    """A link in a project is not followed, since whoever wrote it could aim it at a credential."""
    for path in map(Path, names):
        if has_no_links(path) or not any(is_within(path, project) for project in projects):
            yield resolved(path)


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
    if own := worktree_folder(workspace, home):
        yield own
    if thread_id:
        yield home / "worktrees" / thread_id


def unique(*paths: Path) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(paths))


def _encoded(path: Path | str) -> bytes:
    return os.fsencode(slashed(path))
