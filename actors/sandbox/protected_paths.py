"""Undoes the changes to protected paths that the kernel cannot block.

Paths such as `.git/hooks` and `.triode` lie in the writable workspace, but what is written there
later runs outside the sandbox. A back end makes them read-only where it can. It cannot always: no
mount can cover a name that does not exist or pin a symbolic link, and Landlock cannot keep a path
read-only inside a writable one. Those paths are compared and restored instead:

1. `watch`, as a command starts, reads each such path into a `PathState`. Commands overlap, so the
   first state that was read stays until the last command that watches the path has ended.
2. `enforce` restores every path that differs from its state. It runs when a command ends, and also
   before one starts, so that a background job cannot prepare something for it to execute.
3. `release`, as a command ends, enforces and then forgets the paths that nobody watches.

A change is kept if the user approved it: it was made under a grant, with full access, or by triode
itself (`accept`). A new `.git` folder is kept too, without hooks or settings that run programs.

Restoring deletes nothing: what the command made is renamed to `NAME.blocked-*`. It follows no link,
since it runs outside the sandbox while other commands may still be changing the folder.

The states are also saved in the session's folder. If triode is killed, the next session finds that
record and enforces it (`recover`).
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

_log = logging.getLogger(__name__)

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_CONFIG_BYTES = 2**20
# What lies deeper in a protected folder is not compared, which bounds the recursion here.
_MAX_DEPTH = 64


class PathState(Struct, frozen=True):
    """A path as it was. A `repository` has no content here: its control files are separate."""

    kind: Literal["missing", "file", "link", "folder", "repository", "other"]
    mode: int = 0
    data: bytes = b""
    children: dict[bytes, "PathState"] = {}


_MISSING = PathState("missing")


class _Record(Struct):
    """The states as they are saved, by path."""

    version: Literal[1]
    nodes: dict[bytes, PathState]


class ProtectedPaths:
    """The protected paths that one `Sandbox` is watching. They are saved to the file `record`."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._saved: dict[Path, PathState] = {}
        self._states: dict[Path, PathState] = {}
        self._watchers = Counter[Path]()
        self._running: list[Permissions] = []

    def watch(self, permissions: Permissions, nests_read_only: bool) -> list[Path]:
        """A command starts. Pass the result to `release` when it has ended."""
        watched, guarded = [], set(permissions.guarded) - set(permissions.protected)
        for path, hidden_in_it in _exposed(permissions, nests_read_only).items():
            # Even Landlock protects a path with something hidden in it, such as triode's home.
            kernel_protects = (nests_read_only and path not in guarded) or any(
                map(os.path.exists, hidden_in_it)
            )
            if path in self._states or self._needs_watching(path, kernel_protects):
                self._states[path] = self._states.get(path) or _read_state(path)
                watched.append(path)
        if self._states and self._states != self._saved:
            self._save()
        self._watchers.update(watched)
        self._running.append(permissions)
        return watched

    def release(self, permissions: Permissions, watched: list[Path]) -> list[str]:
        """A command has ended. Undo what it may not do, and return a note for each change."""
        self._running.remove(permissions)
        self.accept([path for path in self._states if _allows(permissions, path)])
        notes = self.enforce()
        self._watchers -= Counter(watched)
        self._states = {path: state for path, state in self._states.items() if self._watchers[path]}
        return notes

    def enforce(self) -> list[str]:
        """Restore each changed path that no running command is allowed to change."""
        return [
            note
            for path, state in sorted(self._states.items())
            if not any(_allows(permissions, path) for permissions in self._running)
            for note in _restore(path, state)
        ]

    def accept(self, paths: Iterable[Path]) -> None:
        """These were changed with approval, so their new state is the one to keep."""
        for changed, path in itertools.product(paths, self._states):
            if changed.is_relative_to(path):
                self._states[path] = _read_state(path)
                self._save()

    def discard_record(self) -> None:
        """Delete the saved states, unless a command is still running."""
        if self._saved and not self._states:
            self._record.unlink(missing_ok=True)
            self._saved = {}

    def recover(self) -> list[str]:
        """Enforce the record of a session that crashed."""
        try:
            record = msgspec.msgpack.decode(self._record.read_bytes(), type=_Record)
        except (OSError, msgspec.DecodeError):
            return []
        nodes = sorted((Path(os.fsdecode(path)), state) for path, state in record.nodes.items())
        return [note for path, state in nodes for note in _restore(path, state)]

    def _needs_watching(self, path: Path, kernel_protects: bool) -> bool:
        if kernel_protects and os.path.exists(path) and not os.path.islink(path):
            return False
        # What is in a repository that does not exist yet is judged with the repository.
        parent = self._states.get(path.parent)
        return not parent or parent.kind == "repository"

    def _save(self) -> None:
        nodes = {os.fsencode(path): state for path, state in self._states.items()}
        with suppress(OSError):  # On a full disk, a command must still be able to free space.
            replace_file(self._record, msgspec.msgpack.encode(_Record(1, nodes)), sync=False)
            self._saved = dict(self._states)


@lru_cache(maxsize=256)
def _exposed(permissions: Permissions, nests_read_only: bool) -> dict[Path, list[Path]]:
    """The protected paths that lie where a command can write, each with what is hidden in it."""

    def is_exposed(path: Path) -> bool:
        if nests_read_only:
            return permissions.can_write(path.parent)
        return any(map(path.is_relative_to, permissions.write_roots))

    limited = {path for path in _protected(permissions) if not _allows(permissions, path)}
    return {
        path: [hidden for hidden in permissions.hidden if f"{hidden}/".startswith(f"{path}/")]
        for path in sorted(filter(is_exposed, limited))
    }


def _allows(permissions: Permissions, path: Path) -> bool:
    """Whether the user approved that a command with these permissions changes `path`."""
    inside = (granted.is_relative_to(path) for granted in permissions.granted)
    return not permissions.confined or (any(inside) and path in _protected(permissions))


def _protected(permissions: Permissions) -> tuple[Path, ...]:
    return (*permissions.protected, *permissions.guarded)


def _read_state(path: Path, depth: int = 0) -> PathState:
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
        children = {
            os.fsencode(child.name): _read_state(child, depth + 1) for child in path.iterdir()
        }
        return PathState("folder", mode, children=children)
    except (FileNotFoundError, NotADirectoryError):
        return _MISSING
    except OSError:
        return PathState("other")


def _is_unchanged(path: Path, state: PathState) -> bool:
    """Reads no more than `state` holds, however much a command has put there."""
    try:
        status = path.lstat()
        same_mode = stat.S_IMODE(status.st_mode) == state.mode
        match state.kind:
            case "link":
                return os.fsencode(os.readlink(path)) == state.data
            case "file" if stat.S_ISREG(status.st_mode) and status.st_size == len(state.data):
                return same_mode and path.read_bytes() == state.data
            case "folder" if stat.S_ISDIR(status.st_mode) and same_mode:
                children = {os.fsdecode(name): child for name, child in state.children.items()}
                return set(os.listdir(path)) == children.keys() and all(
                    _is_unchanged(path / name, child) for name, child in children.items()
                )
            case "repository":
                return stat.S_ISDIR(status.st_mode)
        return state.kind == "other"
    except (FileNotFoundError, NotADirectoryError):
        return state == _MISSING
    except OSError:
        return state.kind == "other"


def _restore(path: Path, state: PathState) -> list[str]:
    """Nothing is deleted: what a command made is renamed. Returns a note for each change."""
    if _is_unchanged(path, state):
        return []
    try:
        if state == _MISSING and path.name == ".git" and stat.S_ISDIR(path.lstat().st_mode):
            return _make_repository_safe(path)
        return [_put_back(path, state)]
    except (FileNotFoundError, NotADirectoryError):
        return []  # Its folder is gone, which that folder's own note says.
    except OSError as error:
        _log.warning("Could not restore %s", path, exc_info=True)
        return [f"The protected {path} was changed and could not be put back: {error.strerror}."]


def _make_repository_safe(repository: Path) -> list[str]:
    """A new repository may stay, without anything in it that makes git run a program."""
    from triode.pipeline.sandbox.git_config import harmless_part

    with _open_folder(repository):  # Opening it gives us back the right to look inside.
        hooks, config = repository / "hooks", repository / "config"
    controls = [repository / "commondir", repository / "config.worktree"]
    if not _holds_only_samples(hooks):
        controls.append(hooks)
    notes = [note for control in controls for note in _restore(control, _MISSING)]
    if config.is_symlink() or not config.is_file() or config.stat().st_size > _MAX_CONFIG_BYTES:
        return notes + _restore(config, _MISSING)
    found = _read_state(config)
    return notes + _restore(config, PathState("file", found.mode, harmless_part(found.data)))


def _holds_only_samples(hooks: Path) -> bool:
    with suppress(OSError):
        return not hooks.is_symlink() and all(
            name.endswith(".sample") for name in os.listdir(hooks)
        )
    return False


def _put_back(path: Path, state: PathState) -> str:
    with _open_folder(path.parent) as parent:
        kept = _move_aside(parent, path.name)
        _write(parent, os.fsencode(path.name), state)
    if state == _MISSING:
        return f"{path} is protected, so what was created there was moved aside to {kept}."
    copy = f" The changed one is kept as {kept}." if kept else ""
    if state.kind == "repository":
        return f"The protected {path} was removed or replaced, and cannot be put back.{copy}"
    return f"{path} is protected, so the change to it was undone.{copy}"


@contextmanager
def _open_folder(folder: Path) -> Iterator[int]:
    """Follows no link, since a command that still runs could aim one anywhere."""
    fd = os.open("/", _FOLDER)
    try:
        for name in folder.parts[1:]:
            with suppress(OSError, ValueError, NotImplementedError):
                status = os.lstat(name, dir_fd=fd)
                if name == folder.name and ~status.st_mode & 0o700:  # A command removed our rights.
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


def _write(parent: int, name: bytes, state: PathState) -> None:
    if state.kind == "link":
        os.symlink(state.data, name, dir_fd=parent)
    elif state.kind == "file":
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=parent), "wb") as file:
            os.fchmod(file.fileno(), state.mode)
            file.write(state.data)
    elif state.kind == "folder":
        os.mkdir(name, dir_fd=parent)
        folder = os.open(name, _FOLDER, dir_fd=parent)
        try:
            for child_name, child in state.children.items():
                _write(folder, child_name, child)
            os.fchmod(folder, state.mode)
        finally:
            os.close(folder)
