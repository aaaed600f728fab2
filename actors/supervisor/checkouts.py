"""Lets a command that may commit add worktrees and submodules.

Each has a `.git` file that names its git folder, and git takes settings and hooks from wherever
that leads. So the file may lead only into the repository's own git folder, to a place where the
listener checks the settings and refuses hooks.
"""

import os
import re

from triode.actors.supervisor.git_config import git_folders_of, pointed_at, route
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.policy import PLAIN_ZONES, WritePolicy

COMMONDIR = b"../..\n"  # What git writes there for every worktree.
LINK_PROBE = b"testing"  # git links to this name to find out whether links work.

_POINTER = rb"gitdir: ([^\0-\x1f]+)\n?"
_MODULES = rb"(worktrees/[^/]+/)?modules(/|$)"


class Checkouts:
    """Judges the files that tie a new checkout to the repository which commands may write."""

    def __init__(self, confinement: Confinement, policy: WritePolicy) -> None:
        self._policy = policy
        self._home = os.fsdecode(confinement.home)
        self._shared = confinement.git_folders[-1] + b"/" if confinement.git_folders else None

    def is_pointer(self, path: bytes) -> bool:
        """Whether this is a `.git` that could be accepted, so that a refusal can come at once."""
        if not (self._shared and path.endswith(b"/.git") and path + b"/" != self._shared):
            return False
        folder = os.fsdecode(os.path.dirname(path))
        while folder := folder.rpartition("/")[0]:
            if around := git_folders_of(folder):
                return os.fsencode(f"{around[-1]}/").startswith(self._shared)
        return True

    def checked_pointer(self, path: bytes, text: bytes) -> bytes | None:
        """What to store in the `.git` file at `path`. None if `text` is refused."""
        if not (pointer := re.fullmatch(_POINTER, text)):
            return None if text else text
        checkout = os.path.dirname(path)
        target = os.path.normpath(os.path.join(checkout, pointer[1]))
        if not self._is_checked(target, checkout):
            return None
        # Wherever a link is put or this file is moved, both of these forms lead into a `.git`.
        relative = os.path.relpath(target, checkout)
        is_plain = pointer[1] == relative and re.match(rb"(\.\./)+\.git/", relative)
        return b"gitdir: %s\n" % (relative if is_plain else target)

    def is_commondir(self, path: bytes) -> bool:
        """Whether this is the file that names a worktree's repository, and may be made."""
        folder, name = os.path.split(path)
        if not (self._shared and name == b"commondir"):
            return False
        is_worktree = os.path.dirname(folder) == self._shared + b"worktrees"
        return is_worktree and not self._runs_from(self._shared.rsplit(b"/", 2)[0], self._shared)

    def is_in_modules(self, path: bytes) -> bool:
        """Whether a submodule's git folder could be here. No link or folder may be put there."""
        if self._shared and path.startswith(self._shared):
            inside = path.removeprefix(self._shared).lower()
        else:
            inside = path.lower().partition(b"/.git/")[2]
        return re.match(_MODULES, inside) is not None

    def _is_checked(self, target: bytes, checkout: bytes) -> bool:
        """Whether a command can choose nothing that git would run with this git folder."""
        if not (self._shared and target.startswith(self._shared)):
            return False
        is_worktree = os.path.dirname(target) == self._shared + b"worktrees"
        controls = (target + name for name in (b"/config", b"/commondir", b"/hooks/pre-commit"))
        return (
            (is_worktree or self.is_in_modules(target))
            and route(os.fsdecode(target)) == [os.fsdecode(target)]
            and all(self._policy.zone(control) not in PLAIN_ZONES for control in controls)
            and not self._runs_from(checkout, target, *[self._shared] * is_worktree)
        )

    def _runs_from(self, checkout: bytes, *git_folders: bytes) -> bool:
        """Whether their settings name a file in the checkout, which the command could supply."""
        top, folders = os.fsdecode(checkout), [route(os.fsdecode(f))[-1] for f in git_folders]
        own = tuple(f"{folder}/" for folder in folders)
        found = pointed_at(top, folders, (), self._home)
        return any(path.startswith(f"{top}/") and not path.startswith(own) for path in found)


def without_new_worktree(new: bytes, old: bytes) -> bytes:
    """A submodule's settings without a new `core.worktree`, which git can do without.

    It could make the user's next checkout write anywhere.
    """
    known = {*old.split(b"\n")}
    lines = new.split(b"\n")
    return b"\n".join(
        line for line in lines if line in known or not line.startswith(b"\tworktree =")
    )
