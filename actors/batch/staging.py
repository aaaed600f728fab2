"""Puts a folder's changes into an index.

Not `git add`: that runs git inside a nested repository, with whatever settings a model left there.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from triode.actors.git import Git, joined
from triode.actors.paths import resolved

_PLACEHOLDER = b".triode-placeholder"
_EMPTY_BLOB = b"e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


class Staged(Struct, frozen=True):
    any: bool
    left_out: list[str]


async def stage_changes(git: Git, folder: Path, max_bytes: float = math.inf) -> Staged:
    """Past `max_bytes` in all, the largest files are left out, as are unreadable ones."""
    git = replace(git, folder=folder).with_env(GIT_WORK_TREE=folder)
    sizes = {path: _size(folder, path) for path in await _changed(git)}
    kept: list[bytes] = []
    left_out: list[bytes] = []
    for path in sorted(sizes, key=sizes.__getitem__):
        (kept if sizes[path] < max_bytes else left_out).append(path)
        max_bytes -= sizes[path]
    gone = [path for path in kept if sizes[path] < 0]
    present = [path for path in kept if sizes[path] >= 0]
    for paths, how in ((gone, ["--force-remove"]), (present, ["--add", "--replace"])):
        if paths:
            await git("update-index", *how, "-z", "--stdin", stdin=joined(paths))
    return Staged(bool(kept), [path.decode(errors="replace") for path in left_out])


async def _changed(git: Git) -> list[bytes]:
    opened: set[bytes] = set()  # One with a name that an index refuses, such as `.GIT`, stays shut.
    while True:
        paths = await git.paths("ls-files", "--others", "--modified", "--exclude-standard")
        if not (nested := {path for path in paths if path.endswith(b"/")} - opened):
            return [path for path in paths if path not in opened]
        opened |= nested
        # Git looks inside a nested repository once the index has an entry below it.
        entries = (b"100644 %s\t%s%s" % (_EMPTY_BLOB, path, _PLACEHOLDER) for path in nested)
        await git("update-index", "--replace", "-z", "--index-info", stdin=joined(entries))


def _size(folder: Path, path: bytes) -> float:
    """Negative for what is no longer a file or a link of this folder; infinite if unreadable."""
    file = folder / os.fsdecode(path)
    with suppress(OSError):
        beyond_link = file.parent != folder and resolved(file.parent) != file.parent
        if not beyond_link and (file.is_symlink() or file.is_file()):
            readable = os.access(file, os.R_OK) or file.is_symlink()
            return file.lstat().st_size if readable else math.inf
    return -1
