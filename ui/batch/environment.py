"""Where one run takes place. `actors/batch/environment.py` implements it."""

from pathlib import Path
from typing import Any, Protocol

from triode.pipeline.batch.runs import Phase
from triode.pipeline.batch.verdict import Verdict
from triode.pipeline.protocol.commands import CommandResult
from triode.ui.batch.changes import Changes


class WorkingCopy(Protocol):
    """A run's own copy of the repository."""

    root: Path
    cwd: Path
    commit: str | None

    @property
    def changes(self) -> Changes: ...
    def is_out_of_space(self) -> bool: ...


class Environment(Protocol):
    """A fresh copy, with all that its `setup` leaves for the turn and the check."""

    image: str | None

    @property
    def copy(self) -> WorkingCopy: ...
    def settings(self) -> dict[str, Any]: ...
    async def run(self, phase: Phase, script: str) -> CommandResult: ...
    async def run_published_check(self, script: str) -> tuple[CommandResult, Verdict | str]: ...
