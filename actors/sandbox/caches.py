"""Keeps what a project's commands write to their tools' caches, apart from the user's own caches.

Under bubblewrap, a cache that exists gets an overlay: commands read the user's files, and their
writes go to a layer. Any other cache is moved by its tool's variable. Both are kept in the
project's folder, under `caches` in triode's home:

    moved/NAME     shared by all of the project's sessions, since tools lock their own caches
    0/, 1/ ...     layers. Each takes one session's writes at a time, and the others read it
    size           the bytes in all of these, when they were last counted

The folder is locked while a session uses it, and removed whole when the limit is passed.
"""

import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from triode.actors.sandbox.folder import TMP, SessionFolder
from triode.actors.sandbox.home import account_home, caches_of, changed_at
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.project_root import main_checkout, project_top
from triode.actors.system.trees import make_folder, remove_tree, scratch_folder, walk
from triode.pipeline.config.settings import Settings
from triode.pipeline.paths import is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.caches import MAVEN, Cache, java_home

_MAX_LAYERS = 4  # The writes of further sessions at once last only as long as they do.
_DAY_SECONDS = 24 * 3600
_UNUSED_SECONDS = 30 * _DAY_SECONDS
# Tools never rewrite these, so a link to the user's file serves as well as a copy.
_ARCHIVES = (".crate", ".jar", ".pom", ".sha1", ".zip", ".mod", ".pack", ".aar", ".module")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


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
        own = next(filter(self._take, kept), self._folder.path / "layers")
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
            with suppress(OSError):  # The tool then downloads what it lacks.
                self._fill(cache, real, moved / cache.inner, permissions)
                self._add_settings(moved, real, cache.settings, permissions)
            if cache is MAVEN:
                variables["MAVEN_OPTS"] = self._maven_options(env, moved, permissions)
            else:
                variables[cache.variable] = str(moved)
        return variables

    def close(self) -> None:
        """Enforces the limit. It can be slow, but only if much was written."""
        self._locks.close()
        if kept := self._kept:
            with suppress(OSError):
                # Counting walks every file, so it waits until the disk has filled noticeably.
                written = self._free_at_first - shutil.disk_usage(kept).free
                if written > self._limit / 1000 or _age(kept / "size") > _DAY_SECONDS:
                    (kept / "size").write_text(str(_bytes_in(kept)))
                    _prune(kept.parent, self._limit)

    def _keep_in(self, kept: Path) -> None:
        self._locks.callback(os.close, _lock(private_folder(kept), fcntl.LOCK_SH))
        (kept / "moved").mkdir(exist_ok=True)
        os.utime(kept)
        self._free_at_first = shutil.disk_usage(kept).free
        self._kept, self.moved = kept, kept / "moved"

    def _take(self, layer: Path) -> bool:
        with suppress(OSError):
            self._locks.callback(os.close, _lock(private_folder(layer), fcntl.LOCK_EX))
            return True
        return False

    def _fill(self, cache: Cache, users: Path, moved: Path, permissions: Permissions) -> None:
        """Starts a moved cache with what the user's has, so that an offline build still works."""
        if not (cache.installs or cache.downloads) or not os.access(users, os.F_OK):
            return
        if os.path.lexists(top := self.moved / cache.name) or not self._is_used(cache):
            return
        # Commands can write the moved caches, so this one is made elsewhere and then put there.
        with scratch_folder("new-", self._kept or self._folder.path) as draft:
            new = make_folder(draft / moved.relative_to(self.moved))
            for name in cache.installs:
                for entry in (users / name).glob("[!.]*"):
                    (make_folder(new / name) / entry.name).symlink_to(entry)
            for name in cache.downloads:
                if permissions.can_read(resolved(users / name)):
                    _mirror(users / name, new / name, permissions)
            make_folder(self.moved)
            os.rename(draft / cache.name, top)

    def _is_used(self, cache: Cache) -> bool:
        patterns = (depth + name for depth in ("", "*/") for name in cache.used_by)
        return not cache.used_by or any(any(self._project.glob(each)) for each in patterns)

    def _add_settings(
        self, moved: Path, users: Path, names: tuple[str, ...], permissions: Permissions
    ) -> None:
        """Gives a moved home each of the user's settings, or its replacement if it is hidden."""
        if not names or not os.access(users, os.F_OK):
            return
        with ExitStack() as stack:
            stack.callback(os.close, folder := self._open_moved(moved))
            for name in names:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
                # A link to a replacement would break for other sessions when this one ends.
                if copy := self._folder.replacements.get(users / name):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with open(os.open(name, flags, 0o600, dir_fd=folder), "wb") as file:
                        file.write(copy.read_bytes())
                elif os.access(users / name, os.F_OK) and permissions.can_read(users / name):
                    os.symlink(users / name, name, dir_fd=folder)

    def _open_moved(self, path: Path) -> int:
        """Makes and opens a folder among the moved caches, where a command may have left a link."""
        folder = os.open(make_folder(self.moved), _FOLDER)
        for name in path.relative_to(self.moved).parts:
            with ExitStack() as stack:
                stack.callback(os.close, folder)
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                folder = os.open(name, _FOLDER, dir_fd=folder)
        return folder

    def _maven_options(self, env: Mapping[str, str], moved: Path, permissions: Permissions) -> str:
        options = [env.get("MAVEN_OPTS", ""), f"-D{MAVEN.variable}={moved}"]
        users, home = java_home(env, account_home() or self._home) / ".m2", self.moved / "java"
        # Maven stops at settings that it cannot read, and has no variable that names others.
        if os.access(users / "settings.xml", os.F_OK):
            with suppress(OSError):
                names = ("settings.xml", "toolchains.xml")
                self._add_settings(home / ".m2", resolved(users), names, permissions)
                options.append(f"-Duser.home={home}")
        return " ".join(options).strip()


def _mirror(source: Path, target: Path, permissions: Permissions) -> None:
    """Links to the archives under `source`, and copies the small files that describe them."""
    built_here = set()
    for folder, _, files in walk(source):
        if "maven-metadata-local.xml" in files:  # `mvn install` writes over these versions.
            built_here.add(folder)
        new = make_folder(target / os.path.relpath(folder, source))
        for name in files:
            path = os.path.join(folder, name)
            is_fixed = name.endswith(_ARCHIVES) and os.path.dirname(folder) not in built_here
            with suppress(OSError):
                if is_fixed:
                    os.symlink(path, f"{new}/{name}")
                elif permissions.can_read(Path(path)):
                    shutil.copy2(path, f"{new}/{name}", follow_symlinks=False)


def _prune(root: Path, limit: int) -> None:
    """Keeps the most recently used projects that fit, and any that a session is using."""
    total = 0
    for project in sorted(root.iterdir(), key=changed_at, reverse=True):
        size = 0
        with suppress(OSError, ValueError):
            size = int((project / "size").read_text())
        if total + size > limit or _age(project) > _UNUSED_SECONDS:
            with suppress(OSError), ExitStack() as stack:
                stack.callback(os.close, _lock(project, fcntl.LOCK_EX))
                # Half a cache is worse than none, so it is renamed before it is removed.
                remove_tree(project.rename(root / f"removed-{os.urandom(4).hex()}"))
                continue
        total += size


def _bytes_in(root: Path) -> int:
    total = 0
    for folder, folders, files in walk(root):
        for name in (*folders, *files):
            with suppress(OSError):
                status = os.lstat(f"{folder}/{name}")
                links = 1 if stat.S_ISDIR(status.st_mode) else status.st_nlink
                total += status.st_blocks * 512 // links
    return total


def _lock(folder: Path, kind: int) -> int:
    with ExitStack() as on_failure:
        on_failure.callback(os.close, fd := os.open(folder, _FOLDER))
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
        on_failure.pop_all()
    return fd


def _age(path: Path) -> float:
    return time.time() - changed_at(path) / 1e9


def _name_for(path: Path) -> str:
    name = "".join(char for char in path.name[:40] if char.isascii() and char.isalnum())
    return f"{name}-{sha256(os.fsencode(path)).hexdigest()[:12]}"
