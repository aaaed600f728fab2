"""What commands see of the user's home.

Its dot-files and application data are hidden, except for what toolchains need. `with_toolchains`
finds those exceptions. `Permissions` holds the rest as a rule, and `spelled_out` turns that rule
into the plain lists that a back end can enforce.
"""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from itertools import filterfalse, islice
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from triode.actors.sandbox.folder import TMP
from triode.actors.supervisor.git_config import route, settings_in
from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import (
    APPLICATION_DATA,
    MIRROR_SETTINGS,
    SHOWN_IN_HOMES,
    TOOLCHAIN_VARIABLES,
    TOOLCHAINS,
    is_absolute,
    is_within,
    xdg_folder,
)
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.caches import Cache, find_caches, visible_parts

_NAMED_BY_GIT = {"core.excludesfile", "core.attributesfile", "core.hookspath"}
_NAMED_BY_GIT |= {"init.templatedir", "commit.template"}
_MAX_GIT_FILES = 100
_MAY_BE_SECRET = r"(?i)://[^/\s]*@|/t/|token|pass|secret|auth|api.?key|proxy|BUNDLE_\w+__|[\w-]{32}"
# A folder with one of these beside its `bin` is one installation.
_BESIDE_PROGRAMS = ("lib", "libexec", "versions", "pyvenv.cfg")
# Each entry of the home that is shown costs a mount.
_MAX_SHOWN = 200
# A search of the home is used again for this long, unless one of these folders has changed.
_FRESH_SECONDS = 5
_CHANGED_BY_INSTALLS = ("", ".cache", ".config", ".local", ".local/bin", ".local/share")


def with_private_home(permissions: Permissions, settings: Settings) -> Permissions:
    """Hides the application data too, and shows the toolchains, the project and the skills."""
    caller = settings.caller
    env = caller.env | settings.config.shell_environment_policy.set
    skills = (home / name for home in (caller.home, caller.codex_home) for name in SHOWN_IN_HOMES)
    needed = (settings.project_root or caller.cwd, *permissions.git_folders, *skills)
    private = _application_data(permissions.user_home, env)
    return with_toolchains(replace(permissions, private=private), env, needed)


def with_toolchains(
    permissions: Permissions, env: Mapping[str, str], more: Iterable[Path] = ()
) -> Permissions:
    """Shows what the toolchains of this environment need, and `more`, with the links on the way."""
    home, roots = permissions.user_home, tuple(f"{root}/" for root in permissions.write_roots)
    routes = _toolchain_routes(_Home.of(home, env), permissions.git_configs)
    shared, found = _shared_folders(home, env), list[str]()
    for *links, real in (*routes, *(route(str(path)) for path in more)):
        # A command could aim a link of its own at anything.
        if real not in shared and not any(link.startswith(roots) for link in links):
            found += (*links, real)
    outermost: list[Path] = []
    for path in sorted(filter(permissions.is_private, map(Path, {*found}))):
        if not (outermost and is_within(path, outermost[-1])):
            outermost.append(path)
    return replace(permissions, toolchains=(*permissions.toolchains, *outermost))


def caches_of(home: Path, env: Mapping[str, str]) -> dict[Cache, Path]:
    return _caches(_Home.of(home, env))


@cache
def account_home() -> Path | None:
    if sys.platform == "win32":
        return Path.home()
    import pwd

    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return None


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


def git_config_files(home: Path, configs: Iterable[str]) -> list[Path]:
    """The user's git settings, with the files that those include."""
    files = [Path(file) for file in configs]
    for file in islice(files, _MAX_GIT_FILES):  # It grows, and includes can form a loop.
        for key, value in settings_in(str(file)):
            if key in ("include.path", "includeif.path"):
                files.append(home / value[2:] if value.startswith("~/") else file.parent / value)
    return files[:_MAX_GIT_FILES]


def changed_at(folder: Path | str) -> int:
    with suppress(OSError):
        return os.stat(folder).st_mtime_ns
    return 0


def names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(folder))
    return []


class _Home(NamedTuple):
    """A home at about one moment, so that sessions which start together search it only once."""

    path: Path
    variables: frozenset[tuple[str, str]]
    version: tuple[float, ...]

    @classmethod
    def of(cls, path: Path, env: Mapping[str, str]) -> "_Home":
        changes = (changed_at(f"{path}/{name}") for name in _CHANGED_BY_INSTALLS)
        return cls(path, frozenset(env.items()), (time.monotonic() // _FRESH_SECONDS, *changes))


@lru_cache(maxsize=4)
def _caches(home: _Home) -> dict[Cache, Path]:
    env = dict(home.variables)
    return find_caches(home.path, env, _text_of, account_home() or home.path, sys.platform)


@lru_cache(maxsize=4)
def _toolchain_routes(home: _Home, git_configs: tuple[str, ...]) -> list[list[str]]:
    """For each path that is needed: the links on the way to it, and then its real path."""
    env = dict(home.variables)
    paths = [*_usual(home.path, env), *_named(home.path, env), *_of_git(home.path, git_configs)]
    for each, path in _caches(home).items():
        paths += filter(os.path.lexists, visible_parts(each, path, home.path))
    # The `apply_patch` command runs triode's own code.
    paths += map(Path, (sys.prefix, sys.base_prefix, msgspec.__path__[0]))
    paths.append(Path(__file__).parents[2])
    routes = [*(route(str(path)) for path in paths), *_linked(home.path, env)]
    return [steps for steps in routes if os.access(steps[-1], os.F_OK)]


def _application_data(home: Path, env: Mapping[str, str]) -> tuple[Path, ...]:
    """The folders that are as private as the home's dot-files, though they are not among them."""
    named = (xdg_folder(kind, home, env) for kind in ("CONFIG", "DATA", "STATE"))
    inside = (folder for folder in named if is_within(folder.parent, home))
    folders = map(resolved, (*inside, *(home / name for name in APPLICATION_DATA)))
    return tuple(folder for folder in folders if not is_within(home, folder))


def _usual(home: Path, env: Mapping[str, str]) -> Iterator[Path]:
    for kind, names in TOOLCHAINS.items():
        folder = xdg_folder(kind, home, env) if kind else home
        present = {*names_in(folder)}
        yield from (folder / name for name in names if name.partition("/")[0] in present)
    for name in MIRROR_SETTINGS:
        if (text := _text_of(f"{home}/{name}")) and not re.search(_MAY_BE_SECRET, text):
            yield home / name


def _of_git(home: Path, configs: Iterable[str]) -> Iterator[Path]:
    for file in git_config_files(home, configs):
        yield file
        for key, value in settings_in(str(file)):
            if key in _NAMED_BY_GIT and value.startswith(("/", "~/")):
                yield home / value.removeprefix("~/")


def _named(home: Path, env: Mapping[str, str]) -> Iterator[Path]:
    """What PATH and the toolchains' variables name."""
    shared = _shared_folders(home, env)
    for name in ("PATH", *TOOLCHAIN_VARIABLES):
        for entry in env.get(name, "").split(os.pathsep):
            if is_absolute(entry) and os.access(entry, os.F_OK):
                yield _installation(Path(entry), shared) if name == "PATH" else Path(entry)


def _linked(home: Path, env: Mapping[str, str]) -> Iterator[list[str]]:
    """The routes to the installations that programs on PATH are links into, as pipx's are."""
    shared = _shared_folders(home, env)
    on_path = {entry.rstrip("/") for entry in env.get("PATH", "").split(os.pathsep)}
    for folder in on_path & {f"{home}/bin", f"{home}/.local/bin", "/usr/local/bin"}:
        with suppress(OSError), os.scandir(folder) as entries:
            for *links, real in [route(entry.path) for entry in entries if entry.is_symlink()]:
                if real.startswith(f"{home}/") and os.path.isfile(real):
                    above = Path(real).parent
                    whole = real if str(above) in shared else str(_installation(above, shared))
                    yield [*links, whole]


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
    return {str(home), f"{home}/.local", *map(str, xdg)}


def _text_of(file: Path | str) -> str:
    with suppress(TriodeError):
        return (os.access(file, os.F_OK) and read_text(Path(file))) or ""
    return ""
