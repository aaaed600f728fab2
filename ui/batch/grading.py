"""How a run's diff is graded."""

from typing import Protocol


class Changes(Protocol):
    """The diff of a copy. `actors/batch/changes.py` implements it."""

    async def set_baseline(self) -> None: ...
    async def diff(self) -> tuple[bytes, list[str]]: ...
