"""The pool of workers that do a batch's runs. `dispatch.py` explains how they fit together."""

from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager
from typing import Protocol

import trio
from msgspec import Struct

from triode.pipeline.batch.conditions import Conditions
from triode.pipeline.batch.runs import Deferred, Notice, Run, RunResult, Spent
from triode.pipeline.errors import TriodeError

Report = Callable[[Spent | Notice], Awaitable[None]]
ByVariant = dict[str, Conditions]
THIS_MACHINE = "this machine"
_MAX_MACHINES_TRIED = 3
_MAX_FAULTS_IN_A_ROW = 3
_MAX_OUTAGES_IN_A_ROW = 10  # More, since the other machine may only have tried later.


class Worker(Protocol):
    """Something that can do runs, many at a time."""

    async def run(self, run: Run, report: Report) -> RunResult: ...


class _Member(Struct):
    machine: str
    load: int = 0


class WorkerPool:
    """Gives each run to the worker that has the fewest, and waits if there is no worker.

    A run that goes wrong before it is scored is tried on another machine. If it works there, the
    first machine was at fault.
    """

    def __init__(self, print_status: Callable[[str], None]) -> None:
        self.conditions: dict[str, ByVariant] = {}  # What each machine reported when it joined.
        self._print_status = print_status
        self._members: dict[Worker, _Member] = {}
        self._left_out: set[str] = set()
        self._proven: set[str] = set()  # The machines that have done a run.
        self._faults: Counter[str] = Counter()
        self._waiting = trio.lowlevel.ParkingLot()

    @contextmanager
    def registered(self, worker: Worker, machine: str, conditions: ByVariant) -> Iterator[None]:
        self._members[worker] = _Member(machine)
        self.conditions.setdefault(machine, conditions)
        self._waiting.unpark_all()
        try:
            yield
        finally:
            del self._members[worker]
            self._left_out.discard(machine)  # If it comes back, it may have been mended.

    def agree(self, earlier: ByVariant, own: ByVariant) -> ByVariant:
        """Picks the batch's conditions, and leaves out the machines that have others.

        Those of the `earlier` results come first, then those of most machines, then the command's.
        """
        offers = [offer for _, offer in sorted(self.conditions.items())]

        def rank(offer: ByVariant) -> tuple[bool, int, bool]:
            return offer == offer | earlier, offers.count(offer), offer == own

        chosen = max(offers, key=rank)
        for machine, offer in self.conditions.items():
            if changes := next(
                filter(None, (offer[v].changes_since(chosen[v]) for v in offer)), ""
            ):
                self._leave_out(machine, f"its settings differ from the batch's: {changes}")
        return chosen

    async def run(self, run: Run, report: Report, retrying: Callable[[str], None]) -> RunResult:
        faults: dict[str, tuple[str, bool]] = {}  # Each with whether it was an outage.
        while True:
            machine, result = await self._run_once(run, report, faults)
            cause = result.cause if isinstance(result, Deferred) else None
            if cause == "throttled":
                return result
            if not (fault := _fault_of(result)):
                self._blame(faults, machine)
                return result
            if cause == "unfit":
                if not self._usable({machine}):
                    raise TriodeError(f"{machine} cannot go on, since {fault}")
                self._leave_out(machine, fault)
                continue
            faults[machine] = fault, cause == "lost"
            if len(faults) == _MAX_MACHINES_TRIED or not self._usable(faults):
                return result
            retrying(f"on {machine}: {fault}")

    async def _run_once(
        self, run: Run, report: Report, avoided: Container[str]
    ) -> tuple[str, RunResult]:
        while not (usable := self._usable(avoided) or self._usable(())):
            await self._waiting.park()
        worker = min(usable, key=lambda worker: self._members[worker].load)
        (member := self._members[worker]).load += 1
        try:
            return member.machine, await worker.run(run, report)
        finally:
            member.load -= 1

    def _usable(self, avoided: Container[str]) -> list[Worker]:
        return [
            worker
            for worker, member in self._members.items()
            if member.machine not in avoided and member.machine not in self._left_out
        ]

    def _blame(self, faults: dict[str, tuple[str, bool]], successful: str) -> None:
        self._proven.add(successful)
        del self._faults[successful]
        for machine, (fault, is_outage) in faults.items():
            self._faults[machine] += 1
            allowed = _MAX_FAULTS_IN_A_ROW if machine in self._proven else 1
            is_bad = self._faults[machine] >= (_MAX_OUTAGES_IN_A_ROW if is_outage else allowed)
            if is_bad and machine != successful and self._usable({machine}):
                self._leave_out(machine, f"it failed where another did not: {fault}")

    def _leave_out(self, machine: str, reason: str) -> None:
        if machine not in self._left_out:
            self._left_out.add(machine)
            self._print_status(f"The worker {machine} is left out, since {reason}")


def _fault_of(result: RunResult) -> str | None:
    if isinstance(result, Deferred):
        return result.reason
    return result.outcome.error if result.outcome.is_unscored else None
