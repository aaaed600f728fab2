"""Copies a project as it is on disk, with what its commands need in order to run.

Nothing is linked to the original, so an install in the copy cannot change it. An environment names
its project in scripts, links and editable installs, and those are made to name the copy. Files are
opened without following links, since a job may swap one in meanwhile.
"""

import errno
import os
import re
import shutil
import stat
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from glob import escape, glob
from pathlib import Path

import trio

from triode.actors.supervisor.journal import copy_content
from triode.actors.system import fs
from triode.actors.system.files import resolved
from triode.actors.system.git import USUAL_EXCLUDES
from triode.actors.system.trees import make_folder, walk
from triode.actors.undo.disk import look, names_in, opened
from triode.pipeline.paths import is_within
from triode.pipeline.undo.steps import is_folder
from triode.pipeline.worktrees import mover

# Gives those of the paths that git ignores.
Ignored = Callable[[list[str]], Awaitable[Collection[str]]]

_INSTALLED = {"node_modules", "bower_components", ".yarn", ".pixi", "Pods"}
_DEPENDENCIES = {*_INSTALLED, "vendor", "deps"}  # People also keep code of their own in these two.
_NEVER_MERGED = set(USUAL_EXCLUDES.replace("/", "").split())
# What these hold is made again when it is needed, and often names the original's path.
_CACHES = {"__pycache__", ".tox", ".nox", ".gradle", ".next", ".turbo", ".hypothesis", ".coverage"}
_OF_CACHES = ("CACHEDIR.TAG", "CMakeCache.txt")
# For ignored files that are no environment, such as `.env` and generated code.
_MAX_IGNORED_BYTES, _MAX_ALL_IGNORED_BYTES = 64 * 2**20, 256 * 2**20
_BLOCK_BYTES = 4096
_MAX_REWRITTEN_BYTES = 2**20
_NAMES_PATHS = re.compile(
    r"(\A|/)(\.?bin/[^/]+|pyvenv\.cfg|direct_url\.json|\.env[^/]*|\.modules\.yaml"
    r"|\.pnpm-workspace-state[^/]*|[^/]*(\.pth|\.egg-link|_editable[^/]*\.py))\Z"
)
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


class Copier:
    """Copies from `source` to `root`. Paths are relative to those, and it runs in a trio thread."""

    def __init__(self, source: Path, root: Path, is_hidden: Callable[[str], bool]) -> None:
        self.files: list[str] = []  # Those that git does not ignore.
        self.ignored: list[str] = []
        self.left_out: list[str] = []
        self.environments: dict[str, str] = {}  # From outside the project, each with its copy.
        self._source, self._root = source, root
        self._is_hidden = is_hidden

    def copy_project(
        self, tracked: Collection[str], ignored_of: Ignored, active: str | None
    ) -> None:
        """Goes down a level at a time, and asks git about each. `active` is $VIRTUAL_ENV."""
        known = {""}
        for path in tracked:
            while path not in known:
                known.add(path)
                path = os.path.dirname(path)
        ignored, level = [], self._entries("")
        while level:
            untracked = [path for path in level if path not in known]
            by_git = trio.from_thread.run(ignored_of, untracked) if untracked else ()
            paths, level = level, []
            for path in paths:
                original = self._source / path
                is_usual = original.name in _NEVER_MERGED and path not in known
                is_venv = _is_python(original) and f"{path}/pyvenv.cfg" not in known
                if path in by_git or is_usual or is_venv:
                    ignored.append(path)
                elif is_folder(look(str(original))):
                    (self._root / path).mkdir()
                    level += self._entries(path)
                elif self._copy(str(original), path):
                    self.files.append(path)
        self.copy_ignored(self._worth_copying(ignored), active)

    def copy_ignored(self, paths: Collection[str], active: str | None) -> None:
        """An environment that is a link, or is active from elsewhere, becomes the copy's own."""
        originals = {path: self._source / path for path in paths}
        if active and os.path.isabs(active) and os.path.isfile(f"{active}/pyvenv.cfg"):
            name = next((p for p, o in originals.items() if resolved(o) == resolved(active)), None)
            if not (name or is_within(Path(active), self._source)):
                name = ".venv-active" if os.path.lexists(self._source / ".venv") else ".venv"
                originals[name] = Path(active)
            if name:
                self.environments[active] = str(self._root / name)
        for path, original in originals.items():
            if is_environment(real := resolved(original)) and not is_within(real, self._source):
                self.environments[str(real)] = str(self._root / path)
                originals[path] = real
        moved = mover({str(self._source): str(self._root)} | self.environments)
        for path, original in originals.items():
            parent = (self._root / path).parent
            if os.path.lexists(self._root / path) or resolved(parent) != parent:
                continue  # A sub-agent's earlier task has put something there.
            make_folder(parent)
            if self._copy(str(original), path, moved):
                self.ignored.append(path)
                if not is_within(original, self._source):  # The project may not ignore its copy.
                    ignore = self._root / path / ".gitignore"
                    with suppress(FileExistsError), ignore.open("x") as file:
                        file.write("*\n")

    def _entries(self, folder: str) -> list[str]:
        with self._skipping(folder):
            paths = (os.path.join(folder, name) for name in _names(str(self._source / folder)))
            return [path for path in paths if not self._is_hidden(f"{self._source}/{path}")]
        return []

    @contextmanager
    def _skipping(self, path: str) -> Iterator[None]:
        """Passes over what cannot be read, and what has been removed since it was listed."""
        try:
            yield
        except PermissionError:
            self.left_out.append(path)
        except OSError as error:
            if error.errno not in _GONE:
                raise

    def _worth_copying(self, paths: list[str]) -> list[str]:
        needed = [path for path in paths if is_environment(self._source / path)]
        others = (path for path in {*paths} - {*needed} if not is_cache(self._source / path))
        sizes, room = {path: _size(self._source / path) for path in others}, _MAX_ALL_IGNORED_BYTES
        for path in sorted(sizes, key=lambda path: (sizes[path], path)):
            room -= sizes[path]
            (needed if sizes[path] <= _MAX_IGNORED_BYTES and room >= 0 else self.left_out).append(
                path
            )
        return needed

    def _copy(self, top: str, path: str, moved: Callable[[bytes], bytes] | None = None) -> bool:
        """Copies a file or a whole folder, unless that is hidden, unreadable or gone."""
        is_copied, waiting = False, [(top, path)]
        while waiting:
            trio.from_thread.check_cancelled()
            original, path = waiting.pop()
            with self._skipping(path):
                if self._is_hidden(original) or not (state := look(original)):
                    continue
                copy = f"{self._root}/{path}"
                if is_folder(state):
                    names = _names(original)
                    os.mkdir(copy, stat.S_IMODE(state.mode) | stat.S_IRWXU)
                    waiting += ((f"{original}/{name}", f"{path}/{name}") for name in names)
                elif stat.S_ISLNK(state.mode):
                    os.symlink(self._target(original, state.content or "", top, moved), copy)
                elif stat.S_ISREG(state.mode):
                    _copy_file(original, copy, moved if _NAMES_PATHS.search(path) else None)
                else:
                    continue
                is_copied = True
        return is_copied

    def _target(
        self, link: str, target: str, top: str, moved: Callable[[bytes], bytes] | None
    ) -> bytes:
        if not moved:
            return os.fsencode(target)
        whole = os.path.normpath(os.path.join(os.path.dirname(link), target))
        inside = str(self._source) if link.startswith(f"{self._source}/") else top
        # A relative link that leads out of what is copied would lead nowhere.
        return moved(os.fsencode(target if whole.startswith(f"{inside}/") else whole))


def is_environment(folder: Path) -> bool:
    """Whether a folder that git ignores holds installed packages."""
    return (folder.name in _DEPENDENCIES and os.path.isdir(folder)) or _is_python(folder)


def is_installed(folder: Path) -> bool:
    """Whether it is an environment in which only an installer adds packages."""
    return folder.name in _INSTALLED or _is_python(folder)


def is_cache(path: Path) -> bool:
    return path.name in _CACHES or any(os.access(f"{path}/{n}", os.F_OK) for n in _OF_CACHES)


def editable_folders(source: Path, env: Mapping[str, str], in_venvs: bool = False) -> list[Path]:
    """What the user's Python imports from the project.

    The project's own environments and the active one count only with `in_venvs`.
    """
    python = shutil.which("python3", path=env.get("PATH"))
    prefixes = [env.get("CONDA_PREFIX"), f"{env.get('HOME')}/.local", env.get("VIRTUAL_ENV")]
    prefixes.append(python and str(Path(python).parents[1]))
    if in_venvs:
        prefixes += (
            str(source / name) for name in _names(str(source)) if _is_python(source / name)
        )
    inside = re.escape(str(source)) + r"(?:/[^'\r\n]*)?"
    found: list[Path] = []
    for prefix in filter(None, prefixes):
        if not in_venvs and (is_within(Path(prefix), source) or prefix == env.get("VIRTUAL_ENV")):
            continue
        packages = f"{escape(prefix)}/lib/python3*/site-packages"
        for text in _texts(f"{packages}/*.pth"):
            found += map(Path, re.findall(rf"(?m)^{inside}$", text))
        for text in _texts(f"{packages}/__editable__*.py"):
            found += (Path(package).parent for package in re.findall(rf": '({inside})'", text))
    return [folder for folder in dict.fromkeys(found) if is_within(folder, source)]


def _is_python(folder: Path) -> bool:
    return any(os.access(f"{folder}/{name}", os.F_OK) for name in ("pyvenv.cfg", "conda-meta"))


def _names(folder: str) -> list[str]:
    return [name for name in names_in(folder) if name != ".git"]


def _texts(pattern: str) -> Iterator[str]:
    for file in filter(os.path.isfile, sorted(glob(pattern))):
        with suppress(OSError):
            yield os.fsdecode(Path(file).read_bytes())


def _copy_file(original: str, copy: str, moved: Callable[[bytes], bytes] | None) -> None:
    """It keeps the time, so that builds and compiled Python files stay valid."""
    with opened(original) as old, open(copy, "xb", opener=partial(fs.open, mode=0o666)) as new:
        status = os.fstat(old.fileno())
        fs.fchmod(new.fileno(), status.st_mode & 0o777 | stat.S_IRUSR)
        if moved and status.st_size <= _MAX_REWRITTEN_BYTES:
            data = old.read()
            new.write(aimed := data if b"\0" in data else moved(data))
            if aimed != data:
                return
            new.flush()
        else:
            copy_content(old.fileno(), new.fileno())
        fs.utime(new.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def _size(path: Path) -> int:
    """It stops counting once that is too much."""
    files = (f"{parent}/{name}" for parent, _, names in walk(path) for name in names)
    size = 0
    for file in files if is_folder(look(str(path))) else [str(path)]:
        with suppress(OSError):
            size += os.lstat(file).st_size + _BLOCK_BYTES
        if size > _MAX_IGNORED_BYTES:
            break
    return size
