"""What has changed in a copy of a project.

The copy's own `.git` is never used, since a model could have named a program in it.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from triode.actors.system.files import resolved
from triode.actors.system.git import EXACT_BYTES, USUAL_EXCLUDES, Git, joined

_PLACEHOLDER = b".triode-placeholder"


class Staged(Struct, frozen=True):
    """Whether any change was staged, and the files that were left out."""

    any: bool
    left_out: list[str]


class Snapshots:
    """Records the files of `folder` in the repository and the index that `git` is set up with."""

    def __init__(self, git: Git, folder: Path) -> None:
        self.git = replace(git, folder=folder).with_env(GIT_WORK_TREE=folder)
        self._folder = folder

    async def stage(self, max_bytes: float = math.inf) -> Staged:
        """Puts the folder's changes into the index.

        Unreadable files are left out, and so are the largest ones once the total passes
        `max_bytes`. It does not use `git add`, which runs git inside a nested repository with
        whatever settings a model left there.
        """
        sizes = {path: _size(self._folder, path) for path in await _changed(self.git)}
        kept: list[bytes] = []
        left_out: list[bytes] = []
        for path in sorted(sizes, key=sizes.__getitem__):
            (kept if sizes[path] < max_bytes else left_out).append(path)
            max_bytes -= sizes[path]
        await self.git.forget([path for path in kept if sizes[path] < 0])
        await self.add([path for path in kept if sizes[path] >= 0])
        return Staged(bool(kept), [path.decode(errors="replace") for path in left_out])

    async def include(self, paths: list[bytes]) -> None:
        """Takes in those of these files that are ignored, as `git add --force` does."""
        new = {*paths}.difference(await self.git.paths("ls-files"))
        await self.add([path for path in new if 0 <= _size(self._folder, path) < math.inf])

    async def add(self, paths: list[bytes]) -> None:
        """Stages these files, even if they are ignored. A running turn may have deleted one."""
        if paths:
            arguments = ("--add", "--remove", "--replace", "-z", "--stdin")
            await self.git("update-index", *arguments, stdin=joined(sorted(paths)))

    async def diff(self, base: str, *options: str) -> bytes:
        """How what is staged differs from the tree `base`."""
        return await self.git("diff-index", "--cached", "--ignore-submodules=all", *options, base)


def keep_exact_bytes(git_folder: Path, excludes: bytes = b"") -> None:
    """Has a new repository convert no file, and ignore dependencies and `excludes`."""
    (info := git_folder / "info").mkdir(exist_ok=True)
    (info / "attributes").write_text(EXACT_BYTES)
    (info / "exclude").write_bytes(USUAL_EXCLUDES.encode() + excludes)


async def _changed(git: Git) -> list[bytes]:
    # The nested repositories seen so far. One whose name git refuses, such as `.GIT`, is skipped.
    opened: set[bytes] = set()
    while True:
        paths = await git.paths("ls-files", "--others", "--modified", "--exclude-standard")
        if not (nested := {path for path in paths if path.endswith(b"/")} - opened):
            return [path for path in paths if path not in opened]
        opened |= nested
        # Git looks inside a nested repository once the index has an entry below it.
        empty = (await git("hash-object", "--stdin")).strip()
        entries = (b"100644 %s\t%s%s" % (empty, path, _PLACEHOLDER) for path in nested)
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
