"""What commands see of the user's home.

Its dot-files and application data are hidden, except for what toolchains need. `with_toolchains`
finds those exceptions. `Permissions` holds the rest as a rule, and `spelled_out` turns that rule
into the plain lists that a back end can enforce.
"""

import os
import pwd
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain, filterfalse, islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from triode.actors.sandbox.folder import TMP
from triode.actors.supervisor.git_config import route, settings_in
from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import (
    APPLICATION_DATA,
    SHOWN_IN_HOMES,
    TOOLCHAIN_VARIABLES,
    TOOLCHAINS,
    is_within,
    xdg_folder,
)
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.caches import Cache, find_caches, visible_parts

_NAMED_BY_GIT = {"include.path", "includeif.path", "core.excludesfile", "core.attributesfile"}
_NAMED_BY_GIT |= {"core.hookspath", "init.templatedir", "commit.template"}
_MAX_GIT_FILES = 100
# A folder with one of these beside its `bin` is one installation.
_BESIDE_PROGRAMS = ("lib", "libexec", "versions", "pyvenv.cfg")
# Each entry of the home that is shown costs a mount.
_MAX_SHOWN = 200


def _application_data(home: Path, env: Mapping[str, str]) -> tuple[Path, ...]:
    """The folders that are as private as the home's dot-files, though they are not among them."""
    named = (xdg_folder(kind, home, env) for kind in ("CONFIG", "DATA", "STATE"))
    inside = (folder for folder in named if is_within(folder.parent, home))
    folders = map(resolved, (*inside, *(home / name for name in APPLICATION_DATA)))
    return tuple(folder for folder in folders if not is_within(home, folder))


def with_private_home(permissions: Permissions, settings: Settings) -> Permissions:
    """Hides the application data too, and shows the toolchains, the project and the skills."""
    caller = settings.caller
    env = caller.env | settings.config.shell_environment_policy.set
    skills = (home / name for home in (caller.home, caller.codex_home) for name in SHOWN_IN_HOMES)
    needed = (settings.project_root or caller.cwd, *permissions.git_folders, *skills)
    private = _application_data(permissions.user_home, env)
    return with_toolchains(replace(permissions, private=private), env, needed)


def caches_of(home: Path, env: Mapping[str, str]) -> dict[Cache, Path]:
    return find_caches(home, env, _text_of, account_home() or home)


@cache
def account_home() -> Path | None:
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return None


def with_toolchains(
    permissions: Permissions, env: Mapping[str, str], more: Iterable[Path] = ()
) -> Permissions:
    """Shows what the toolchains of this environment need, and `more`, with the links on the way."""
    home, roots = permissions.user_home, tuple(f"{root}/" for root in permissions.write_roots)
    shared = _shared_folders(home, env)
    found = permissions
    # Each kind is looked for only outside what the earlier ones have shown.
    for wanted in (_known, _named, _linked):
        paths: list[Path] = []
        for path in chain(wanted(found, env), more):
            *links, real = route(str(path))
            # A command could aim a link of its own at anything.
            if real not in shared and not any(link.startswith(roots) for link in links):
                paths += filter(found.is_private, map(Path, (*links, real)))
        found, more = replace(found, toolchains=(*found.toolchains, *dict.fromkeys(paths))), ()
    return found if found.toolchains != permissions.toolchains else permissions


def spelled_out(permissions: Permissions, hide_home: bool = True) -> Permissions:
    """The same permissions, with `hidden` and `shown` naming all that is in the home now.

    It is best to hide the whole home and show its other entries, since that also covers a dot-file
    that is made or replaced later. Otherwise each dot-file is hidden by itself.
    """
    home = permissions.user_home
    entries = [home / name for name in names_in(home)]
    shown, hidden = [*filter(permissions.can_read, entries)], [home]
    is_shared = len(home.parts) == 1 or home == TMP
    if not hide_home or is_shared or permissions.can_write(home) or len(shown) > _MAX_SHOWN:
        shown, hidden = [], [*filterfalse(permissions.can_read, entries)]
    hidden += filterfalse(permissions.can_read, permissions.private)
    shown += filter(permissions.can_read, permissions.toolchains)
    return replace(
        permissions, hidden=(*permissions.hidden, *hidden), shown=(*permissions.shown, *shown)
    )


def changed_at(folder: Path | str) -> int:
    with suppress(OSError):
        return os.stat(folder).st_mtime_ns
    return 0


def _known(permissions: Permissions, env: Mapping[str, str]) -> Iterator[Path]:
    """The usual toolchains, their caches, git's settings and triode itself."""
    home = permissions.user_home
    for kind, names in TOOLCHAINS.items():
        folder = xdg_folder(kind, home, env) if kind else home
        present = {*names_in(folder)}
        listed = (folder / name for name in names if name.partition("/")[0] in present)
        yield from filter(os.path.lexists, listed)
    for each, path in caches_of(home, env).items():
        if os.access(path, os.F_OK):
            present = {path.name, *(names_in(path) if each.only else ())}
            yield from (part for part in visible_parts(each, path, home) if part.name in present)
    files = [Path(file) for file in permissions.git_configs if os.access(file, os.F_OK)]
    for file in islice(files, _MAX_GIT_FILES):  # It grows, and includes can form a loop.
        yield file
        if not permissions.can_write(resolved(file)):
            named = ((key, value) for key, value in settings_in(str(file)) if key in _NAMED_BY_GIT)
            for key, value in named:
                path = home / value[2:] if value.startswith("~/") else file.parent / value
                if key.endswith(".path"):
                    files.append(path)
                elif value.startswith(("/", "~/")):
                    yield path
    yield from map(Path, (sys.prefix, sys.base_prefix))  # For the `apply_patch` command.
    yield from (Path(__file__).parents[2], Path(msgspec.__path__[0]))


def _named(permissions: Permissions, env: Mapping[str, str]) -> Iterator[Path]:
    """What PATH and the toolchains' variables name."""
    shared = _shared_folders(permissions.user_home, env)
    for name in ("PATH", *TOOLCHAIN_VARIABLES):
        for entry in env.get(name, "").split(":"):
            if entry.startswith("/") and os.access(entry, os.F_OK):
                yield _installation(Path(entry), shared) if name == "PATH" else Path(entry)


def _linked(permissions: Permissions, env: Mapping[str, str]) -> Iterator[Path]:
    """The installations that programs on PATH are links into, as those of pipx are."""
    home = permissions.user_home
    shared = _shared_folders(home, env)
    for folder in map(Path, dict.fromkeys(env.get("PATH", "").split(":"))):
        collects_links = folder in (home / "bin", home / ".local/bin", Path("/usr/local/bin"))
        if collects_links and not permissions.can_write(resolved(folder)):
            for *links, real in _routes_of_links(folder, changed_at(folder)):
                if permissions.is_private(program := Path(real)):
                    is_alone = str(program.parent) in shared
                    yield program if is_alone else _installation(program.parent, shared)
                yield from map(Path, links[1:])


def _installation(programs: Path, shared: set[str]) -> Path:
    """The folder above is shown only if it is plainly code: many hold a token beside `bin`."""
    above = programs.parent
    if programs.name not in ("bin", "shims") or str(above) in shared:
        return programs
    is_whole = any(os.access(f"{above}/{name}", os.F_OK) for name in _BESIDE_PROGRAMS)
    return above if is_whole else programs


def _shared_folders(home: Path, env: Mapping[str, str]) -> set[str]:
    """Those that hold the files of many applications, and so are never shown whole."""
    xdg = (xdg_folder(kind, home, env) for kind in ("CONFIG", "DATA", "STATE", "CACHE"))
    return {*map(str, (home, *home.parents, home / ".local", *xdg))}


@lru_cache(maxsize=16)
def _routes_of_links(folder: Path, version: int) -> list[list[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [route(entry.path) for entry in entries if entry.is_symlink()]
    return []


def names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(folder))
    return []


def _text_of(file: Path) -> str:
    with suppress(TriodeError):
        return (os.access(file, os.F_OK) and read_text(file)) or ""
    return ""
