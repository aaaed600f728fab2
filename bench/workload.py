"""What a workload is, and how it says that an agent did not do the work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bench.harness import Harness


class WorkNotDone(Exception):
    """The run gives no figure."""


def check(condition: object, complaint: str) -> None:
    if not condition:
        raise WorkNotDone(complaint)


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    # Rows that set this go in the growth table, where each title is one curve.
    live_threads: int | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    # Does one run, and returns a figure for each row, in order.
    measure: Callable[["Harness"], list[float]]
    rows: list[Row]
    triode_only: bool = False
    # pi has no app server, batches or patch tool, so it does only the workloads that say so.
    with_pi: bool = False
    # A run takes minutes, so it runs only when named.
    slow: bool = False

    def is_for(self, agent: str) -> bool:
        return {"triode": True, "Codex": not self.triode_only, "pi": self.with_pi}[agent]
