"""Undoing changes to protected paths that the kernel cannot block.

No mount can cover a name that does not exist or pin a link, and Landlock cannot keep a path
read-only inside a writable one. Such paths are recorded before a command and compared after it.
"""

import itertools
import logging
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from triode.actors.system.files import replace_file
from triode.pipeline.policy.permissions import Permissions

# MERGED actors/sandbox/snapshots: A protected path as it was: taking its picture, comparing, and putting it back.
_log = logging.getLogger(__name__)

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LARGEST_CONFIG = 2**20
# What lies deeper in a protected folder is not compared, which bounds the recursion here.
_MAX_DEPTH = 64


class PathState(Struct, frozen=True):
    """A path as it was. Of a `repository` only the kind counts: its controls are nodes too."""

    kind: Literal["missing", "file", "link", "folder", "repository", "other"]
    mode: int = 0
    data: bytes = b""
    children: dict[bytes, "PathState"] = {}


_MISSING = PathState("missing")


def snapshot(path: Path, depth: int = 0) -> PathState:
    try:
        status = path.lstat()
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            return PathState("link", data=os.fsencode(os.readlink(path)))
        if stat.S_ISREG(status.st_mode):
            return PathState("file", mode, path.read_bytes())
        if not stat.S_ISDIR(status.st_mode) or depth > _MAX_DEPTH:
            return PathState("other")
        if path.name == ".git" or ((path / "HEAD").is_file() and (path / "refs").is_dir()):
            return PathState("repository")
        children = {os.fsencode(child.name): snapshot(child, depth + 1) for child in path.iterdir()}
        return PathState("folder", mode, children=children)
    except (FileNotFoundError, NotADirectoryError):
        return _MISSING
    except OSError:
        return PathState("other")


def _is_unchanged(path: Path, node: PathState) -> bool:
    """Reads no more than the node holds, whatever a command has put there."""
    try:
        status = path.lstat()
        same_mode = stat.S_IMODE(status.st_mode) == node.mode
        match node.kind:
            case "link":
                return os.fsencode(os.readlink(path)) == node.data
            case "file" if stat.S_ISREG(status.st_mode) and status.st_size == len(node.data):
                return same_mode and path.read_bytes() == node.data
            case "folder" if stat.S_ISDIR(status.st_mode) and same_mode:
                children = {os.fsdecode(name): child for name, child in node.children.items()}
                return set(os.listdir(path)) == children.keys() and all(
                    _is_unchanged(path / name, child) for name, child in children.items()
                )
            case "repository":
                return stat.S_ISDIR(status.st_mode)
        return node.kind == "other"
    except (FileNotFoundError, NotADirectoryError):
        return node == _MISSING
    except OSError:
        return node.kind == "other"


def restore(path: Path, node: PathState) -> list[str]:
    """Nothing is deleted: what a command made is renamed. Returns a note for each change."""
    if _is_unchanged(path, node):
        return []
    try:
        if node == _MISSING and path.name == ".git" and stat.S_ISDIR(path.lstat().st_mode):
            return _disarm(path)
        return [_put_back(path, node)]
    except (FileNotFoundError, NotADirectoryError):
        return []  # Its folder is gone, which that folder's own note says.
    except OSError as error:
        _log.warning("Could not restore %s", path, exc_info=True)
        return [f"The protected {path} was changed and could not be put back: {error.strerror}."]


def _disarm(repository: Path) -> list[str]:
    """A new repository may stay, without anything in it that makes git run a program."""
    from triode.pipeline.sandbox.git_config import harmless_part

    with _opened(repository):  # Opening it gives us back the right to look inside.
        hooks, config = repository / "hooks", repository / "config"
    controls = [repository / "commondir", repository / "config.worktree"]
    if not _holds_only_samples(hooks):
        controls.append(hooks)
    notes = [note for control in controls for note in restore(control, _MISSING)]
    if config.is_symlink() or not config.is_file() or config.stat().st_size > _LARGEST_CONFIG:
        return notes + restore(config, _MISSING)
    found = snapshot(config)
    return notes + restore(config, PathState("file", found.mode, harmless_part(found.data)))


def _holds_only_samples(hooks: Path) -> bool:
    with suppress(OSError):
        return not hooks.is_symlink() and all(
            name.endswith(".sample") for name in os.listdir(hooks)
        )
    return False


def _put_back(path: Path, node: PathState) -> str:
    with _opened(path.parent) as parent:
        kept = _move_aside(parent, path.name)
        _write(parent, os.fsencode(path.name), node)
    if node == _MISSING:
        return f"{path} is protected, so what was created there was moved aside to {kept}."
    copy = f" The changed one is kept as {kept}." if kept else ""
    if node.kind == "repository":
        return f"The protected {path} was removed or replaced, and cannot be put back.{copy}"
    return f"{path} is protected, so the change to it was undone.{copy}"


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """Follows no link, since a command that still runs could aim one anywhere."""
    fd = os.open("/", _FOLDER)
    try:
        for name in folder.parts[1:]:
            with suppress(OSError, ValueError, NotImplementedError):
                status = os.lstat(name, dir_fd=fd)
                if name == folder.name and ~status.st_mode & 0o700:  # Locked, to keep us out.
                    os.chmod(name, status.st_mode | 0o700, dir_fd=fd, follow_symlinks=False)
            parent, fd = fd, os.open(name, _FOLDER | getattr(os, "O_PATH", 0), dir_fd=fd)
            os.close(parent)
        yield fd
    finally:
        os.close(fd)


def _move_aside(parent: int, name: str) -> str | None:
    kept = f"{name}.blocked-{os.urandom(3).hex()}"
    with suppress(FileNotFoundError):
        os.rename(name, kept, src_dir_fd=parent, dst_dir_fd=parent)
        return kept
    return None


def _write(parent: int, name: bytes, node: PathState) -> None:
    if node.kind == "link":
        os.symlink(node.data, name, dir_fd=parent)
    elif node.kind == "file":
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=parent), "wb") as file:
            os.fchmod(file.fileno(), node.mode)
            file.write(node.data)
    elif node.kind == "folder":
        os.mkdir(name, dir_fd=parent)
        folder = os.open(name, _FOLDER, dir_fd=parent)
        try:
            for child_name, child in node.children.items():
                _write(folder, child_name, child)
            os.fchmod(folder, node.mode)
        finally:
            os.close(folder)


# MERGED actors/sandbox/guard: Undoing changes to protected paths that the kernel cannot block.
#
# No mount can cover a name that does not exist or pin a link, and Landlock cannot keep a path
# read-only inside a writable one. Such paths are recorded before a command and compared after it.
class _Record(Struct):
    version: Literal[1]
    nodes: dict[bytes, PathState]


class ProtectedPaths:
    """One per session. `record` lets a later run finish the job if this one is killed."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._recorded: dict[Path, PathState] = {}
        self._nodes: dict[Path, PathState] = {}
        self._watchers = Counter[Path]()
        self._running: list[Permissions] = []

    def watch(self, permissions: Permissions, nests: bool) -> list[Path]:
        """A command starts. Pass the result to `release` when it has ended."""
        watched, guarded = [], set(permissions.guarded) - set(permissions.protected)
        for path, hidden_in_it in _exposed(permissions, nests).items():
            # With something hidden in it, such as triode's own home, even Landlock holds a path.
            held = (nests and path not in guarded) or any(map(os.path.exists, hidden_in_it))
            if path in self._nodes or self._needs_watching(path, held):
                self._nodes[path] = self._nodes.get(path) or snapshot(path)
                watched.append(path)
        if self._nodes and self._nodes != self._recorded:
            self._save()
        self._watchers.update(watched)
        self._running.append(permissions)
        return watched

    def release(self, permissions: Permissions, watched: list[Path]) -> list[str]:
        """Undo what was not allowed, and say so."""
        self._running.remove(permissions)
        self.accept([path for path in self._nodes if _allows(permissions, path)])
        notes = self.enforce()
        self._watchers -= Counter(watched)
        self._nodes = {path: node for path, node in self._nodes.items() if self._watchers[path]}
        return notes

    def enforce(self) -> list[str]:
        return [
            note
            for path, node in sorted(self._nodes.items())
            if not any(_allows(permissions, path) for permissions in self._running)
            for note in restore(path, node)
        ]

    def accept(self, paths: Iterable[Path]) -> None:
        """These were changed with approval, so their new state is the one to keep."""
        for changed, path in itertools.product(paths, self._nodes):
            if changed.is_relative_to(path):
                self._nodes[path] = snapshot(path)
                self._save()

    def rest(self) -> None:
        if self._recorded and not self._nodes:
            self._record.unlink(missing_ok=True)
            self._recorded = {}

    def recover(self) -> list[str]:
        """Enforce the record of a session that crashed."""
        try:
            record = msgspec.msgpack.decode(self._record.read_bytes(), type=_Record)
        except (OSError, msgspec.DecodeError):
            return []
        nodes = sorted((Path(os.fsdecode(path)), node) for path, node in record.nodes.items())
        return [note for path, node in nodes for note in restore(path, node)]

    def _needs_watching(self, path: Path, held: bool) -> bool:
        if held and os.path.exists(path) and not os.path.islink(path):
            return False
        # What is in a repository that does not exist yet is judged with the repository.
        parent = self._nodes.get(path.parent)
        return not parent or parent.kind == "repository"

    def _save(self) -> None:
        nodes = {os.fsencode(path): node for path, node in self._nodes.items()}
        with suppress(OSError):  # On a full disk, a command must still be able to free space.
            replace_file(self._record, msgspec.msgpack.encode(_Record(1, nodes)), sync=False)
            self._recorded = dict(self._nodes)


@lru_cache(maxsize=256)
def _exposed(permissions: Permissions, nests: bool) -> dict[Path, list[Path]]:
    """The protected paths that lie where a command can write, each with what is hidden in it."""

    def is_exposed(path: Path) -> bool:
        if nests:
            return permissions.can_write(path.parent)
        return any(map(path.is_relative_to, permissions.write_roots))

    limited = {path for path in _limited(permissions) if not _allows(permissions, path)}
    return {
        path: [hidden for hidden in permissions.hidden if f"{hidden}/".startswith(f"{path}/")]
        for path in sorted(filter(is_exposed, limited))
    }


def _allows(permissions: Permissions, path: Path) -> bool:
    inside = (granted.is_relative_to(path) for granted in permissions.granted)
    return not permissions.confined or (any(inside) and path in _limited(permissions))


def _limited(permissions: Permissions) -> tuple[Path, ...]:
    return (*permissions.protected, *permissions.guarded)
