"""A protected path as it was: taking its picture, comparing, and putting it back."""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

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
