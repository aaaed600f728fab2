"""Walks, makes and removes folders of any depth.

A command can nest folders without end. The standard library's `os.walk`, `shutil.rmtree` and their
relatives call themselves for each level, so they fail at about a thousand.
"""

import os
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import chain, islice, takewhile
from pathlib import Path

from triode.actors.system import fs, is_link
from triode.pipeline.errors import TriodeError

_FOLDER = os.O_RDONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW
_MAX_SEARCHED = 200_000
_MAX_MATCHES = 1000  # The sandbox needs a mount or a rule for each.
_ADVICE = (
    "Narrow that entry of sandbox.deny_read or sandbox.deny_write, or list folders that it need "
    'not search in sandbox.glob_skips, as in ["node_modules"].'
)


def walk(
    root: Path | str, follow_links: bool = False
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`. It leaves out a folder that is unreadable or whose path is too long."""
    waiting = [os.fspath(root)]
    while waiting:
        parent = waiting.pop()
        try:
            with os.scandir(parent) as listing:
                entries = list(listing)
        except OSError:
            continue
        folders: list[str] = []
        files: list[str] = []
        for entry in entries:
            (folders if _is_folder(entry) else files).append(entry.name)
        yield parent, folders, files
        inner = (os.path.join(parent, name) for name in reversed(folders))
        waiting += (path for path in inner if follow_links or not is_link(path))


def files_under(root: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, files in walk(root) for name in files)


def matching(pattern: Path, skips: Container[str] = ()) -> list[Path]:
    """The paths that fit an absolute glob now. `**` is any number of folders, but not links.

    It does not enter folders whose names are in `skips`. A name also fits itself, as in `app/[id]`.
    Without a wildcard, the path need not exist.
    """
    parts = pattern.parts[:-1] if pattern.name == "**" else pattern.parts
    if not {*"*?["} & {*"".join(parts)}:
        return [Path(*parts)]
    found = [""]
    for part in parts:
        found = list(islice(_steps(dict.fromkeys(found), part, skips), _MAX_SEARCHED + 1))
        if len(found) > _MAX_SEARCHED:
            raise TriodeError(f"{pattern} covers over {_MAX_SEARCHED:,} paths. {_ADVICE}")
    if len(existing := [Path(path) for path in found if os.path.lexists(path)]) > _MAX_MATCHES:
        raise TriodeError(f"{pattern} matches over {_MAX_MATCHES:,} paths. {_ADVICE}")
    return existing


def _steps(folders: Iterable[str], part: str, skips: Container[str]) -> Iterator[str]:
    for folder in folders:
        if part == "**":
            for parent, inner, _ in walk(folder):
                inner[:] = (name for name in inner if name not in skips)
                yield parent
        elif not {*"*?["} & {*part}:
            yield os.path.join(folder, part)
        else:
            with suppress(OSError):
                names = (n for n in os.listdir(folder) if n == part or fnmatchcase(n, part))
                yield from (os.path.join(folder, name) for name in names)


def make_folder(path: Path, mode: int = 0o777) -> Path:
    """Creates it and any number of missing parents, each with this mode."""
    missing = takewhile(lambda folder: not folder.is_dir(), chain([path], path.parents))
    for folder in reversed(list(missing)):
        folder.mkdir(mode, exist_ok=True)
    return path


def remove_tree(root: Path) -> None:
    """Removes all that it can, read-only folders too, and follows no link.

    It holds one folder open at a time and names entries relative to it, so neither the limit on
    descriptors nor the limit on a path's length applies.
    """
    if sys.platform == "win32":
        fs.remove_tree(root)
        return
    try:
        folder = os.open(root.parent, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return
    # For each folder on the way down: its identity, and the names that are still in it.
    levels = [(os.fstat(folder), [root.name])]
    try:
        while len(levels) > 1 or levels[0][1]:
            if not (names := levels[-1][1]):
                levels.pop()
                folder = _in_place_of(folder, os.open("..", _FOLDER, dir_fd=folder))
                if not os.path.samestat(os.fstat(folder), levels[-1][0]):
                    return  # It was moved meanwhile, so what lies above it is not ours to remove.
                with suppress(OSError):
                    os.rmdir(levels[-1][1].pop(), dir_fd=folder)
            elif (inner := _unlink_or_open(names[-1], folder)) is None:
                names.pop()
            else:
                folder = _in_place_of(folder, inner)
                levels.append((os.fstat(folder), os.listdir(folder)))
    except OSError:
        return
    finally:
        os.close(folder)


@contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A new private folder, which is removed when the block ends."""
    import tempfile

    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        yield folder
    finally:
        remove_tree(folder)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _in_place_of(old: int, new: int) -> int:
    os.close(old)
    return new


def _unlink_or_open(name: str, parent: int) -> int | None:
    """Opens a folder, with the right to empty it. Anything else is removed."""
    with suppress(OSError):
        os.unlink(name, dir_fd=parent)
        return None
    # Go and overlayfs leave folders that even their owner cannot empty.
    with suppress(OSError, ValueError, NotImplementedError):
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
    with suppress(OSError):
        if os.access(name, os.X_OK, dir_fd=parent):  # Otherwise there is no way back up.
            return os.open(name, _FOLDER, dir_fd=parent)
    return None
