"""A worktree's snapshots borrow objects from the project's repository, and so take little disk.

The user's `git gc` drops what no reference reaches, such as a staged version or an amended commit.
So a reference of triode's reaches all that a named worktree has borrowed.
"""

import os
from contextlib import suppress
from pathlib import Path

from triode.actors.system.files import read_text, replace_file
from triode.actors.system.git import Git, GitError, joined

_LENDERS = "objects/info/alternates"
_MODES = {b"blob": b"100644", b"tree": b"040000"}


def borrow(git_folder: Path, lender: Path) -> None:
    """Git follows a chain of lenders only so far, so all of them are named."""
    theirs = (read_text(lender / _LENDERS) or "").splitlines()
    stores = (lender / "objects" / store for store in (*theirs, ""))
    replace_file(git_folder / _LENDERS, joined(map(bytes, stores), b"\n"), sync=False)


def lender_of(git_folder: Path) -> Path | None:
    with suppress(OSError, IndexError):
        return Path(os.fsdecode((git_folder / _LENDERS).read_bytes().splitlines()[-1])).parent
    return None


async def hold(name: str, trees: list[str], snapshots: Git, lender: Git) -> None:
    """Keeps what those trees of the worktree have borrowed, along with all that was kept before.

    The reference names a tree and no commit, so that no log shows it.
    """
    earlier = await _tree_of(_ref(name), lender)
    start = earlier or await _tree_of("HEAD", lender)
    known = ("--not", start) if start else ()
    ids = await snapshots("rev-list", "--objects", "--no-object-names", *trees, *known)
    found = await lender("cat-file", "--batch-check=%(objectname) %(objecttype)", stdin=ids)
    kinds = (line.split() for line in found.splitlines())
    entries = [b"%s %s %s\t%s" % (_MODES[k], k, id, id) for id, k in kinds if k in _MODES]
    if entries or not earlier:
        entries += [b"040000 tree %s\tearlier" % start.encode()] if start else []
        tree = await lender("mktree", "-z", stdin=joined(entries))
        await lender("update-ref", _ref(name), tree.strip())


async def release(name: str, lender: Git) -> None:
    with suppress(GitError):
        await lender("update-ref", "-d", _ref(name))


async def _tree_of(name: str, git: Git) -> str:
    with suppress(GitError):
        return (await git("rev-parse", "--verify", "--quiet", f"{name}^{{tree}}")).decode().strip()
    return ""


def _ref(name: str) -> str:
    """Git would take `refs/triode/NAME` for the worktree's branch."""
    return f"refs/triode-bases/{name}"
