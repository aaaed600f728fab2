"""Where one run takes place: its copy, and how commands run there."""

from pathlib import Path
from typing import Any, Literal, Protocol

from triode.pipeline.batch.runs import BatchOptions
from triode.pipeline.protocol.commands import CommandExec, CommandResult
from triode.ui.api import Agent
from triode.ui.batch.changes import Changes

Phase = Literal["setup", "solution", "check"]
_LOG_BYTES = 2**16


class WorkingCopy(Protocol):
    """A run's own copy of the repository. `actors/batch/checkouts.py` implements it."""

    root: Path
    cwd: Path
    commit: str | None

    @property
    def changes(self) -> Changes: ...
    def is_out_of_space(self) -> bool: ...


class Environment:
    """A fresh copy, with all that its `setup` leaves for the turn and the check."""

    def __init__(
        self, agent: Agent, options: BatchOptions, copy: WorkingCopy, settings: dict[str, Any]
    ) -> None:
        self.copy = copy
        self._agent = agent
        self._options = options
        self._settings = settings  # Always includes `max_time`.

    def settings(self) -> dict[str, Any]:
        """The config of the thread, which starts after `setup`."""
        return self._settings

    async def run(self, phase: Phase, script: str) -> CommandResult:
        granted = phase == "setup" and self._options.setup_has_network
        network = {"sandbox_workspace_write.network_access": True} if granted else {}
        return await self._agent.client.call(
            CommandExec(
                (*self._options.shell, "-c", f"exec 2>&1; {script}"),
                cwd=str(self.copy.cwd),
                config=self._settings | network,
                granted_paths=(str(self.copy.root / ".git"),),  # The diff does not rely on it.
                timeout_ms=round(self._settings["max_time"] * 1000),
                output_bytes_cap=_LOG_BYTES,
            )
        )
