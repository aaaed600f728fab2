"""Checkpoints of the workspace, kept outside it, for undo, redo and a turn's diff."""

from pathlib import Path

from triode.actors.undo.store import TurnLog, UndoStore
from triode.actors.undo.workspace import Workspace
from triode.pipeline.config.settings import Settings
from triode.pipeline.undo import Checkpoint

__all__ = ["Checkpoint", "TurnLog", "UndoStore", "UndoStores"]


class UndoStores:
    """The undo stores of one process, which its sessions share."""

    def __init__(self) -> None:
        self._stores: dict[tuple[Workspace, Path], UndoStore] = {}

    def for_workspace(self, settings: Settings) -> UndoStore:
        """Sessions that run in one folder with the same limits get the same store."""
        workspace = Workspace.of(settings)
        key = (workspace, settings.caller.cwd)
        if key not in self._stores:
            self._stores[key] = UndoStore(workspace, settings)
        return self._stores[key]
