"""What outlasts a turn: the parts of its session and, for a sub-agent, what its parent gave it."""

from collections.abc import Callable
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.code_mode.tools import CodeMode
from triode.actors.compactor import ContextWindow
from triode.actors.config.secrets import Secrets
from triode.actors.extensions.goals.keeper import GoalKeeper
from triode.actors.extensions.registry import Extensions
from triode.actors.providers.model import ModelLink
from triode.actors.sandbox import Sandbox
from triode.actors.stream_reader import Sampler
from triode.actors.tools.grants import Grants
from triode.actors.tools.jobs import Jobs
from triode.actors.tools.toolbox import BoundTools
from triode.actors.transcript_writer import Journal
from triode.actors.turn.inbox import Inbox
from triode.actors.turn.machine_slot import MachineSlot
from triode.actors.undo.recorder import TurnRecorder
from triode.pipeline.config.settings import Settings
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.turn_config import TurnConfig


class RootTurn(Struct, frozen=True):
    """What the user's own turn shares with all the sub-agents below it."""

    config: TurnConfig
    journal: Journal
    inbox: Inbox
    sampler: Sampler
    recorder: TurnRecorder
    interrupt: Callable[[], None]


class Parent(Struct, frozen=True):
    """What makes a session a sub-agent: its place in the tree, and the limits on its rights."""

    root: RootTurn
    path: str
    role: str
    # Handed down, not loaded, so that no file can give a sub-agent more than its parent has.
    settings: Settings
    writable: frozenset[Path]
    # What the parent can read in hidden folders, such as its saved output, which a task may name.
    shown: tuple[Path, ...]

    def restrict(self, permissions: Permissions) -> Permissions:
        """The sub-agent's permissions, less anything that its parent does not have."""
        # A writable folder may have become a link to somewhere else since the parent resolved it.
        roots = tuple(root for root in permissions.writable if root in self.writable)
        # In a worktree, a relative `deny_read` path names the copy, so hide the original too.
        users = self.root.config.permissions
        hidden = tuple(dict.fromkeys((*permissions.hidden, *users.hidden)))
        sealed = tuple(dict.fromkeys((*permissions.sealed, *users.sealed)))
        shown = tuple(dict.fromkeys((*permissions.shown, *self.shown)))
        granted = tuple(path for path in permissions.granted if path in users.granted)
        return replace(
            permissions, writable=roots, granted=granted, hidden=hidden, sealed=sealed, shown=shown
        )


class SessionResources(Struct, frozen=True, kw_only=True):
    """The parts of a session that last from turn to turn, as actors/session.py wired them.

    Only the turn controller and the turn loop hold this. They give each actor, tool and
    extension the few parts that it uses.
    """

    journal: Journal
    models: ModelLink
    sandbox: Sandbox
    jobs: Jobs
    machine: MachineSlot
    tools: BoundTools
    code_mode: CodeMode
    context_window: ContextWindow
    extensions: Extensions
    goals: GoalKeeper
    secrets: Secrets
    grants: Grants
    parent: Parent | None
    stop: trio.CancelScope  # Cancelled when the session is asked to close.
