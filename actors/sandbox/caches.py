"""Keeps what a project's commands write to their tools' caches, apart from the user's own caches.

Under bubblewrap, a cache that exists gets an overlay: commands read the user's files, and their
writes go to a layer. Any other cache is moved by its tool's variable. Both are kept in the
project's folder, under `caches` in triode's home:

    moved/NAME     shared by all of the project's sessions, since tools lock their own caches
    0/, 1/ ...     layers. Each takes one session's writes at a time, and the others read it
    *.filled       when a moved cache last got what is new in the user's
    size           the bytes in all of these, when they were last counted

The folder is locked while a session uses it, and removed whole when the limit is passed.
"""

import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from triode.actors.sandbox.folder import TMP, SessionFolder
from triode.actors.sandbox.home import account_home, caches_of, changed_at
from triode.actors.system import bytes_used, fs, lock_folder
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.project_root import main_checkout, project_top
from triode.actors.system.trees import make_folder, remove_tree, walk
from triode.pipeline.config.settings import Settings
from triode.pipeline.paths import is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.caches import CARGO, MAVEN, Cache, java_home

_MAX_LAYERS = 4  # The writes of further sessions at once last only as long as they do.
_DAY_SECONDS = 24 * 3600
_UNUSED_SECONDS = 30 * _DAY_SECONDS
_CLOCK_TICK_NS = 10**7  # A file's times can lag the clock by this much.
# Tools never rewrite these, so a link to the user's file serves as well as a copy.
_ARCHIVES = (".crate", ".jar", ".pom", ".sha1", ".zip", ".mod", ".pack", ".aar", ".module")
_FOLDER = os.O_RDONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW


class Caches:
    """One session's use of its project's caches. Call `close` when its commands have ended."""

    def __init__(self, folder: SessionFolder, settings: Settings) -> None:
        caller = settings.caller
        self._folder = folder
        self._home = resolved(caller.user_home)
        self._env = caller.env | settings.config.shell_environment_policy.set
        self._project = project_top(caller.cwd, settings)
        self._limit = settings.config.sandbox.max_cache_mb * 2**20
        self._locks = ExitStack()
        self._kept: Path | None = None
        self._free_at_first = 0
        self._filled: set[Cache] = set()
        self.overlaid: set[Path] = set()  # The back end adds each cache that it has covered.
        self.moved = folder.temp / ".caches"
        # What a read-only session wrote must not run in one that may write, and each run of a
        # batch, whose copy is in triode's home, must not depend on the runs before it.
        project, home = main_checkout(self._project) or self._project, resolved(caller.home)
        may_write = settings.config.sandbox_mode == "workspace-write"
        if self._limit and may_write and not is_within(project, home):
            with suppress(OSError):  # Triode's home may be full or read-only.
                self._keep_in(home / "caches" / _name_for(project))

    def existing(self) -> dict[Path, Cache]:
        """The user's caches that an overlay could cover."""
        found = caches_of(self._home, self._env).items()
        real = {resolved(path): cache for cache, path in found if os.path.isdir(path)}
        shared = (self._home, *self._home.parents, TMP)
        return {path: cache for path, cache in real.items() if path not in shared}

    def writable_in(self, permissions: Permissions) -> Permissions:
        """The permissions for a back end to enforce, which also open the moved caches."""
        if not self._kept:
            return permissions
        return replace(permissions, writable=(*permissions.writable, self.moved))

    def layers(self, caches: Iterable[Path]) -> Iterator[list[Path]]:
        """For each cache: the folder for this session's writes, then those of other sessions."""
        kept = [self._kept / str(n) for n in range(_MAX_LAYERS)] if self._kept else []
        own = next(filter(self._take, kept), self._folder.layers)
        others = [layer for layer in kept if layer != own and layer.exists()]
        for name in map(_name_for, caches):
            yield [own / name, *filter(Path.exists, (layer / name for layer in others))]

    def variables(self, env: Mapping[str, str], permissions: Permissions) -> dict[str, str]:
        """Moves each cache that has no overlay and is not writable. The first time can be slow."""
        variables = {} if "UV_LINK_MODE" in env else {"UV_LINK_MODE": "copy"}  # Or uv warns.
        for cache, path in caches_of(self._home, env).items():
            real = resolved(path) if os.access(path, os.F_OK) else path
            if real in self.overlaid or permissions.can_write(real):
                continue
            moved = self.moved / cache.name
            if sys.platform != "win32":  # There, an ordinary user cannot make the links.
                with suppress(OSError):  # The tool then downloads what it lacks.
                    self._fill(cache, real, moved / cache.inner, permissions)
                    self._add_settings(moved, path, cache.settings, permissions)
            if cache is MAVEN:
                variables["MAVEN_OPTS"] = self._maven_options(env, moved, permissions)
            else:
                variables[cache.variable] = str(moved)
            if cache is CARGO:
                variables |= self._cargo_limit(path, permissions.workspace)
        return variables

    def close(self) -> None:
        """Enforces the limit. It can be slow, but only if much was written."""
        self._locks.close()
        if kept := self._kept:
            with suppress(OSError):
                # Counting walks every file, so it waits until the disk has filled noticeably.
                written = self._free_at_first - shutil.disk_usage(kept).free
                if written > self._limit / 1000 or _age(kept / "size") > _DAY_SECONDS:
                    (kept / "size").write_text(str(bytes_in(kept)))
                    prune(kept.parent, self._limit)

    def _keep_in(self, kept: Path) -> None:
        self._locks.callback(os.close, lock_folder(private_folder(kept), shared=True))
        (kept / "moved").mkdir(exist_ok=True)
        os.utime(kept)
        self._free_at_first = shutil.disk_usage(kept).free
        self._kept, self.moved = kept, kept / "moved"

    def _take(self, layer: Path) -> bool:
        with suppress(OSError):
            self._locks.callback(os.close, lock_folder(private_folder(layer)))
            return True
        return False

    def _fill(self, cache: Cache, users: Path, moved: Path, permissions: Permissions) -> None:
        """Adds what is new in the user's cache to the moved one, so that offline builds work."""
        if cache in self._filled or not (cache.installs or cache.downloads):
            return
        self._filled.add(cache)
        if not (os.access(users, os.F_OK) and self._is_used(cache)):
            return
        stamp = (self._kept or self._folder.path) / f"{_name_for(users)}.filled"
        since, now = changed_at(stamp) if moved.exists() else 0, time.time_ns()
        for name in cache.installs:
            for entry in (users / name).glob("[!.]*"):
                with suppress(FileExistsError), self._opened(moved / name) as folder:
                    os.symlink(entry, entry.name, dir_fd=folder)
        for name in cache.downloads:
            for source, files, may_link in _changed_files(users / name, since):
                with self._opened(moved / source.relative_to(users)) as folder:
                    for file in files:
                        if may_link and file.endswith(_ARCHIVES):
                            _put(f"{source}/{file}", folder, file, os.symlink)
                        elif permissions.can_read(source / file):
                            _put(f"{source}/{file}", folder, file, _copy)
        stamp.touch()
        os.utime(stamp, ns=(now - _CLOCK_TICK_NS,) * 2)

    def _is_used(self, cache: Cache) -> bool:
        patterns = (depth + name for depth in ("", "*/") for name in cache.used_by)
        return not cache.used_by or any(any(self._project.glob(each)) for each in patterns)

    def _add_settings(
        self, moved: Path, users: Path, names: tuple[str, ...], permissions: Permissions
    ) -> None:
        """Gives a moved home each of the user's settings, or its replacement if it is hidden."""
        if not names or not os.access(users, os.F_OK):
            return
        with self._opened(moved) as folder:
            for name in names:
                # A link to a replacement would break for other sessions when this one ends.
                if copy := self._folder.replacements.get(users / name):
                    _put(str(copy), folder, name, _copy)
                elif os.path.exists(real := resolved(users / name)) and permissions.can_read(real):
                    _put(str(real), folder, name, os.symlink)
                else:
                    with suppress(OSError):
                        os.unlink(name, dir_fd=folder)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[int]:
        """Makes and opens a folder among the moved caches, where a command may have left a link."""
        with ExitStack() as stack:
            stack.callback(os.close, folder := os.open(make_folder(self.moved), _FOLDER))
            for name in path.parts[len(self.moved.parts) :]:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                stack.callback(os.close, folder := os.open(name, _FOLDER, dir_fd=folder))
            yield folder

    def _cargo_limit(self, users: Path, workspace: Path) -> dict[str, str]:
        """Ends Cargo's search of the folders above before it fails at hidden settings."""
        is_hidden = any(path.parent == users for path in self._folder.replacements)
        if not (is_hidden and is_within(workspace.parent, users.parent)):
            return {}
        return {"__CARGO_TEST_ROOT": str(Path(*workspace.parts[: len(users.parts)]))}

    def _maven_options(self, env: Mapping[str, str], moved: Path, permissions: Permissions) -> str:
        options = [env.get("MAVEN_OPTS", ""), f"-D{MAVEN.variable}={moved}"]
        users, home = java_home(env, account_home() or self._home) / ".m2", self.moved / "java"
        # Maven stops at settings that it cannot read, and has no variable that names others.
        if os.access(users / "settings.xml", os.F_OK):
            with suppress(OSError):
                names = ("settings.xml", "toolchains.xml")
                self._add_settings(home / ".m2", users, names, permissions)
                options.append(f"-Duser.home={home}")
        return " ".join(options).strip()


def _changed_files(root: Path, since: int) -> Iterator[tuple[Path, list[str], bool]]:
    """Each folder with its newer files, and whether its archives are safe to link to."""
    built_here = set()
    for folder, _, files in walk(root):
        if "maven-metadata-local.xml" in files:  # `mvn install` writes over these versions.
            built_here.add(folder)
        with suppress(OSError):  # The user's own build may be changing it.
            if since:
                files = [name for name in files if os.lstat(f"{folder}/{name}").st_ctime_ns > since]
            if files:
                yield Path(folder), files, os.path.dirname(folder) not in built_here


def _put(source: str, folder: int, name: str, make: Callable[..., None]) -> None:
    """Replaces a file in one step, since another session's command may be reading it."""
    with suppress(OSError):
        try:
            make(source, name, dir_fd=folder)
        except FileExistsError:
            make(source, draft := f".{os.urandom(6).hex()}", dir_fd=folder)
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _copy(source: str, name: str, dir_fd: int) -> None:
    with open(os.open(source, os.O_RDONLY | fs.O_NOFOLLOW | os.O_NONBLOCK), "rb") as old:
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, os.fstat(old.fileno()).st_mode
        with open(os.open(name, flags, mode & 0o777, dir_fd=dir_fd), "wb") as new:
            shutil.copyfileobj(old, new)


def prune(root: Path, limit: int) -> None:
    """Keeps the most recently used folders that fit, and any that a session is using."""
    total = 0
    for project in sorted(root.iterdir(), key=changed_at, reverse=True):
        size = 0
        with suppress(OSError, ValueError):
            size = int((project / "size").read_text())
        if total + size > limit or _age(project) > _UNUSED_SECONDS:
            with suppress(OSError), ExitStack() as stack:
                stack.callback(os.close, lock_folder(project))
                # Half a cache is worse than none, so it is renamed before it is removed.
                remove_tree(project.rename(root / f"removed-{os.urandom(4).hex()}"))
                continue
        total += size


def bytes_in(root: Path) -> int:
    total = 0
    for folder, folders, files in walk(root):
        for name in (*folders, *files):
            with suppress(OSError):
                status = os.lstat(f"{folder}/{name}")
                links = 1 if stat.S_ISDIR(status.st_mode) else status.st_nlink
                total += bytes_used(status) // links
    return total


def _age(path: Path) -> float:
    return time.time() - changed_at(path) / 1e9


def _name_for(path: Path) -> str:
    name = "".join(char for char in path.name[:40] if char.isascii() and char.isalnum())
    return f"{name}-{sha256(os.fsencode(path)).hexdigest()[:12]}"
