"""Deals a batch's runs out, and records each one once."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

import trio
from msgspec import Struct
from tqdm import tqdm

from triode.pipeline.batch.runs import DEFAULT_VARIANT, Ending, FinishedRun, Outcome, Run, Spent
from triode.pipeline.errors import TriodeError
from triode.ui.batch.worker import Worker
from triode.ui.text import one_line

# MERGED ui/batch/progress: A batch's progress on standard error: a live bar on a terminal, else a line for each run.
_WIDTH = 400


class Progress:
    def __init__(self, total: int) -> None:
        self.total = total
        self.done = 0
        self.spent = Spent()
        self._passed = self._checked = 0
        self._last_reason = ""
        self._warned: set[str] = set()
        self._bar = tqdm(total=total, unit="run", disable=None, leave=False, dynamic_ncols=True)

    def finished(self, run: Run, outcome: Outcome) -> None:
        self.done += 1
        self._checked += outcome.passed is not None
        self._passed += outcome.passed is True
        self._bar.set_postfix_str(self._figures(), refresh=False)
        self._bar.update()
        for warning in outcome.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                say(f"{_name(run)}: {warning}")
        if self._bar.disable or not outcome.succeeded:
            why = f": {outcome.error}" if outcome.error else ""
            place = f"[{self.done}/{self.total}] {_name(run)}"
            say(f"{place}: {outcome.verdict} ({outcome.seconds:.1f} s){why}")

    def put_off(self, run: Run, reason: str) -> None:
        if reason != self._last_reason:
            say(f"{_name(run)} is left for next time: {reason}")
        self._last_reason = reason

    def redraw(self) -> None:
        self._bar.set_postfix_str(self._figures())

    def close(self) -> None:
        self._bar.close()

    def _figures(self) -> str:
        """A narrow terminal cuts the end off."""
        passed = f"{self._passed}/{self._checked} passed, " if self._checked else ""
        cost = f"${self.spent.cost:,.2f}, " if self.spent.cost else ""
        return f"{cost}{passed}{self.spent.tokens:,} tokens"


def say(line: str) -> None:
    """Above the bar, if there is one."""
    with suppress(OSError):  # The terminal may be gone.
        tqdm.write(one_line(line, _WIDTH), file=sys.stderr)


def _name(run: Run) -> str:
    variant = "" if run.variant == DEFAULT_VARIANT else f" {run.variant}"
    return f"{run.task.id}{variant}" + (f" #{run.repeat}" if run.repeat > 1 else "")


# MERGED ui/batch/dispatch: Deals a batch's runs out, and records each one once.
_TRIES = 4
_REGAINED = 0.25  # Sessions, for each run that ends.
# So many in a row, and the fault is in the settings or the account.
_BLOCKED_IN_A_ROW = 5
_TICK_SECONDS = 1


class Ledger(Protocol):
    def record(self, finished: FinishedRun) -> None: ...
    def spent(self) -> Spent: ...
    def save_spent(self, spent: Spent) -> None: ...


class Limits(Struct, frozen=True):
    jobs: int
    tokens: int | None
    cost: float | None
    seconds: float | None


class Dispatcher:
    def __init__(self, crew: Worker, output: Ledger, progress: Progress, limits: Limits) -> None:
        self.limit_met: str | None = None  # The flag that set it.
        self._crew = crew
        self._output = output
        self._progress = progress
        self._limits = limits
        self._allowed: float = limits.jobs
        self._slots = trio.CapacityLimiter(limits.jobs)
        self._spent = self._saved = output.spent()
        self._blocked = 0
        self._scope = trio.CancelScope()

    async def run(self, runs: Iterator[Run]) -> None:
        """Runs that a limit or a cancellation cuts short get no result."""
        try:
            with self._scope, trio.move_on_after(self._limits.seconds or math.inf) as time_limit:
                await self._spend(Spent())
                async with trio.open_nursery() as ticking:
                    ticking.start_soon(self._tick)
                    async with trio.open_nursery() as jobs:
                        for _ in range(self._limits.jobs):
                            jobs.start_soon(self._take_runs, runs)
                    ticking.cancel_scope.cancel()
            if time_limit.cancelled_caught:
                self.limit_met = "--total-time"
        finally:
            self._save()

    async def _take_runs(self, runs: Iterator[Run]) -> None:
        for run in runs:
            ending = await self._persist(run)
            if isinstance(ending, FinishedRun):
                self._blocked = 0
                self._output.record(ending)
                self._progress.finished(run, ending.outcome)
                continue
            self._progress.put_off(run, ending.reason)
            self._blocked += 1
            if self._blocked == _BLOCKED_IN_A_ROW:
                raise TriodeError(
                    f"{self._blocked} runs in a row could not be done: {ending.reason}"
                )

    async def _persist(self, run: Run) -> Ending:
        """Where pauses alone do not satisfy the provider, fewer sessions run for a while."""
        tries = {"blocked": 1, "lost": _TRIES, "throttled": _TRIES + self._limits.jobs.bit_length()}
        while True:
            async with self._slots:
                allowed = self._allowed
                ending = await self._crew.run(run, self._spend)
                if isinstance(ending, FinishedRun):
                    self._allow(self._allowed + _REGAINED)
                    return ending
                if ending.cause == "throttled":  # Runs that began together halve it only once.
                    self._allow(min(self._allowed, allowed / 2))
            tries[ending.cause] -= 1
            if not tries[ending.cause]:
                return ending

    def _allow(self, sessions: float) -> None:
        self._allowed = min(max(sessions, 1), self._limits.jobs)
        self._slots.total_tokens = int(self._allowed)

    async def _spend(self, more: Spent) -> None:
        self._progress.spent = self._spent = spent = self._spent + more
        for flag, used, limit in (
            ("--total-tokens", spent.tokens, self._limits.tokens),
            ("--total-cost", spent.cost, self._limits.cost),
        ):
            if limit is not None and used >= limit:
                self.limit_met = flag
                self._scope.cancel()

    async def _tick(self) -> None:
        while True:
            await trio.sleep(_TICK_SECONDS)
            self._save()
            self._progress.redraw()

    def _save(self) -> None:
        if self._spent != self._saved:
            self._output.save_spent(self._spent)
            self._saved = self._spent
