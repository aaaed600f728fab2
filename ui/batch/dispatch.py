"""Hands a batch's runs to workers, and records the result of each one once.

A *run* is one task, in one variant, for one repeat. `Dispatcher` starts `--jobs` trio tasks that
share one lazy iterator of runs, so the runs are never all in memory. Each takes a run and awaits
`WorkerPool.run`, which picks the least busy of its members: this process's `LocalWorker`
(`phases.py`), or a child process or Dask worker (`remote.py`).

A worker returns one of two things. A `FinishedRun` says something about its task, even if it
failed, and is recorded. A `Deferred` says nothing about the task, and its cause decides what
happens next:

    broken      The provider or the model is not there. The batch stops at once.
    unfit       The worker's settings are not the batch's. The pool leaves it out.
    blocked     A key, a quota or the disk needs the user. It is not tried again.
    lost        The worker or the connection died. It is tried up to four times.
    throttled   The provider's rate limit outlasted the retries. It is tried again at half
                the concurrency, which every finished run then raises a little.

A run that stays deferred gets no result, and neither does one that a signal or a `--total` limit
cancels. The results file is therefore the only state that resuming needs: the next command does
every run that has no line in it, or one that is not scored. Five deferred runs in a row stop the
batch.

A first request can be refused because of its task, or because of a mistyped model. So that result
is held back until the model has answered another run.

Workers report tokens and cost as they are spent, so the `--total` limits also count unfinished
runs. Only this process writes to the output folder.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Protocol

import trio
from msgspec import Struct
from msgspec.structs import replace
from tqdm import tqdm

from triode.pipeline.batch.runs import (
    DEFAULT_VARIANT,
    FinishedRun,
    Notice,
    Outcome,
    Retry,
    Run,
    RunResult,
    Spent,
)
from triode.pipeline.errors import TriodeError
from triode.ui.batch.worker import WorkerPool
from triode.ui.text import one_line

_LINE_WIDTH = 400
_TRIES = 4
_CONCURRENCY_STEP = 0.25  # Each finished run raises the concurrency by this much.
# With this many in a row, the fault must be in the settings or the account.
_MAX_DEFERRED_IN_A_ROW = 5
_MAX_NOTICES = 20
_TICK_SECONDS = 1
# Spending is saved as it comes, so that a kill loses none. If the disk is so slow that this takes
# more than this share of the time, the rest waits for the next tick.
_SAVING_SHARE = 0.1


class SpendingStore(Protocol):
    """The part of the output folder that the dispatcher uses."""

    def spent(self) -> Spent: ...
    def save_spent(self, spent: Spent, sync: bool = True) -> None: ...


class Limits(Struct, frozen=True):
    """The concurrency of a batch, and its `--total` limits."""

    jobs: int
    tokens: int | None
    cost: float | None
    seconds: float | None


class Dispatcher:
    """Does the runs of one `triode batch` command, within its limits."""

    def __init__(
        self,
        pool: WorkerPool,
        record: Callable[[Run, FinishedRun], Outcome],
        output: SpendingStore,
        progress: "Progress",
        limits: Limits,
    ) -> None:
        self.limit_met: str | None = None  # The flag of the limit that stopped the batch.
        self.answered: set[str | None] = set()  # The models that are known to work.
        self._held: defaultdict[str | None, list[tuple[Run, FinishedRun]]] = defaultdict(list)
        self._pool = pool
        self._record = record
        self._output = output
        self._progress = progress
        self._limits = limits
        self._concurrency: float = limits.jobs
        self._slots = trio.CapacityLimiter(limits.jobs)
        self._spent = self._saved = output.spent()
        self._saving_seconds = 0.0  # Since the last tick.
        self._deferred_in_a_row = 0
        self._scope = trio.CancelScope()

    async def run(self, runs: Iterator[Iterable[Run]]) -> None:
        """Does every run. One that a limit or a cancellation cuts short gets no result.

        Each comes as its tries, since one that is graded again may have several stored diffs. Its
        result is that of the first try that does not fail the check, or else of the last.
        """
        try:
            with self._scope, trio.move_on_after(self._limits.seconds or math.inf) as time_limit:
                await self._add_spending(Spent())
                async with trio.open_nursery() as ticking:
                    ticking.start_soon(self._tick)
                    async with trio.open_nursery() as jobs:
                        for _ in range(self._limits.jobs):
                            jobs.start_soon(self._work_through, runs)
                    ticking.cancel_scope.cancel()
                self._stop_if_held(1)
            if time_limit.cancelled_caught:
                self.limit_met = "--total-time"
        finally:
            self._save()

    async def _work_through(self, runs: Iterator[Iterable[Run]]) -> None:
        for tries in runs:
            for run in tries:
                result = await self._run_with_retries(run)
                if not (isinstance(result, FinishedRun) and result.outcome.passed is False):
                    break
            if isinstance(result, FinishedRun):
                self._deferred_in_a_row = 0
                self._finish(run, result)
                continue
            if result.cause == "broken":
                raise TriodeError(result.reason)
            self._progress.deferred(run, result.reason)
            self._deferred_in_a_row += 1
            if self._deferred_in_a_row == _MAX_DEFERRED_IN_A_ROW:
                raise TriodeError(
                    f"{self._deferred_in_a_row} runs in a row could not be done: {result.reason}"
                )

    def _finish(self, run: Run, result: FinishedRun) -> None:
        model = result.outcome.model
        if result.outcome.steps:
            self.answered.add(model)
        if result.outcome.is_refused and model not in self.answered:
            self._held[model].append((run, result))
            self._stop_if_held(_MAX_DEFERRED_IN_A_ROW + self._limits.jobs)
            return
        released = self._held.pop(model, []) if model in self.answered else []
        for each, finished in (*released, (run, result)):
            self._progress.finished(each, self._record(each, finished))
        is_uncounted = result.outcome.steps and not result.outcome.tokens
        if is_uncounted and (self._limits.tokens or self._limits.cost):
            raise TriodeError(
                f"the server of {model} reports no usage, so --total-tokens and --total-cost "
                "cannot hold; use --max-tokens or --max-cost, which are estimated for each run"
            )

    def _stop_if_held(self, count: int) -> None:
        for model, held in self._held.items():
            if len(held) >= count:
                raise TriodeError(f"{model} has answered no request. {held[-1][1].outcome.error}")

    async def _run_with_retries(self, run: Run) -> RunResult:
        """Tries a run until it finishes or its tries are used up, and adapts the concurrency."""
        tries = {"lost": _TRIES, "throttled": _TRIES + self._limits.jobs.bit_length()}
        retries: list[Retry] = []
        spent = Spent()

        async def report(update: Spent | Notice) -> None:
            nonlocal spent
            if isinstance(update, Notice):
                self._progress.notice(update.text)
            else:
                spent += update
                await self._add_spending(update)

        def retrying(reason: str) -> None:
            nonlocal spent
            retries.append(Retry(reason, spent.tokens, spent.cost or None))
            spent = Spent()

        while True:
            async with self._slots:
                concurrency = self._concurrency
                result = await self._pool.run(run, report, retrying)
                if isinstance(result, FinishedRun):
                    self._set_concurrency(self._concurrency + _CONCURRENCY_STEP)
                    return replace(result, outcome=replace(result.outcome, retries=(*retries,)))
                if result.cause == "throttled":
                    # Runs that began together halve it only once.
                    self._set_concurrency(min(self._concurrency, concurrency / 2))
            tries[result.cause] = tries.get(result.cause, 1) - 1
            if not tries[result.cause]:
                return result
            retrying(result.reason)

    def _set_concurrency(self, sessions: float) -> None:
        self._concurrency = min(max(sessions, 1), self._limits.jobs)
        self._slots.total_tokens = int(self._concurrency)

    async def _add_spending(self, more: Spent) -> None:
        self._progress.spent = self._spent = spent = self._spent + more
        if self._saving_seconds < _SAVING_SHARE * _TICK_SECONDS:
            start = trio.current_time()
            self._output.save_spent(spent, sync=False)  # The tick syncs, which takes far longer.
            self._saving_seconds += trio.current_time() - start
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
            self._saving_seconds = 0
            self._progress.redraw()

    def _save(self) -> None:
        if self._spent != self._saved:
            self._output.save_spent(self._spent)
            self._saved = self._spent


class Progress:
    """A batch's progress on standard error: a live bar on a terminal, else a line for each run."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.done = 0
        self.spent = Spent()
        self._passed = self._checked = 0
        self._last_reason = ""
        self._warned: set[str] = set()
        self._notices: set[str] = set()
        self._bar = tqdm(total=total, unit="run", disable=None, leave=False, dynamic_ncols=True)

    def finished(self, run: Run, outcome: Outcome) -> None:
        self.done += 1
        self._checked += outcome.passed is not None
        self._passed += outcome.passed is True
        self._bar.set_postfix_str(self._statistics(), refresh=False)
        self._bar.update()
        for warning in outcome.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                print_status(f"{run_name(run)}: {warning}")
        for flag in outcome.flags:
            print_status(f"{run_name(run)} passed, but {flag}.")
        if self._bar.disable or not outcome.succeeded:
            first_line = (outcome.error or "").strip().partition("\n")[0]
            why = f": {first_line}" if first_line else ""
            place = f"[{self.done}/{self.total}] {run_name(run)}"
            print_status(f"{place}: {outcome.verdict} ({outcome.seconds:.1f} s){why}")

    def notice(self, text: str) -> None:
        if text not in self._notices and len(self._notices) < _MAX_NOTICES:
            self._notices.add(text)
            print_status(text)

    def deferred(self, run: Run, reason: str) -> None:
        if reason != self._last_reason:
            print_status(f"{run_name(run)} is left for next time: {reason}")
        self._last_reason = reason

    def redraw(self) -> None:
        self._bar.set_postfix_str(self._statistics())

    def close(self) -> None:
        self._bar.close()

    def _statistics(self) -> str:
        """The most important figure comes first, since a narrow terminal cuts the end off."""
        passed = f"{self._passed}/{self._checked} passed, " if self._checked else ""
        cost = f"${self.spent.cost:,.2f}, " if self.spent.cost else ""
        return f"{cost}{passed}{self.spent.tokens:,} tokens"


def print_status(line: str) -> None:
    """Prints a line on standard error, above the progress bar if there is one."""
    with suppress(OSError):  # The terminal may be gone.
        tqdm.write(one_line(line, _LINE_WIDTH), file=sys.stderr)


def run_name(run: Run) -> str:
    variant = "" if run.variant == DEFAULT_VARIANT else f" {run.variant}"
    return f"{run.task.id}{variant}" + (f" #{run.repeat}" if run.repeat > 1 else "")
