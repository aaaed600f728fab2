"""What makes a session a sub-agent."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.settings import Settings
from triode.pipeline.policy.permissions import Permissions

if TYPE_CHECKING:
    from triode.actors.turn.turn import Turn


class Parent(Struct, frozen=True):
    root: "Turn"  # The user's turn, whose budget, rules, approvals and undo it shares.
    path: str
    role: str
    # Handed down, not loaded, so that no file can give a sub-agent more than its parent has.
    settings: Settings
    writable: frozenset[Path]
    # What the parent can read in hidden folders, such as its saved output, which a task may name.
    shown: tuple[Path, ...]

    def bounding(self, permissions: Permissions) -> Permissions:
        """A root may have become a link to somewhere else since the parent resolved it."""
        roots = tuple(root for root in permissions.writable if root in self.writable)
        # In a worktree, a relative denial alone would no longer name the user's own file.
        users = self.root.setup.permissions
        hidden = tuple(dict.fromkeys((*permissions.hidden, *users.hidden)))
        sealed = tuple(dict.fromkeys((*permissions.sealed, *users.sealed)))
        shown = tuple(dict.fromkeys((*permissions.shown, *self.shown)))
        return replace(permissions, writable=roots, hidden=hidden, sealed=sealed, shown=shown)
